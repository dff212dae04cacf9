"""The `collate_fn` that sends batches through a pool."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, SupportsIndex

from torch.utils.data import default_collate, default_convert, get_worker_info

from .. import _native
from .._sizes import parse_budget
from .._stats import NO_POOL, PoolStats, pool_stats_from
from ._packing import BatchWriter, has_stock_steps, pack
from ._routes import Route, RoutedFunction
from ._samples import gather

_THREAD = threading.local()


@dataclass(frozen=True)
class LoaderStats:
    """What this process has received from workers."""

    batches: int
    fallbacks: int
    """The batches that did not fit the pool, and travelled the stock way in whole or in part."""
    pool: PoolStats


@functools.cache
def _connect(address: str) -> _native.Pool | None:
    """A worker stays connected for life: its batches that have not been received come back when it is not."""
    with contextlib.suppress(ConnectionError, MemoryError, RuntimeError):
        return _native.Pool.connect(address)
    return None


def _address_to_pack_for(route: Route) -> str | None:
    """None outside a worker, and inside another `Collate`."""
    return None if get_worker_info() is None or getattr(_THREAD, "is_packing", False) else route.address


def _pack(writer: BatchWriter, address: str, collate: Callable[[], Any]) -> Any:
    _THREAD.is_packing = True
    try:
        return pack(writer, address, collate)
    finally:
        _THREAD.is_packing = False


def _is_called_without_batching() -> bool:
    """Whether the caller of a `Collate` is a loader with `batch_size=None`, which passes one sample and not a list."""
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and frame.f_code.co_name == "__call__":
        pass
    is_loader = frame is not None and frame.f_code.co_name == "fetch"
    return is_loader and getattr(frame and frame.f_locals.get("self"), "auto_collation", True) is False


class Collate(RoutedFunction):
    """A `collate_fn` whose batches reach the loader's process through a recycled shared pool.

    It gives the batches of `collate_fn`, or without one those of the loader's default. It looks like that function to
    `isinstance`, `==` and `__doc__`, and has its attributes. Pass `pin_memory=True` here too if the loader pins, which
    saves PyTorch's copy. `memory_budget`, in bytes or as in "2GiB", bounds the pool.

    In a worker its result is sealed until it arrives, so nothing that wraps it can look inside.
    """

    def __init__(
        self,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        pin_memory: bool = False,
        memory_budget: int | str | None = None,
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn is a function of a list of samples, not {collate_fn!r}")
        super().__init__(default_collate if collate_fn is None else collate_fn)
        self._self_is_default = collate_fn is None
        self._self_route = Route(parse_budget("memory_budget", memory_budget), bool(pin_memory))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        function = default_convert if self._self_is_default and _is_called_without_batching() else self.__wrapped__
        if (address := _address_to_pack_for(self._self_route)) is None:
            return function(*arguments, **options)
        return _pack(BatchWriter(_connect(address)), address, lambda: function(*arguments, **options))

    def _read_and_collate(self, dataset: Any, indices: list[Any]) -> Any:
        """`self([dataset[index] for index in indices])`, in less memory where that is possible."""
        address = _address_to_pack_for(self._self_route)
        # Only `default_collate` is known to stack every tensor, and to leave its samples alone.
        is_default = type(self) is Collate and self.__wrapped__ is default_collate
        if address is None or not is_default or not has_stock_steps():
            return self([dataset[index] for index in indices])
        writer = BatchWriter(_connect(address))
        # The samples are views of the batch, so no name may hold them when it is sealed.
        held = [gather(dataset, indices, writer.begin)]
        return _pack(writer, address, lambda: default_collate(held.pop()))

    @property
    def stats(self) -> Callable[[], LoaderStats]:
        """`stats()` gives the counters and the pool, unless the wrapped function has a `stats` of its own."""
        return getattr(self.__wrapped__, "stats", functools.partial(stats_of, self))

    @stats.setter
    def stats(self, value: Any) -> None:
        self.__wrapped__.stats = value

    def __repr__(self) -> str:
        route = self._self_route
        return f"Collate({self.__wrapped__!r}, pin_memory={route.pins}, memory_budget={route.budget})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_self_"):
            raise AttributeError(name)
        own = getattr(self, "_self_attributes", {})
        return own[name] if name in own else super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        in_class = getattr(type(self), name, None)
        if (
            type(self) is Collate
            or name.startswith("_self_")
            or name == "__wrapped__"
            or isinstance(in_class, property)
        ):
            return super().__setattr__(name, value)
        # A subclass's own attributes do not belong on the wrapped function.
        self._self_attributes: dict[str, object] = getattr(self, "_self_attributes", {}) | {name: value}
        if hasattr(type(self), name):
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        names = "_self_is_default", "_self_route", "_self_attributes"
        return _rebuild, (type(self), self.__wrapped__, {name: getattr(self, name, {}) for name in names})

    def __copy__(self) -> Collate:
        kind, function, state = self.__reduce_ex__(0)[1]
        return _rebuild(kind, copy.copy(function), state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Collate:
        return _rebuild(*copy.deepcopy(self.__reduce_ex__(0)[1], memo))


def _rebuild(kind: type[Collate], function: Callable[[Any], Any], state: dict[str, Any]) -> Collate:
    collate = kind.__new__(kind)
    RoutedFunction.__init__(collate, function)
    for name, value in [*state.items(), *state["_self_attributes"].items()]:
        setattr(collate, name, value)
    return collate


def stats_of(collate: Collate) -> LoaderStats:
    """The counters and the pool, in the process that runs the loader."""
    route = collate._self_route
    pool = pool_stats_from(receiver.pool.stats()) if (receiver := route.receiver) else NO_POOL
    return LoaderStats(route.counters.batches, route.counters.fallbacks, pool)


def with_settings(collate_fn: Callable[[Any], Any], pin_memory: bool, memory_budget: int | str | None) -> Collate:
    """A `Collate` for a loader with these settings: `collate_fn` itself, if it is one that has them."""
    if not isinstance(collate_fn, Collate):
        return Collate(collate_fn, pin_memory=pin_memory, memory_budget=memory_budget)
    route = collate_fn._self_route
    budget, pins = parse_budget("memory_budget", memory_budget) or route.budget, bool(pin_memory) or route.pins
    if (budget, pins) == (route.budget, route.pins):
        return collate_fn
    kind, function, state = collate_fn.__reduce_ex__(0)[1]
    return _rebuild(kind, function, state | {"_self_route": Route(budget, pins)})
