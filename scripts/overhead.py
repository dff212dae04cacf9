#!/usr/bin/env python3
"""Measures what a plain `millpond run` costs.

With no program, it runs Python code that does little but make small objects. A figure is the median of the rounds'
ratios, with their range. Time is that of the whole command. Processor time includes the command's own. Memory is the
kernel's peak for the largest process.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL_OBJECTS = """
import json
kept = [None] * 20
for step in range(100):
    rows = [{"id": row, "name": f"row {step}.{row}", "tags": [row / 2, (step, row)]} for row in range(5000)]
    kept[step % 20] = json.loads(json.dumps(rows)) if step % 4 == 0 else sorted(rows, key=lambda row: row["name"])
"""
# As text for `-c`, none of its frames is in a file of the user's, so every sample reads all eight stacks to their ends.
DEEP_STACKS = """
import threading
def work(depth):
    if depth:
        return work(depth - 1)
    for step in range(1500):
        rows = [[bytes(size) for size in range(16, 4000, 200)] for row in range(20)], bytearray(1 << 20)
threads = [threading.Thread(target=work, args=[900]) for _ in range(8)]
for step in threading.Thread.start, threading.Thread.join:
    list(map(step, threads))
"""
SHELL_LOOP = "for i in $(seq 150); do /bin/true; echo $i | cat; basename /a/b; date; done"
MAKEFILE = """
all: $(patsubst %,part%.o,$(shell seq 40))
\tar rc parts.a $^
part%.o: part.c
\tcc -O2 -c $< -o $@
"""
PART = "#include <stdio.h>\n#include <string.h>\nint show(char *text) { return printf(\"%zu\", strlen(text)); }\n"
JOBS = {
    "objects": [sys.executable, "-c", SMALL_OBJECTS],
    "deep": [sys.executable, "-c", DEEP_STACKS],
    "shell": ["bash", "-c", SHELL_LOOP],
    "make": ["make", "-B", "-j4", "-C", "{folder}"],
}


def measure(command):
    began = time.perf_counter()
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status != 0:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def baseline(name, command, folder):
    if name == "empty":
        library = folder / "empty.so"
        subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", library], check=True)
        return ["env", f"LD_PRELOAD={library}"]
    return [] if name == "none" else [command, "run", f"--{name}", "--"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--job", choices=JOBS, default="objects", help="what runs if no program is given")
    against = "an option of `millpond run`, no millpond at all, or an empty library in LD_PRELOAD"
    parser.add_argument("--against", choices=["quiet", "no-stacks", "none", "empty"], default="quiet", help=against)
    parser.add_argument("command", help="the millpond command")
    parser.add_argument("program", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, ratios = Path(name), []
        (folder / "Makefile").write_text(MAKEFILE)
        (folder / "part.c").write_text(PART)
        program = arguments.program or [word.replace("{folder}", name) for word in JOBS[arguments.job]]
        sides = [[arguments.command, "run", "--"], baseline(arguments.against, arguments.command, folder)]
        for number in range(arguments.rounds):
            # Each side goes first in turn.
            results = {side: measure([*sides[side], *program]) for side in [0, 1][:: 1 if number % 2 else -1]}
            ratios.append([watched / other for watched, other in zip(results[0], results[1], strict=True)])
            print(f"round {number + 1}:", *(f"{ratio:.3f}" for ratio in ratios[-1]), file=sys.stderr)
    for name, column in zip(["time", "processor time", "memory"], zip(*ratios, strict=True), strict=True):
        print(f"{name:16}{statistics.median(column):.3f} ({min(column):.2f} to {max(column):.2f})")


if __name__ == "__main__":
    main()
