"""The `collate_fn`, and which process has its pool."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from .. import _native
from .._sizes import parse_budget
from .._stats import NO_POOL, PoolStats, pool_stats_from
from ._envelope import Dock
from ._packing import pack

_ROUTES: weakref.WeakSet[_Route] = weakref.WeakSet()
_THREAD = threading.local()


@dataclass(frozen=True)
class LoaderStats:
    """What this process has received from workers."""

    batches: int
    fallbacks: int
    """The batches that did not fit the pool, and travelled the stock way in whole or in part."""
    pool: PoolStats


class _Route:
    """The way to a pool. Each process opens its own just before it starts children, whose batches go there."""

    def __init__(self, budget: int | None, pins: bool, address: str | None = None) -> None:
        self.budget, self.pins, self.address = budget, pins, address
        self._docks: dict[int, Dock] = {}
        _ROUTES.add(self)

    @property
    def dock(self) -> Dock | None:
        return self._docks.get(os.getpid())

    def open(self) -> None:
        if self.dock or get_worker_info():
            return
        try:
            # Of two threads that get here, both use the first one's.
            self.address = self._docks.setdefault(os.getpid(), Dock(self.budget, self.pins)).address
        except (MemoryError, RuntimeError) as error:
            self.address = None
            warnings.warn(f"millpond has no pool, so batches travel the stock way: {error}", stacklevel=1)

    def __reduce__(self) -> tuple[Any, ...]:
        # Any other copy, such as one in a checkpoint, gets a pool of its own.
        if get_spawning_popen() is None:
            return _Route, (self.budget, self.pins)
        self.open()
        return _Route, (self.budget, self.pins, self.address)


def _open_all() -> None:
    for route in list(_ROUTES):
        route.open()


os.register_at_fork(before=_open_all)


@functools.cache
def _connect(address: str) -> _native.Pool | None:
    """A worker stays connected for life: its batches that have not been received come back when it is not."""
    with contextlib.suppress(ConnectionError, MemoryError, RuntimeError):
        return _native.Pool.connect(address)
    return None


class Collate:
    """A `collate_fn` whose batches reach the loader's process through a recycled shared pool.

    It gives the batches of `collate_fn`, by default PyTorch's own, and has that function's attributes. Pass
    `pin_memory=True` here too if the loader pins, which saves PyTorch's copy. `memory_budget`, in bytes or as in
    "2GiB", bounds the pool.

    In a worker its result is sealed until it arrives, so nothing that wraps it can look inside.
    """

    __slots__ = ("__weakref__", "__wrapped__", "_route")
    __wrapped__: Callable[[Any], Any]
    _route: _Route

    def __init__(
        self,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        pin_memory: bool = False,
        memory_budget: int | str | None = None,
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn is a function of a list of samples, not {collate_fn!r}")
        self.__wrapped__ = default_collate if collate_fn is None else collate_fn
        self._route = _Route(parse_budget("memory_budget", memory_budget), bool(pin_memory))

    def __call__(self, samples: Any) -> Any:
        address = self._route.address
        if address is None or get_worker_info() is None or getattr(_THREAD, "is_packing", False):
            return self.__wrapped__(samples)
        _THREAD.is_packing = True
        try:
            return pack(_connect(address), address, self.__wrapped__, samples)
        finally:
            _THREAD.is_packing = False

    def stats(self) -> LoaderStats:
        """The counters and the pool, in the process that runs the loader."""
        dock = self._route.dock
        if dock is None:
            return LoaderStats(0, 0, NO_POOL)
        return LoaderStats(dock.batches, dock.fallbacks, pool_stats_from(dock.pool.stats()))

    def __repr__(self) -> str:
        return f"Collate({self.__wrapped__!r}, pin_memory={self._route.pins}, memory_budget={self._route.budget})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in Collate.__slots__ or type(self) is not Collate:
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)


def suited(collate_fn: Callable[[Any], Any], pin_memory: bool, memory_budget: int | str | None) -> Collate:
    """A `Collate` for a loader with these settings: `collate_fn` itself, if it is one that has them."""
    if not isinstance(collate_fn, Collate):
        return Collate(collate_fn, pin_memory=pin_memory, memory_budget=memory_budget)
    route = collate_fn._route
    budget, pins = parse_budget("memory_budget", memory_budget) or route.budget, bool(pin_memory) or route.pins
    if (budget, pins) == (route.budget, route.pins):
        return collate_fn
    inner = collate_fn.__wrapped__ if type(collate_fn) is Collate else collate_fn
    return Collate(inner, pin_memory=pins, memory_budget=budget)
