"""A fast and lean memory allocator and buffer pools for data pipelines.

`millpond.torch`, `millpond.cupy` and `millpond.dask` each load their framework when they are first used.
"""

import importlib
from types import ModuleType

from . import _native
from ._heap import NotLoadedError, is_loaded, mark, stats, trim
from ._library import library_path
from ._magic import load_ipython_extension
from ._pool import DeviceArray, Pool, device_stats
from ._report import Report, report
from ._share import SharedMapping, SharedSequence, share
from ._stats import ClassStats, PoolStats, Stats, Usage
from ._track import Line, Tracked, track

__all__ = [
    "ClassStats",
    "DeviceArray",
    "Line",
    "NotLoadedError",
    "Pool",
    "PoolStats",
    "Report",
    "SharedMapping",
    "SharedSequence",
    "Stats",
    "Tracked",
    "Usage",
    "device_stats",
    "is_loaded",
    "library_path",
    "load_ipython_extension",
    "mark",
    "report",
    "share",
    "stats",
    "track",
    "trim",
]
__version__: str = _native.VERSION


def __getattr__(name: str) -> ModuleType:
    if name in ("cupy", "dask", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
