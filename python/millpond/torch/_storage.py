"""Tensors over a pool's memory."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import from_dlpack

from .._native import Memory

_DLPACK_BYTE = (1, 8)
_DLPACK_CPU = (1, 0)


def storage_over(memory: Memory) -> UntypedStorage:
    """It is exactly as long, so that `torch.save` writes nothing else."""
    return from_dlpack(memory.capsule((memory.size,), _DLPACK_BYTE, _DLPACK_CPU)).untyped_storage()


def holding(storage: UntypedStorage, owner: object) -> UntypedStorage:
    """Sending a storage to another process moves it to new bytes, while NumPy's views of it stay on the old ones."""
    vars(storage)["_millpond_owner"] = owner
    return storage


def storage_with(data: bytes) -> UntypedStorage:
    owner = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    ctypes.memmove(owner.data_ptr(), data, len(data))
    return holding(from_dlpack(torch.to_dlpack(owner)).untyped_storage(), owner)  # type: ignore[attr-defined]


def tensor_over(
    storage: UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int] = ()
) -> Tensor:
    """Without strides it is contiguous."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
