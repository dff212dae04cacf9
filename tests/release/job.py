"""Leaks steadily for ten seconds. It fails unless millpond's library is in the process."""

import time
from pathlib import Path

assert "libmillpond.so" in Path("/proc/self/maps").read_text()
kept = []
for _ in range(200):
    kept.append(b"x" * (2 << 20))
    time.sleep(0.05)
