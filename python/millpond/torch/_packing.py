"""Putting one batch into the pool, in a worker.

PyTorch's own code collates, with its step for tensors replaced by one that stacks into the pool. The batch is then
pickled, which reaches into any class, and each large storage that is not yet in the pool is copied there.
"""

from __future__ import annotations

import ctypes
import io
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy
import torch
from torch import Tensor, UntypedStorage

from .._native import Memory, Pool
from ._envelope import Envelope, Parcel, array_at, storage_at
from ._storage import storage_over, storage_with, tensor_over

try:
    from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

    MISSING_NAME = None
except ImportError:
    MISSING_NAME = "collate_tensor_fn or default_collate_fn_map in torch.utils.data._utils.collate"

# A shorter storage is copied to ordinary memory on arrival, which costs less than a call to the pool and pins nothing.
_LARGE = 64 << 10
# A longer pickle goes through the pool too. A worker that is killed in a long write leaves the loader's pipe locked.
_LONGEST_MESSAGE = 3 << 10


def pack(writer: BatchWriter, address: str, collate: Callable[[], Any]) -> Envelope:
    is_stock = default_collate_fn_map.get(Tensor) is collate_tensor_fn
    try:
        if is_stock:
            default_collate_fn_map[Tensor] = writer.stack
        # No name holds the batch, so that it is gone by the time that it is sealed.
        contents = _Pickler.write(writer, collate())
    finally:
        if is_stock and default_collate_fn_map.get(Tensor) == writer.stack:
            default_collate_fn_map[Tensor] = collate_tensor_fn
    return writer.seal(address, contents)


def has_stock_steps() -> bool:
    """Whether `default_collate` still has PyTorch's own steps for tensors, arrays and the usual containers."""
    steps = default_collate_fn_map
    is_claimed = any(issubclass(kind, key) for key in steps for kind in (dict, list, tuple))
    for_arrays = getattr(steps.get(numpy.ndarray), "__module__", None)
    return steps.get(Tensor) is collate_tensor_fn and for_arrays == collate_tensor_fn.__module__ and not is_claimed


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


class BatchWriter:
    """The large parts of one batch."""

    def __init__(self, pool: Pool | None) -> None:
        self._pool = pool
        self.is_full = False
        # The pool's memory that tensors were made in, by its address.
        self._made: dict[int, Memory] = {}
        self._parcels: list[Memory] = []
        # The batches that samples are being moved into, by their address.
        self._begun: dict[int, Tensor] = {}

    def _take(self, size: int) -> Memory | None:
        memory = self._pool.try_take(size) if self._pool and not self.is_full else None
        self.is_full = memory is None
        return memory

    def _copy(self, address: int, size: int) -> Memory | None:
        memory = self._take(size)
        if memory:
            ctypes.memmove(memory.address, address, size)
        return memory

    def empty(self, like: Tensor, shape: Sequence[int], size: int, strides: Sequence[int] = ()) -> Tensor | None:
        """A tensor of `size` bytes, or None if it is large and does not fit."""
        if size < _LARGE:
            storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
        elif memory := self._take(size):
            self._made[memory.address] = memory
            storage = storage_over(memory)
        else:
            return None
        return tensor_over(storage, like.dtype, 0, shape, strides)

    def begin(self, like: Tensor, count: int) -> Tensor | None:
        """An empty batch, whose rows `stack` will leave where they are. None if it does not fit yet."""
        batch = self.empty(like, (count, *like.shape), count * like.nbytes)
        # There may be room by the time that the samples have been made.
        self.is_full = False
        if batch is not None:
            self._begun[batch.data_ptr()] = batch
        return batch

    def _finish(self, samples: Sequence[Tensor]) -> Tensor | None:
        """The batch that was begun for these samples, unless one of them does not suit it."""
        batch = self._begun.pop(samples[0].data_ptr(), None) if self._begun else None
        if batch is None:
            return None
        for row, sample in zip(batch, samples, strict=True):
            is_plain = type(sample) is Tensor and _is_dense(sample) and not sample.requires_grad
            if not is_plain or (sample.dtype, sample.shape) != (row.dtype, row.shape):
                return None
            if sample.data_ptr() != row.data_ptr():
                row.copy_(sample)
        return batch

    def stack(self, batch: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if _is_dense(first):
            if (finished := self._finish(batch)) is not None:
                return finished
            out = self.empty(first, (len(batch), *first.shape), len(batch) * first.numel() * first.element_size())
            if out is not None:
                # A subclass has its say on the result's type, as it does in PyTorch's own step.
                return torch.stack(batch, 0, out=out if type(first) is Tensor else first.new(out))  # type: ignore[arg-type]
        return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)

    def add(self, address: int, size: int) -> int | None:
        """Makes a parcel of these bytes and returns its number, or None if they do not fit."""
        made = self._made.get(address)
        memory = self._made.pop(address) if made and made.size == size else self._copy(address, size)
        if memory is None:
            return None
        self._parcels.append(memory)
        return len(self._parcels) - 1

    def _offer(self, memory: Memory) -> Parcel:
        if not memory.is_viewed():
            return memory.offer()
        # The user's function has kept the tensor, so its memory cannot change hands.
        copy = self._copy(memory.address, memory.size)
        return copy.offer() if copy else storage_over(memory).clone()  # type: ignore[no-untyped-call]

    def seal(self, address: str, contents: bytes) -> Envelope:
        self._made.clear()
        self._begun.clear()
        parcels = [self._offer(memory) for memory in self._parcels]
        is_fallback = self.is_full
        if len(contents) > _LONGEST_MESSAGE and (memory := self._take(len(contents))):
            ctypes.memmove(memory.address, contents, len(contents))
            return Envelope(address, None, [*parcels, memory.offer()], is_fallback)
        return Envelope(address, contents, parcels, self.is_full)


class _Pickler(ForkingPickler):
    """What it does not know, it leaves to the reducers that a stock loader uses."""

    def __init__(self, file: io.BytesIO, writer: BatchWriter) -> None:
        super().__init__(file)
        self._writer = writer
        self._stock_storages: set[int] = set()

    @classmethod
    def write(cls, writer: BatchWriter, batch: object) -> bytes:
        file = io.BytesIO()
        cls(file, writer).dump(batch)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._reduce_tensor(value)
        if type(value) is UntypedStorage:
            return self._reduce_storage(value)
        if type(value) is numpy.ndarray:
            return self._reduce_array(value)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        is_plain = type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        if not _is_dense(tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return NotImplemented
        storage, size = tensor.untyped_storage(), tensor.numel() * tensor.element_size()
        # A slice of a whole data set, or a label that is a column of the batch.
        if storage.nbytes() >= max(_LARGE, 2 * size + 1):
            strides = torch.empty_like(tensor, device="meta").stride() if is_plain else ()
            alone = self._writer.empty(tensor, tensor.shape, size, strides) if is_plain else None
            if alone is None:
                self._stock_storages.add(storage.data_ptr())
                return NotImplemented
            tensor = alone.copy_(tensor)
            storage = tensor.untyped_storage()
        if not is_plain:
            return NotImplemented
        return tensor_over, (storage, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def _reduce_storage(self, storage: UntypedStorage) -> Any:
        if storage.device.type != "cpu" or storage.data_ptr() in self._stock_storages:
            return NotImplemented
        address, size = storage.data_ptr(), storage.nbytes()
        if size < _LARGE:
            return storage_with, (ctypes.string_at(address, size),)
        index = self._writer.add(address, size)
        return NotImplemented if index is None else (storage_at, (index,))

    def _reduce_array(self, array: numpy.ndarray[Any, Any]) -> Any:
        if array.nbytes < _LARGE or array.dtype.hasobject or not array.dtype.isnative:
            return NotImplemented
        dense = array if array.flags.forc else array.copy()
        index = self._writer.add(dense.ctypes.data, dense.nbytes)
        return NotImplemented if index is None else (array_at, (index, dense.shape, dense.dtype, dense.strides))
