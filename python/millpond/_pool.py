"""Arrays from a pool."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, SupportsIndex, TypeAlias, TypeVar, overload

from . import _native
from ._arrays import bytes_of
from ._captures import watch_captures
from ._sizes import parse_budget
from ._stats import PoolStats, pool_stats_from

if TYPE_CHECKING:
    import numpy
    from numpy.typing import DTypeLike, NDArray

_SOURCES = ("host", "shared", "pinned", "device")
_DLPACK_CUDA = 2
# By NumPy's kind: DLPack's code, and the longest item in bytes.
_DLPACK_TYPES = {"i": (0, 8), "u": (1, 8), "f": (2, 8), "c": (5, 16), "b": (6, 1)}

_Array = TypeVar("_Array")
_Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


class DeviceArray:
    """An array on a GPU, for `torch.from_dlpack`, `cupy.from_dlpack` and their like. `Pool.empty` makes it."""

    def __init__(self, memory: _native.Memory, shape: tuple[int, ...], dtype: numpy.dtype[Any], device: int) -> None:
        self._memory, self._shape, self._dtype, self._device = memory, shape, dtype, device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> numpy.dtype[Any]:
        return self._dtype

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self._device})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # `stream` has nothing to wait for: the pool reuses memory only after every stream has finished with it.
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported where it is, without a copy")
        item = _DLPACK_TYPES[self.dtype.kind][0], 8 * self.dtype.itemsize
        return self._memory.capsule(self.shape, item, self.__dlpack_device__())


class Pool(Generic[_Array]):
    """Recycled memory for arrays of any shape, within a budget.

    `source` is "host", "shared" (with forked children), "pinned" or "device". The last two use the GPU numbered
    `device`, and raise `RuntimeError` without one. `budget` is a number of bytes or a text such as "2GiB". Memory that
    has been free for `idle_time` seconds, by default one, goes back to the system. Pinned memory stays until
    `trim`, or until the pool has gone.
    """

    @overload
    def __init__(
        self: Pool[NDArray[Any]],
        source: Literal["host", "shared", "pinned"] = "host",
        *,
        budget: int | str | None = None,
        idle_time: float | None = None,
        device: int = 0,
    ) -> None: ...

    @overload
    def __init__(
        self: Pool[DeviceArray],
        source: Literal["device"],
        *,
        budget: int | str | None = None,
        idle_time: float | None = None,
        device: int = 0,
    ) -> None: ...

    def __init__(
        self, source: str = "host", *, budget: int | str | None = None, idle_time: float | None = None, device: int = 0
    ) -> None:
        if source not in _SOURCES:
            raise ValueError(f"source is one of {', '.join(map(repr, _SOURCES))}, not {source!r}")
        self._source, self._device = source, _ordinal(device)
        self._pool = _native.Pool(source, parse_budget("budget", budget), idle_time, self._device)

    def empty(self, shape: _Shape, dtype: DTypeLike = float, *, timeout: float | None = None) -> _Array:
        """An array with arbitrary contents: NumPy's, or a `DeviceArray`. Its memory goes back with its last view.

        It waits while the budget is full, and after `timeout` seconds raises `TimeoutError`. An array that could never
        fit raises `MemoryError` at once.
        """
        import numpy

        item, lengths = numpy.dtype(dtype), _lengths(shape)
        if item.hasobject:
            raise TypeError(f"a pool holds plain data, and {item} holds Python objects")
        is_exportable = item.isnative and 0 < item.itemsize <= _DLPACK_TYPES.get(item.kind, (0, 0))[1]
        if self._source == "device" and not is_exportable:
            raise TypeError(f"DLPack cannot describe {item}")
        if item.itemsize == 0:
            raise TypeError(f"the items of {item} have no length")
        size = math.prod(lengths) * item.itemsize
        if size >= 2**63:
            raise MemoryError(f"no memory holds {size} bytes")
        if self._source in ("pinned", "device"):
            watch_captures()
        memory = self._pool.take(size, timeout)
        array: Any
        if self._source == "device":
            array = DeviceArray(memory, lengths, item, self._device)
        else:
            array = numpy.ndarray(lengths, item, bytes_of(memory))
        return array  # type: ignore[no-any-return]

    def stats(self) -> PoolStats:
        """A snapshot, which for a shared pool covers every process."""
        return pool_stats_from(self._pool.stats())

    def trim(self) -> int:
        """Gives all idle memory back now, and returns how many bytes went."""
        return self._pool.trim()


def device_stats(device: int = 0) -> PoolStats:
    """The sums over the pools that PyTorch and CuPy share on a GPU, once they have been told to use millpond."""
    return pool_stats_from(_native.device_stats(_ordinal(device)))


def _ordinal(device: int) -> int:
    if not 0 <= operator.index(device) < 2**31:
        raise ValueError(f"device is a GPU's number, from 0, not {device!r}")
    return operator.index(device)


def _lengths(shape: _Shape) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(length < 0 for length in lengths):
        raise ValueError(f"a shape has no negative length, and this is {lengths}")
    return lengths
