"""PyTorch's loader with a `Collate` around its `collate_fn`."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.utils.data
from torch.utils.data import Dataset, Sampler

from .._sizes import parse_budget
from .._stats import NO_POOL
from ._collate import Collate, LoaderStats, stats_of, with_settings

_Sample_co = TypeVar("_Sample_co", covariant=True)
_SETTINGS = {"collate_fn", "memory_budget", "num_workers", "pin_memory"}


class DataLoader(torch.utils.data.DataLoader[_Sample_co]):
    """`torch.utils.data.DataLoader`, whose workers collate into a recycled shared pool. `pin_memory` pins that pool.

    `memory_budget`, in bytes or as in "2GiB", bounds it. A batch that does not fit travels the stock way.
    """

    # Lightning makes copies of a loader from this signature and from the public attributes of the same names.
    def __init__(
        self,
        dataset: Dataset[_Sample_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        memory_budget: int | str | None = None,
        **options: Any,
    ) -> None:
        parse_budget("memory_budget", memory_budget)
        self.memory_budget = memory_budget
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            **options,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _SETTINGS and _SETTINGS <= vars(self).keys() and self.num_workers > 0:
            vars(self)["collate_fn"] = with_settings(self.collate_fn, self.pin_memory, self.memory_budget)

    def stats(self) -> LoaderStats:
        """The counters and the pool. Without workers all are zero."""
        return stats_of(self.collate_fn) if isinstance(self.collate_fn, Collate) else LoaderStats(0, 0, NO_POOL)
