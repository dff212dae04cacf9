"""What a search for holders costs a job with millions of live objects: time, the longest pause, and memory."""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path


class Row:
    __slots__ = ("name", "values")


def kib(process, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1])


def be_the_job(command, objects):
    variables = {name: value for name, value in os.environ.items() if name not in ("LD_PRELOAD", "MILLPOND_WATCHER")}
    watcher, rows = os.getppid(), []
    time.sleep(1)
    watcher_before = kib(watcher, "VmRSS")
    for number in range(objects // 5):
        row = Row()
        row.name, row.values = str(number), [float(number)]
        rows.append(row)
    # The searches that the growth has set off end meanwhile.
    time.sleep(10)
    job_before, began = kib("self", "VmRSS"), time.monotonic()
    asking = subprocess.Popen(
        [command, "report", f"--pid={os.getpid()}"], env=variables, stdout=subprocess.PIPE, text=True
    )
    pause, last = 0, time.monotonic()
    while asking.poll() is None:
        time.sleep(0.001)
        pause, last = max(pause, time.monotonic() - last), time.monotonic()
    added = kib("self", "VmRSS") - job_before + kib(watcher, "VmHWM") - watcher_before
    print(next(line for line in asking.stdout if line.startswith("held by")), end="")
    print(f"answer in {last - began:.1f} s, longest pause {1000 * pause:.0f} ms")
    print(f"job and command: +{added / 1024:.1f} MiB, {added / job_before:.1%} of the job's {job_before >> 10} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default="millpond", help="the millpond command")
    parser.add_argument(
        "--objects", type=int, default=12_500_000, help="blocks on the heap, four fifths of them objects"
    )
    parser.add_argument("--be", action="store_true", help=argparse.SUPPRESS)
    arguments, options = parser.parse_known_args()
    if arguments.be:
        return be_the_job(arguments.command, arguments.objects)
    job = [sys.executable, __file__, "--be", f"--command={arguments.command}", f"--objects={arguments.objects}"]
    subprocess.run(
        [arguments.command, "run", "--no-record", *options, "--", *job], stderr=subprocess.DEVNULL, check=True
    )


if __name__ == "__main__":
    main()
