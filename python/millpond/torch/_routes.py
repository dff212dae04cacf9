"""Which process has a loader's pool, and when that pool is opened and closed.

A pool costs two threads and some descriptors. So it is opened only when its loader starts workers, and of the pools
whose workers have gone only the latest few stay open.
"""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing.context import get_spawning_popen
from types import FunctionType, ModuleType
from typing import Any, cast

import wrapt
from torch.utils.data import DataLoader, get_worker_info

from ._envelope import BatchReceiver, Counters
from ._fetcher import hook_fetcher
from ._packing import MISSING_NAME

_MAX_UNUSED_POOLS = 8
# How many objects are looked at in search of a `Collate` that another function calls.
_MAX_SEARCHED = 5000

# The routes that have a pool in this process, least recently opened first.
_OPEN: weakref.WeakKeyDictionary[Route, None] = weakref.WeakKeyDictionary()
_FORKING = threading.local()


class Route:
    """The way from a `Collate` in a worker to a pool in the process that started the worker."""

    def __init__(self, budget: int | None, pins: bool, address: str | None = None) -> None:
        self.budget, self.pins = budget, pins
        # Set in workers only.
        self.address: str | None = None
        self.lead_to(address)
        # By process id. A forked child never drops its parent's, whose threads it does not have.
        self._receivers: dict[int, BatchReceiver] = {}
        self._counters: dict[int, Counters] = {}
        # The iterators whose workers may still send batches.
        self._users: weakref.WeakSet[object] = weakref.WeakSet()

    def lead_to(self, address: str | None) -> None:
        """With an address, this process is a worker that sends its batches there."""
        self.address = address
        if address is not None:
            hook_fetcher()

    @property
    def receiver(self) -> BatchReceiver | None:
        return self._receivers.get(os.getpid())

    @property
    def counters(self) -> Counters:
        return self._counters.setdefault(os.getpid(), Counters())

    def open(self, user: object) -> str | None:
        """Gives this process a pool for at least as long as `user` lives, and returns its address."""
        if MISSING_NAME:
            warn_once(f"this PyTorch has no {MISSING_NAME}")
            return None
        self._users.add(user)
        _OPEN.pop(self, None)
        _OPEN[self] = None
        for route in [route for route in list(_OPEN) if not route._users][:-_MAX_UNUSED_POOLS]:
            _OPEN.pop(route, None)
            route._receivers.pop(os.getpid(), None)
        try:
            receiver = self.receiver or BatchReceiver(self.budget, self.pins, self.counters)
        except (MemoryError, RuntimeError) as error:
            warn_once(str(error))
            return None
        # Of two threads that get here, both use the first one's.
        return self._receivers.setdefault(os.getpid(), receiver).address

    def __reduce__(self) -> tuple[Any, ...]:
        # Any copy but a spawned worker's, such as one in a checkpoint, gets a pool of its own.
        iterator, _ = _starting_loader() if get_spawning_popen() else (None, None)
        return Route, (self.budget, self.pins, None if iterator is None else self.open(iterator))


class RoutedFunction(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """A function with a route. wrapt keeps names that begin with `_self_` on the proxy, and passes on all others."""

    _self_route: Route


@functools.cache
def warn_once(cause: str) -> None:
    warnings.warn(f"millpond has no pool, so batches travel the stock way: {cause}", stacklevel=1)


def _starting_loader() -> tuple[object, object]:
    """The iterator that this thread is making and its loader's `collate_fn`, or None twice.

    PyTorch has no hook for the start of workers. Its iterators, and those of libraries that build on it, start them in
    a constructor that is given the loader.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        # Reading a frame's variables keeps them alive, so leave all other frames alone.
        if code.co_name == "__init__" and code.co_argcount >= 2:
            iterator, loader = map(frame.f_locals.get, code.co_varnames[:2])
            if isinstance(loader, DataLoader) and hasattr(type(iterator), "__next__"):
                return iterator, loader.collate_fn
    return None, None


def _parts(value: object) -> Iterable[object]:
    if type(value) is FunctionType:
        return [
            value.__closure__,
            value.__defaults__,
            vars(value),
            *map(value.__globals__.get, value.__code__.co_names),
        ]
    return () if issubclass(type(value), type | ModuleType | DataLoader) else gc.get_referents(value)


def _routes_of(collate_fn: object) -> Iterator[Route]:
    """Those of a `Collate`, or of the ones that a function holds, as the collator of Hugging Face's Trainer does."""
    found = [collate_fn]
    seen = {id(collate_fn)}
    for value in found:
        if issubclass(type(value), RoutedFunction):
            yield cast(RoutedFunction, value)._self_route
            continue
        for part in filter(gc.is_tracked, itertools.islice(_parts(value), _MAX_SEARCHED - len(found))):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)


def _before_fork() -> None:
    _FORKING.addresses = {}
    iterator, collate_fn = (None, None) if get_worker_info() else _starting_loader()
    _FORKING.addresses = {route: route.open(iterator) for route in _routes_of(collate_fn)}


def _in_child() -> None:
    for route, address in _FORKING.addresses.items():
        route.lead_to(address)
    if _FORKING.addresses:
        # A full collection would write to every inherited container, and so copy the pages of the parent's modules.
        gc.freeze()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _FORKING.addresses.clear(), after_in_child=_in_child)
