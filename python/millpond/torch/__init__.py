"""PyTorch's loaders on a recycled shared pool, and its CUDA tensors on millpond's device pools."""

from ._allocator import use_cuda_allocator
from ._collate import Collate, LoaderStats
from ._loader import DataLoader

__all__ = ["Collate", "DataLoader", "LoaderStats", "use_cuda_allocator"]
