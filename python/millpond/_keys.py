"""Hashes that are the same in every process. Python's hash of a string is not, in a worker that was spawned."""

import os
import zlib
from numbers import Number
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID


def stable_hash(key: Any) -> int | None:
    """Equal keys get equal results. It is None for a type whose equality is not known here."""
    own = hash(key)
    if isinstance(key, str):
        # A subclass may have an equality of its own, such as one that ignores case.
        return zlib.crc32(key.encode(errors="surrogatepass")) if own == str.__hash__(key) else None
    if isinstance(key, int | float | Number | UUID):
        return own if key == key else None  # noqa: PLR0124 (no copy of a NaN equals it)
    if isinstance(key, bytes):
        return zlib.crc32(key)
    if isinstance(key, PurePosixPath):
        return zlib.crc32(os.fsencode(key))
    if isinstance(key, tuple):
        parts = tuple(map(stable_hash, key))
        return None if None in parts or own != tuple.__hash__(key) else hash(parts)
    return 0 if key is None else None
