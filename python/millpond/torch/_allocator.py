"""The device pools as PyTorch's CUDA allocator."""

import functools
import warnings
from typing import Any

import torch

from .. import _native
from . import _cxx

_TERMS = ("current", "peak", "allocated", "freed")
# What `torch.cuda.memory_summary` and other readers of `memory_stats` expect to find.
_GAUGES = (
    *("allocation", "segment", "active", "inactive_split"),
    *("allocated_bytes", "reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes"),
)
_COUNTERS = ("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free")


@functools.cache
def use_cuda_allocator() -> None:
    """Takes all CUDA tensors from the pools that `millpond.cupy.use_allocator` uses too.

    Call it before the first use of CUDA. CUDA graphs, `torch.cuda.MemPool`, memory snapshots and sending CUDA tensors
    to other processes raise `RuntimeError` afterwards. It warns if this PyTorch lacks a C++ name that millpond needs.
    """
    if torch.version.cuda is None:
        raise RuntimeError(f"PyTorch {torch.__version__} was not built for CUDA")
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        raise RuntimeError("PyTorch has begun to use CUDA: call millpond.torch.use_cuda_allocator() before that")
    allocate, free, record_stream, empty_cache = functions()
    set_fraction, cache_info = _native.torch_extras()
    allocator: Any = torch._C._cuda_customAllocator(allocate, free)
    allocator.set_record_stream_fn(record_stream)
    allocator.set_reset_fn(empty_cache)
    allocator.set_memory_fraction_fn(set_fraction)
    torch._C._cuda_changeCurrentAllocator(allocator)
    _answer_for_stats()
    if not _cxx.out_of_memory_parts():
        _warn("a full GPU raises RuntimeError and not torch.OutOfMemoryError, so cuDNN cannot retry with less memory")
    methods = {_cxx.CACHE_INFO: cache_info}
    if plain_copy := _cxx.method_address(_cxx.COPY):
        methods[_cxx.COPY] = _native.torch_copy(plain_copy)
    overridden = _cxx.override(methods)
    if _cxx.CACHE_INFO not in overridden:
        _warn("convolutions fail while torch.backends.cudnn.benchmark is True, so leave it False")
    if _cxx.COPY not in overridden:
        _warn("copies fail between GPUs that have no peer access")


def _warn(consequence: str) -> None:
    warnings.warn(f"with millpond's allocator on PyTorch {torch.__version__}, {consequence}", stacklevel=3)


def functions() -> list[int]:
    """The addresses of the C functions that allocate, free, record a stream and empty the cache."""
    return _native.plug_into_torch(_cxx.check_fail(), _cxx.out_of_memory_parts())


def _memory_stats(device: int) -> dict[str, Any]:
    """In PyTorch's form. The bytes that are allocated and reserved are counted, and every other figure is 0."""
    allocated, peak_allocated, reserved, peak_reserved = _native.device_totals(device, False)
    pools = ("all", "small_pool", "large_pool")
    stats: dict[str, Any] = {gauge: {pool: dict.fromkeys(_TERMS, 0) for pool in pools} for gauge in _GAUGES}
    for gauge in "allocated_bytes", "active_bytes", "requested_bytes":
        stats[gauge]["all"].update(current=allocated, peak=peak_allocated)
    stats["reserved_bytes"]["all"].update(current=reserved, peak=peak_reserved)
    stats |= {gauge: dict.fromkeys(_TERMS, 0) for gauge in ("oversize_allocations", "oversize_segments")}
    return stats | dict.fromkeys(_COUNTERS, 0) | {"max_split_size": -1}


def _reset_peaks(device: int) -> None:
    _native.device_totals(device, True)


def _answer_for_stats() -> None:
    """Replaces the bindings behind `memory_allocated` and its like, which fail on any pluggable allocator."""
    answers = {
        ("_cuda_memoryStats", "_accelerator_getDeviceStats"): _memory_stats,
        ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"): _reset_peaks,
        ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats"): lambda device: None,
    }
    for names, answer in answers.items():
        for name in filter(functools.partial(hasattr, torch._C), names):
            setattr(torch._C, name, answer)
