"""CuPy on millpond's device pools."""

import cupy

from . import _native
from ._pool import device_stats

__all__ = ["use_allocator"]


def use_allocator() -> None:
    """Takes CuPy's later arrays from the pools that `millpond.torch.use_cuda_allocator` uses too."""
    cupy.cuda.set_allocator(_allocate)


def _allocate(size: int) -> object:
    device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
    try:
        block = _native.DeviceBlock(size, device, stream.ptr, stream)
    except MemoryError as error:
        raise cupy.cuda.memory.OutOfMemoryError(size, device_stats(device).memory.current.committed) from error
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, size, block, device), 0)
