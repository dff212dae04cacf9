"""A Dask job that leaves "unmanaged memory" behind, on glibc with Dask's own settings and with millpond's plugin."""

import argparse
import statistics
import time

import dask.array
import numpy
import psutil
from distributed import Client, wait

import millpond

MIB = 2**20


def records(seed):
    """Ragged arrays, as from decoding short clips or documents."""
    return [numpy.full(size, 1.0, "f4") for size in numpy.random.default_rng(seed).integers(500, 15_000, 1500)]


def digest(rows):
    return numpy.array([(row * 2).sum() for row in rows])


def job(client, parts):
    loaded = client.map(records, range(parts), pure=False)
    wait(loaded)
    digests = client.map(digest, loaded)
    wait(digests)
    grid = dask.array.ones((8000, 8000), chunks=500)
    assert (grid + grid.T).sum().compute() == 128e6
    return digests


def measure(has_plugin, parts):
    with Client(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        if has_plugin:
            client.register_plugin(millpond.dask.Plugin())

        def resident():
            return sum(client.run(lambda: psutil.Process().memory_info().rss).values()) / MIB

        # The start is taken once the job's libraries are loaded.
        client.run(lambda: (numpy.random.default_rng(0).random(), dask.array.ones(1).shape))
        time.sleep(2)
        start, began = resident(), time.perf_counter()
        results = [job(client, parts) for _ in range(3)]
        seconds = time.perf_counter() - began
        time.sleep(2)
        assert results
        return seconds, start, resident()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", type=int, default=32, help="of about 45 MiB each")
    arguments = parser.parse_args()
    rounds = [[measure(has_plugin, arguments.parts) for has_plugin in (False, True)] for _ in range(arguments.rounds)]
    print(f"{'':10}{'seconds':>9}{'start MiB':>11}{'2 s after':>11}")
    for name, runs in zip(["glibc", "millpond"], zip(*rounds, strict=True), strict=True):
        seconds, start, after = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:10}{seconds:9.2f}{start:11.0f}{after:11.0f}")
