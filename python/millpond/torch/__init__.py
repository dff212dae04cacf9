"""PyTorch's loaders on a recycled shared pool, and its CUDA tensors on millpond's device pools."""

from ._allocator import use_cuda_allocator
from ._collate import Collate, LoaderStats
from ._loader import DataLoader
from ._ranks import share_across_ranks

__all__ = ["Collate", "DataLoader", "LoaderStats", "share_across_ranks", "use_cuda_allocator"]
