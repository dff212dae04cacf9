"""Rows in a sealed file.

A row is a pickle, and its *place* is the offset of that. The data of arrays lies outside the pickle, so that it can be
used where it is. A row with such data has a negative place, whose complement is the offset of a pickled pair: the row's
own pickle, and the start and end of each array's data.
"""

from __future__ import annotations

import io
import pickle
import sys
from typing import TYPE_CHECKING, Any

from ._sealed import FileWriter

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray
    from torch import Tensor, dtype

_PROTOCOL = 5
# Every type's alignment is met. From the second length on, a whole cache line wastes little.
_ALIGNMENT, _LONG_DATA, _CACHE_LINE = 16, 1024, 64


def write_row(writer: FileWriter, row: object, index: int, role: str = "row") -> int:
    """Returns the row's place. `role` and `index` name it in an error."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _RowPickler(stream, _PROTOCOL, buffer_callback=buffers.append).dump(row)
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(f"{role} {index} cannot be shared, because it cannot be pickled: {error}") from error
    if not buffers:
        return writer.append(stream.getvalue())
    spans = []
    for data in map(pickle.PickleBuffer.raw, buffers):
        start = writer.append(data, _ALIGNMENT if len(data) < _LONG_DATA else _CACHE_LINE)
        spans.append((start, start + len(data)))
    return ~writer.append(pickle.dumps((stream.getvalue(), spans), _PROTOCOL))


def read_row(view: memoryview, place: int) -> Any:
    # `loads` ignores whatever follows a pickle.
    if place >= 0:
        return pickle.loads(view[place:])
    row, spans = pickle.loads(view[~place:])
    return pickle.loads(row, buffers=[view[start:end] for start, end in spans])


class _RowPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A program that has not imported a library has none of its values.
        if (numpy := sys.modules.get("numpy")) and type(value) is numpy.ndarray:
            return _reduce_array(value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return _reduce_tensor(value)
        return NotImplemented


def _reduce_array(array: NDArray[Any]) -> Any:
    """NumPy's own way copies strided arrays and dates at each read, and takes longer over the type than the data."""
    item = array.dtype
    if item.hasobject or not item.itemsize:
        return NotImplemented
    is_transposed = array.flags.fnc
    data = (array.T if is_transposed else array).ravel().view("u1")
    name = item.str if item.kind in "biufcmMSU" and item.isbuiltin != 2 and not item.metadata else item
    return _array, (pickle.PickleBuffer(data.data), name, array.shape, is_transposed)


def _array(data: memoryview, item: DTypeLike, shape: tuple[int, ...], is_transposed: bool) -> NDArray[Any]:
    import numpy

    # Unlike `ndarray`, this keeps the read-only view as the base, so `setflags` cannot make the array writable.
    return numpy.frombuffer(data, item).reshape(shape, order="F" if is_transposed else "C")


def _reduce_tensor(tensor: Tensor) -> Any:
    """PyTorch's own way is slow, and would store all of a large tensor for each view of it."""
    import torch

    if tensor.layout is not torch.strided or tensor.is_nested:
        return NotImplemented
    is_plain = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_quantized or vars(tensor))
    if is_plain and tensor.is_cpu:
        alone = tensor.clone()
        data = alone.as_strided((alone.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(data.data), alone.dtype, tuple(alone.shape), alone.stride())
    if tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return NotImplemented
    alone = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    vars(alone).update(vars(tensor))
    return alone.__reduce_ex__(_PROTOCOL) if type(alone) is type(tensor) else NotImplemented  # type: ignore[no-untyped-call]


def _tensor(data: memoryview, item: dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """A copy, since PyTorch has no read-only tensors."""
    import ctypes

    import numpy
    import torch

    tensor = torch.empty_strided(shape, strides, dtype=item, device="cpu")
    ctypes.memmove(tensor.data_ptr(), numpy.frombuffer(data, "u1").ctypes.data, len(data))
    return tensor
