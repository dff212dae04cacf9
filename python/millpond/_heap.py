"""The preloaded heap, and the timeline of `millpond run`."""

from . import _native
from ._stats import Stats, stats_from


class NotLoadedError(RuntimeError):
    """This process's `malloc` is not millpond's."""


_NOT_LOADED = (
    "millpond's heap is not loaded in this process, and an import cannot load it. Start Python with "
    "`millpond run -- python ...`, or with this release's `$(millpond lib)` first in LD_PRELOAD."
)


def is_loaded() -> bool:
    """Whether this process's `malloc` is millpond's."""
    return _native.heap_stats() is not None


def stats() -> Stats:
    """A snapshot of this process's heap. Raises `NotLoadedError` if it is not millpond's."""
    values = _native.heap_stats()
    if values is None:
        raise NotLoadedError(_NOT_LOADED)
    return stats_from(values)


def trim() -> int:
    """Gives the heap's free memory back now, and returns how many bytes went. Raises as `stats` does."""
    released = _native.heap_trim()
    if released is None:
        raise NotLoadedError(_NOT_LOADED)
    return released


def mark(label: str) -> None:
    """Labels this moment on the timeline of `millpond run`. Elsewhere it does nothing.

    Labels that differ only in their digits, such as "epoch 1" and "epoch 2", mark the cycles that the verdict compares.
    """
    _native.mark(label)
