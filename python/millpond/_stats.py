"""Snapshots of the heap and of pools. Every size is in bytes."""

from __future__ import annotations

from dataclasses import astuple, dataclass, field, fields


@dataclass(frozen=True)
class Usage:
    """Memory by what it is used for: `committed` is the sum of the next five."""

    committed: int
    live: int
    """Blocks that the program holds."""
    cached: int
    """Free blocks in caches, and dropped ones that a stream or a forked child may still be using."""
    stranded: int
    """Free space in slabs that hold other blocks."""
    idle: int
    """Free pages, which any request can use and which go back when they stay unused."""
    metadata: int
    spilled: int = 0
    """The part of `committed` that lies in spill files, and needs no RAM."""


@dataclass(frozen=True)
class ClassStats:
    """The slabs whose blocks have one size."""

    size: int
    slabs: int
    live: int
    cached: int
    stranded: int


@dataclass(frozen=True)
class Stats:
    """The terms now, and the highest that each has been. `print` shows a table, whose layout may change."""

    current: Usage
    peak: Usage
    fragmentation: float
    """The share of committed memory that is free but held, from 0 to 1."""
    classes: tuple[ClassStats, ...] = field(repr=False)

    def __str__(self) -> str:
        lines = [f"{'MiB':9}" + "".join(f"{term.name:>10}" for term in fields(Usage))]
        for name, usage in (("current", self.current), ("peak", self.peak)):
            lines.append(f"{name:9}" + "".join(f"{size / 2**20:10.1f}" for size in astuple(usage)))
        return "\n".join([*lines, f"fragmentation {self.fragmentation:.1%}"])


@dataclass(frozen=True)
class PoolStats:
    """A pool's memory, and how its requests went."""

    memory: Stats
    hits: int
    """Requests that were served from memory that the pool had."""
    misses: int
    waits: int
    waited: float
    """Seconds, summed over the waits that have ended."""

    def __str__(self) -> str:
        return f"{self.memory}, {self.hits} hits, {self.misses} misses, {self.waits} waits ({self.waited:.2f} s)"


def stats_from(words: list[int]) -> Stats:
    """Reads the layout that the crate's `layout.rs` describes."""
    current, peak = Usage(*words[8:15]), Usage(*words[15:22])
    fragmentation = (current.cached + current.stranded + current.idle) / max(current.committed, 1)
    rows = (words[start : start + 5] for start in range(23, 23 + 5 * words[22], 5))
    return Stats(current, peak, fragmentation, tuple(ClassStats(*row) for row in rows))


def pool_stats_from(words: list[int]) -> PoolStats:
    hits, misses, waits, nanoseconds = words[:4]
    return PoolStats(stats_from(words), hits, misses, waits, nanoseconds / 1e9)


NO_POOL = pool_stats_from([0] * 23)
