"""Lets a worker's `collate_fn` see each sample as it is made. PyTorch would only show it the finished list."""

from __future__ import annotations

import functools
from typing import Any

from torch.utils.data import Subset


@functools.cache
def hook_fetcher() -> None:
    """Changes PyTorch in this process, which has to be a worker. It does nothing if PyTorch has no such fetcher."""
    try:
        from torch.utils.data._utils.fetch import _MapDatasetFetcher as Fetcher
    except ImportError:
        return
    stock = Fetcher.fetch
    # Another library has put its own in, which has to go on seeing every batch.
    if getattr(stock, "__globals__", {}).get("__name__") != Fetcher.__module__:
        return

    def fetch(self: Any, indices: Any) -> Any:
        # The type is asked, since a `Collate` passes unknown names on to the user's function.
        is_ours = hasattr(type(getattr(self, "collate_fn", None)), "_read_and_collate")
        if is_ours and getattr(self, "auto_collation", False) and _reads_singly(self.dataset):
            return self.collate_fn._read_and_collate(self.dataset, list(indices))
        return stock(self, indices)  # type: ignore[no-untyped-call]

    Fetcher.fetch = fetch  # type: ignore[method-assign]


def _reads_singly(dataset: Any) -> bool:
    """Whether PyTorch would ask this data set for one sample at a time."""
    return _reads_singly(dataset.dataset) if type(dataset) is Subset else not getattr(dataset, "__getitems__", None)
