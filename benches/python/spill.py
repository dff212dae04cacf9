"""Jobs that pass their memory limit, under `millpond run --spill` and with no limit, in turns.

Time is that of the whole command. Memory is the peak of the job's proportional set size, sampled five times a second.
Every run has to print the same result as a first one on glibc.
"""

import argparse
import hashlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

MIB = 1 << 20


def small_objects():
    """Keeps the records that it has serialised."""
    import json

    kept, total = [], 0
    for step in range(3000):
        rows = [{"id": row, "name": f"row {step}.{row}", "score": row / 3} for row in range(1000)]
        total += len(json.dumps(rows))
        kept.append([(row["id"], row["name"].upper()) for row in rows] if step % 2 else rows)
    return total, kept[::1001]


def nested_objects():
    """Keeps containers of containers, all of which Python's collector visits and writes to, again and again."""
    import json

    kept = []
    for step in range(400):
        rows = [{"id": row, "name": f"row {step}.{row}", "tags": [row / 2, (step, row)]} for row in range(4000)]
        kept.append(json.loads(json.dumps(rows[::4])))
    return kept[::101]


def arrays():
    """Keeps each step's output, beside temporaries of other sizes."""
    import numpy

    random, kept = numpy.random.default_rng(1), []
    for _ in range(500):
        batch = random.random((2000, 1500), "float32")
        kept.append(numpy.tanh(batch * 2 - 1)[:, ::2].copy())
    return sum(float(output.sum()) for output in kept[::50])


def merge():
    """One join and one sort, whose peak is far above the inputs."""
    import numpy
    import pandas

    random, rows = numpy.random.default_rng(1), 6_000_000
    left, right = (
        pandas.DataFrame({"key": random.permutation(rows), **{f"{side}{n}": random.random(rows) for n in range(5)}})
        for side in "ab"
    )
    joined = left.merge(right, on="key").sort_values("a0")
    return hashlib.sha256(numpy.ascontiguousarray(joined["b3"])).hexdigest()


def loader():
    """Three forked workers for each epoch, of which the first keeps its samples."""
    import torch

    kept = []

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 2400

        def __getitem__(self, index):
            sample = (torch.arange(600_000) * (index + 1)).float().sqrt()
            if torch.utils.data.get_worker_info().id == 0:
                kept.append(sample)
            return sample[:50_000].clone()

    batches = torch.utils.data.DataLoader(Samples(), 16, num_workers=3, multiprocessing_context="fork")
    return sum(float(batch.double().sum()) for _ in range(2) for batch in batches)


def ranks():
    """Two ranks under torchrun, of which the second keeps its activations."""
    import torch

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 2048))
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(600):
        output = model(torch.rand(512, 64))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 1:
            kept.append(output.detach())
    torch.distributed.destroy_process_group()
    return sum(float(output.sum()) for output in kept[::50]) if kept else None


# Each with its limit in MiB.
LIMITS = {small_objects: 240, nested_objects: 80, arrays: 950, merge: 700, loader: 1000, ranks: 1400}
JOBS = {job.__name__: (job, limit) for job, limit in LIMITS.items()}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29617"]


def sizes(process):
    """The anonymous and shared bytes of a process and its descendants, and all their resident bytes."""
    try:
        lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()[1:]
        children = [id for path in Path(f"/proc/{process}/task").glob("*/children") for id in path.read_text().split()]
    except OSError:
        return 0, 0
    kib = {name: int(value) for name, value, _ in map(str.split, lines)}
    own = 1024 * (kib.get("Pss_Anon:", 0) + kib.get("Pss_Shmem:", 0)), 1024 * kib.get("Pss:", 0)
    return tuple(map(sum, zip(own, *map(sizes, children), strict=True)))


def measure(command):
    began, peaks = time.perf_counter(), (0, 0)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        while True:
            try:
                result, errors = job.communicate(timeout=0.2)
                break
            except subprocess.TimeoutExpired:
                peaks = tuple(map(max, peaks, sizes(job.pid)))
    if job.returncode != 0:
        sys.exit(f"{command} failed:\n{errors}")
    return result, time.perf_counter() - began, *(peak / MIB for peak in peaks)


def compare(name, arguments):
    program, limit = [sys.executable, *(TORCHRUN if name == "ranks" else []), __file__, "--be", name], JOBS[name][1]
    if arguments.fits:
        limit = round(measure([arguments.command, "run", "--", *program])[2] / arguments.fits)
    flags = {"free": [], "limited": [f"--memory-limit={limit}MiB", f"--spill={arguments.folder}"]}
    expected, runs = measure(program)[0], {side: [] for side in flags}
    for number in range(arguments.rounds):
        for side in list(flags)[:: -1 if number % 2 else 1]:
            result, *figures = measure([arguments.command, "run", *flags[side], "--", *program])
            if result != expected:
                sys.exit(f"{name} gave another result than on glibc")
            runs[side].append(figures)
    ratios = [limited[0] / free[0] for free, limited in zip(*runs.values(), strict=True)]
    seconds, unlimited, _ = map(statistics.median, zip(*runs["free"], strict=True))
    _, anonymous, resident = map(max, zip(*runs["limited"], strict=True))
    print(
        f"{name}: {seconds:.1f} s and {unlimited:.0f} MiB with no limit. Under {limit} MiB:",
        f"{statistics.median(ratios):.2f} times as long ({min(ratios):.2f} to {max(ratios):.2f}),",
        f"{anonymous:.0f} MiB anonymous and shared, {resident:.0f} with all files",
        flush=True,
    )


def main():
    if sys.argv[1:2] == ["--be"]:
        result = JOBS[sys.argv[2]][0]()
        return print(end="" if result is None else f"{result}\n")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--command", default="millpond", help="the millpond command")
    parser.add_argument("--fits", type=float, metavar="SHARE", help="give each job a limit that it fills this far")
    parser.add_argument("folder", help="where to spill")
    parser.add_argument("jobs", nargs="*", metavar="job", help=f"any of {', '.join(JOBS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in arguments.jobs or JOBS:
        compare(name, arguments)


if __name__ == "__main__":
    main()
