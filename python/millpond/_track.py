"""The memory of one block of code: its own peak, what it kept, and the lines and holders of those."""

import contextlib
import functools
import gc
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ._heap import NotLoadedError, stats
from ._report import ask, require_watcher
from ._sizes import size_text

# With less, the samples of a block say nothing about its lines.
_LEAST_FOR_LINES = 1 << 20


@dataclass(frozen=True)
class Line:
    """A line of your code. Its sizes are estimates from samples."""

    file: str | None
    line: int | None
    function: str | None
    source: str | None
    peak: int
    """The bytes that it had allocated in the block, and not freed, at the block's peak."""
    kept: int
    """The same at the block's end."""


class Tracked:
    """What `track` gives. Its figures are set when the block ends, and it prints as a short report."""

    def __init__(self, live: int) -> None:
        self.peak = 0
        """The most live bytes of the heap, beyond those at the start."""
        self.kept = 0
        """The live bytes at the end, beyond those at the start. It is negative if the block freed older memory."""
        self.lines: list[Line] = []
        """The largest first."""
        self._live_at_start = self._highest = live
        self._from_ns = self._peak_ns = self._until_ns = time.monotonic_ns()
        self._text: list[list[str]] = [[], [], []]

    def _ask(self, *options: str) -> Any:
        import tempfile

        times = map(str, (self._from_ns, self._peak_ns, self._until_ns))
        with tempfile.TemporaryDirectory() as folder:
            return json.loads(ask(folder, ["--stretch", *times, *options]))

    def _find_lines(self) -> None:
        answer, sizes = self._ask(), dict[tuple[Any, ...], list[int]]()
        for column, sites in enumerate([answer["at_peak"], answer["kept"]]):
            for site in sites:
                place: dict[str, Any] = site["line"] or next(iter(site["frames"]), {})
                key = tuple(place.get(field) for field in ("file", "line", "function", "source"))
                sizes.setdefault(key, [0, 0])[column] += site["bytes"]
        lines = (Line(key[0], key[1], key[2], key[3], peak, kept) for key, (peak, kept) in sizes.items())
        self.lines, self._text = sorted(lines, key=lambda line: -max(line.peak, line.kept)), answer["text"]

    @functools.cached_property
    def holders(self) -> list[str]:
        """What holds the memory that the block has kept. It is looked for when this is first read."""
        if self.kept < _LEAST_FOR_LINES:
            return []
        answer = self._ask("--holders")
        self._text[2] = answer["text"][2]
        return [held["summary"] for held in answer["held_by"]]

    def __repr__(self) -> str:
        at_peak, kept = [f"{'peak':14}{size_text(self.peak)}", *self._text[0]], [f"{'kept':14}{size_text(self.kept)}"]
        if self.kept >= _LEAST_FOR_LINES:
            kept += self._text[1] + (self._text[2] if self.holders else [])
        return "\n".join(at_peak + kept)


# The blocks that have begun and not ended, on any thread. The heap keeps one peak, which each of them takes in.
_open: list[Tracked] = []
_lock = threading.RLock()


def _restart_in_child() -> None:
    global _lock
    _lock = threading.RLock()


@functools.cache
def _peak_function() -> Callable[[bool], tuple[int, int]]:
    import ctypes

    require_watcher()
    function = getattr(ctypes.PyDLL(None), "millpond_take_peak_1", None)
    if function is None:
        raise NotLoadedError(
            "this process is not sampled. Start it with this release's `millpond run`, without --no-stacks."
        )
    os.register_at_fork(after_in_child=_restart_in_child)

    def take(goes_on: bool) -> tuple[int, int]:
        peak = (ctypes.c_uint64 * 2)()
        function(ctypes.c_bool(goes_on), peak)
        return peak[0], peak[1]

    return take


def _take_peak() -> None:
    highest, when = _peak_function()(True)
    for block in _open:
        if highest > block._highest:
            block._highest, block._peak_ns = highest, when


@contextlib.contextmanager
def measure(wants_lines: Callable[[Tracked], bool], *, collects: bool = True) -> Iterator[Tracked]:
    """`track`, which asks for the lines only if they are wanted. `collects` frees garbage at both ends."""
    _peak_function()
    if collects:
        gc.collect()
    with _lock:
        _take_peak()
        block = Tracked(stats().current.live)
        _open.append(block)
    try:
        yield block
    finally:
        try:
            if collects:
                gc.collect()
            with _lock:
                _take_peak()
                _open.remove(block)
            block._until_ns = time.monotonic_ns()
            block.kept = stats().current.live - block._live_at_start
            block.peak = max(block._highest - block._live_at_start, block.kept)
            if block.peak >= _LEAST_FOR_LINES and wants_lines(block):
                block._find_lines()
        finally:
            with _lock:
                if not _open:
                    _peak_function()(False)


def track() -> contextlib.AbstractContextManager[Tracked]:
    """Measures the heap during a `with` block: `with millpond.track() as usage:`. Blocks nest.

    It counts all threads of this process. Garbage is collected at both ends, so that it does not count as kept.
    Raises `NotLoadedError` unless `millpond run` is watching.
    """
    return measure(lambda _: True)
