#!/usr/bin/env python3
"""Measures what a plain `millpond run` costs, against `millpond run --quiet`.

With no program, it runs Python code that does little but make small objects. A figure is the median of the rounds'
ratios, with their range. Time is that of the whole command. Processor time includes the command's own. Memory is the
kernel's peak for the largest process.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

SMALL_OBJECTS = """
import json
kept = [None] * 20
for step in range(100):
    rows = [{"id": row, "name": f"row {step}.{row}", "tags": [row / 2, (step, row)]} for row in range(5000)]
    kept[step % 20] = json.loads(json.dumps(rows)) if step % 4 == 0 else sorted(rows, key=lambda row: row["name"])
"""


def measure(command):
    began = time.perf_counter()
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status != 0:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("command", help="the millpond command")
    parser.add_argument("program", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    program, ratios = arguments.program or [sys.executable, "-c", SMALL_OBJECTS], []
    for number in range(arguments.rounds):
        # Each side goes first in turn.
        sides = [("--quiet",), ()][:: 1 if number % 2 else -1]
        results = {side: measure([arguments.command, "run", *side, "--", *program]) for side in sides}
        ratios.append([watched / bare for watched, bare in zip(results[()], results["--quiet",], strict=True)])
        print(f"round {number + 1}:", *(f"{ratio:.3f}" for ratio in ratios[-1]), file=sys.stderr)
    for name, column in zip(["time", "processor time", "memory"], zip(*ratios, strict=True), strict=True):
        print(f"{name:16}{statistics.median(column):.3f} ({min(column):.2f} to {max(column):.2f})")


if __name__ == "__main__":
    main()
