"""A batch between its worker and the loader's process, and how it is opened there."""

from __future__ import annotations

import io
import pickle
import time
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy
import torch
from torch import UntypedStorage

from .. import _native
from .._arrays import bytes_of
from .._captures import watch_captures
from ._storage import holding, storage_over, tensor_over

# Large bytes: a token of the pool's, or a storage that travels the stock way.
Parcel: TypeAlias = bytes | UntypedStorage

# Pinning is slow and so are some training steps.
_PINNED_IDLE_SECONDS = 10.0
# From a killed worker's sockets closing until its parent can see that it has ended.
_DYING_SECONDS = 0.5

_RECEIVERS: weakref.WeakValueDictionary[str, BatchReceiver] = weakref.WeakValueDictionary()


@dataclass
class Counters:
    batches: int = 0
    fallbacks: int = 0


class BatchReceiver:
    """A pool, in the process that receives its batches."""

    def __init__(self, budget: int | None, pins: bool, counters: Counters) -> None:
        self.pins = pins and torch.version.cuda is not None
        kind, idle_time = ("pinnable", _PINNED_IDLE_SECONDS) if self.pins else ("shared", None)
        self.pool = _native.Pool(kind, budget, idle_time, 0)
        self.address = str(self.pool.address)
        self.counters = counters
        _RECEIVERS[self.address] = self
        if self.pins:
            watch_captures()

    def receive_all(self, parcels: list[Parcel]) -> list[Any]:
        # In a loader's pinning thread, the current device is that of the thread which began the epoch.
        device = torch.cuda.current_device() if self.pins and torch.cuda.is_available() else None
        if device is not None:
            watch_captures()
            self.pool.fence_dropped()
        try:
            return [self.pool.receive(parcel, device) if isinstance(parcel, bytes) else parcel for parcel in parcels]
        except ConnectionError:
            # The loader reports a dead worker in place of this error, if it finds one.
            time.sleep(_DYING_SECONDS)
            raise ConnectionError("the worker that made this batch has ended") from None


@dataclass(slots=True, repr=False, eq=False)
class Envelope:
    """What `Collate` returns in a worker. Unpickling it gives the batch."""

    address: str
    # The batch's pickle, or else that is the last parcel.
    contents: bytes | None
    parcels: list[Parcel]
    is_fallback: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (self.address, self.contents, self.parcels, self.is_fallback)

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError(_SEALED)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TypeError(_SEALED)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_SEALED)


_SEALED = "in a worker, millpond.torch.Collate seals its batch: put it around your function, as in Collate(function)"


def storage_at(index: int) -> NoReturn:
    """Stands in a batch's pickle for `_Parcels.storage_at`."""
    raise TypeError("only an envelope has parcels")


def array_at(index: int, shape: tuple[int, ...], dtype: numpy.dtype[Any], strides: tuple[int, ...]) -> NoReturn:
    """Stands in a batch's pickle for `_Parcels.array_at`."""
    raise TypeError("only an envelope has parcels")


class _Opener(pickle.Unpickler):
    def __init__(self, contents: bytes, parcels: list[Any]) -> None:
        super().__init__(io.BytesIO(contents))
        self._parcels = _Parcels(parcels)

    def find_class(self, module: str, name: str) -> Any:
        return getattr(self._parcels, name) if module == __name__ else super().find_class(module, name)


@dataclass
class _Parcels:
    """Apart from the unpickler, whose memo would make a cycle of its own methods and keep the batch."""

    items: list[Any]

    def storage_at(self, index: int) -> Any:
        item = self.items[index]
        return item if isinstance(item, UntypedStorage) else holding(storage_over(item), item)

    def array_at(self, index: int, shape: tuple[int, ...], dtype: numpy.dtype[Any], strides: tuple[int, ...]) -> Any:
        item = self.items[index]
        is_stock = isinstance(item, UntypedStorage)
        data = tensor_over(item, torch.uint8, 0, (item.nbytes(),)).numpy() if is_stock else bytes_of(item)
        return numpy.ndarray(shape, dtype, data, strides=strides)


def _open(address: str, contents: bytes | None, parcels: list[Parcel], is_fallback: bool) -> Any:
    receiver = _RECEIVERS.get(address)
    if receiver is None:
        raise RuntimeError("a batch from millpond.torch.Collate is for the process that started its worker")
    items = receiver.receive_all(parcels)
    if contents is None:
        last = items.pop()
        contents = bytes_of(last).tobytes()
    receiver.counters.batches += 1
    receiver.counters.fallbacks += is_fallback
    return _Opener(contents, items).load()
