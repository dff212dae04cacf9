"""The plugin, on a real cluster on loopback."""

import os
import time

import numpy
from support import MIB, apart, eventually, resident

import millpond


def chunk(seed):
    """Many blocks that are too small for glibc to map, of which a few stay."""
    blocks = [numpy.full(size, 1, "u1") for size in numpy.random.default_rng(seed).integers(8_000, 60_000, 1500)]
    vars(numpy).setdefault("survivors", []).extend(bytearray(600) for _ in blocks[::50])
    return blocks


def run_a_cluster():
    from distributed import Client, LocalCluster, wait

    def metrics():
        return [worker["metrics"].get("millpond") for worker in client.scheduler_info()["workers"].values()]

    def all_report(workers):
        return len(metrics()) == workers and all(metrics()) and all(client.run(millpond.is_loaded).values())

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 2}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        assert metrics() == [None]
        client.register_plugin(millpond.dask.Plugin())
        eventually(lambda: all_report(1))
        cluster.scale(2)
        eventually(lambda: all_report(2), 60)
        client.restart()
        eventually(lambda: all_report(2))

        client.run(lambda: len(chunk(0)))
        time.sleep(2)
        before = client.run(resident)
        chunks = client.map(chunk, range(12))
        wait(chunks)
        eventually(lambda: sum(each["current"]["live"] for each in metrics()) > 500 * MIB)
        del chunks
        eventually(lambda: all(size < 1.1 * before[worker] for worker, size in client.run(resident).items()))
    assert "LD_PRELOAD" not in os.environ


def test_workers_start_on_millpond_report_and_shrink():
    apart(run_a_cluster, under=["env", "-u", "LD_PRELOAD"], timeout=200)


def leak_and_check():
    kept = vars(numpy).setdefault("kept", [])
    kept.extend(numpy.full(MIB, number, "u1") for number in range(250))
    return all((block == number).all() for number, block in enumerate(kept)), millpond.stats().current.spilled


def spill_in_a_cluster():
    import pytest
    from distributed import Client, LocalCluster

    with pytest.raises(ValueError, match="2GiB"):
        millpond.dask.Plugin(memory_limit="plenty")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        with pytest.raises(FileNotFoundError, match="the folder does not exist"):
            client.register_plugin(millpond.dask.Plugin(spill="/no/such/folder"))
        client.register_plugin(millpond.dask.Plugin(memory_limit="200MiB", spill=os.path.dirname(__file__)))
        is_whole, spilled = client.submit(leak_and_check).result()
        assert is_whole and spilled > 100 * MIB
    assert not {"MILLPOND_SPILL", "MILLPOND_MEMORY_LIMIT"} & set(os.environ)


def test_workers_spill_near_their_limit():
    apart(spill_in_a_cluster, under=["env", "-u", "LD_PRELOAD", "MILLPOND_SPILL_LIMIT=1TiB"], timeout=200)
