"""The device pools as PyTorch's CUDA allocator."""

import ctypes
import functools
from typing import Any

import torch

from .. import _native

# c10::detail::torchCheckFail(const char*, const char*, unsigned, const char*)
_THROW = "_ZN3c106detail14torchCheckFailEPKcS2_jS2_"


@functools.cache
def use_cuda_allocator() -> None:
    """Takes all CUDA tensors from the pools that `millpond.cupy.use_allocator` uses too.

    Call it before the first use of CUDA. `torch.cuda.memory_stats`, `cudnn.benchmark`, CUDA graphs and sending CUDA
    tensors to other processes do not work afterwards. `millpond.device_stats` has the figures.
    """
    if torch.version.cuda is None:
        raise RuntimeError(f"PyTorch {torch.__version__} was not built for CUDA")
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        raise RuntimeError("PyTorch has begun to use CUDA: call millpond.torch.use_cuda_allocator() before that")
    allocate, free, record_stream, empty_cache = functions()
    allocator: Any = torch._C._cuda_customAllocator(allocate, free)
    allocator.set_record_stream_fn(record_stream)
    allocator.set_reset_fn(empty_cache)
    torch._C._cuda_changeCurrentAllocator(allocator)


def functions() -> list[int]:
    """The addresses of the C functions that allocate, free, record a stream and empty the cache."""
    throw = ctypes.cast(ctypes.CDLL(torch._C.__file__)[_THROW], ctypes.c_void_p).value
    assert throw is not None
    return _native.plug_into_torch(throw)
