"""CuPy on millpond's device pools."""

import functools
import gc

import cupy

from . import _native
from ._pool import device_stats

__all__ = ["use_allocator"]


def use_allocator() -> None:
    """Takes CuPy's later arrays from the pools that `millpond.torch.use_cuda_allocator` uses too.

    A GPU that another cannot have as its peer keeps CuPy's own pool.
    """
    cupy.cuda.set_allocator(_allocate)


@functools.cache
def _is_open_to_all(device: int) -> bool:
    """CuPy's copies between GPUs reach mapped memory only through peer access."""
    others = set(range(cupy.cuda.runtime.getDeviceCount())) - {device}
    return all(cupy.cuda.runtime.deviceCanAccessPeer(other, device) for other in others)


def _new_block(size: int, device: int) -> _native.DeviceBlock:
    stream = cupy.cuda.get_current_stream()
    try:
        return _native.DeviceBlock(size, device, stream.ptr, stream)
    except MemoryError:
        # Arrays in reference cycles may hold the memory, and programs rely on CuPy's own pool to look for those.
        gc.collect()
    return _native.DeviceBlock(size, device, stream.ptr, stream)


def _allocate(size: int) -> object:
    device = cupy.cuda.runtime.getDevice()
    if not _is_open_to_all(device):
        return cupy.get_default_memory_pool().malloc(size)
    try:
        block = _new_block(size, device)
    except MemoryError as error:
        raise cupy.cuda.memory.OutOfMemoryError(size, device_stats(device).memory.current.committed) from error
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, size, block, device), 0)
