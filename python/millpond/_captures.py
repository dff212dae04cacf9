"""Telling the pools when PyTorch or CuPy captures a CUDA graph.

A pool learns that copies have finished from an event for a whole context, which would spoil any capture in it. The
driver cannot say whether there is one, so the methods that begin and end a capture are wrapped.
"""

import functools
import sys
import threading
from typing import Any

from . import _native

# A module, its class, and the names of the two methods.
_CAPTURERS = [
    ("torch.cuda", "CUDAGraph", "capture_begin", "capture_end"),
    ("torch.accelerator", "Graph", "capture_begin", "capture_end"),
    ("cupy.cuda", "Stream", "begin_capture", "end_capture"),
    ("cupy.cuda", "ExternalStream", "begin_capture", "end_capture"),
]

_WRAPPED: dict[type, int] = {}
_CAPTURING: set[int] = set()


def watch_captures() -> None:
    """Wraps the methods of those libraries that have been imported by now."""
    for module, name, begin, end in _CAPTURERS:
        kind = getattr(sys.modules.get(module), name, None)
        if kind is None or kind in _WRAPPED or not hasattr(kind, begin):
            continue
        if _WRAPPED.setdefault(kind, threading.get_ident()) == threading.get_ident():
            _wrap(kind, begin, end)


def _key(capturer: object) -> int:
    # Two of CuPy's objects may stand for one stream.
    return getattr(capturer, "ptr", id(capturer))


def _end(key: int) -> None:
    if key in _CAPTURING:
        _CAPTURING.discard(key)
        _native.end_capture()


def _wrap(kind: type, begin_name: str, end_name: str) -> None:
    begin, end = getattr(kind, begin_name), getattr(kind, end_name)

    @functools.wraps(begin)
    def begin_capture(self: object, *arguments: Any, **options: Any) -> Any:
        if _key(self) in _CAPTURING:
            return begin(self, *arguments, **options)
        _native.begin_capture()
        _CAPTURING.add(_key(self))
        try:
            return begin(self, *arguments, **options)
        except BaseException:
            _end(_key(self))
            raise

    @functools.wraps(end)
    def end_capture(self: object, *arguments: Any, **options: Any) -> Any:
        try:
            return end(self, *arguments, **options)
        finally:
            _end(_key(self))

    setattr(kind, begin_name, begin_capture)
    setattr(kind, end_name, end_capture)
