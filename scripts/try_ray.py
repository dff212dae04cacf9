#!/usr/bin/env python3
"""Runs each of the manual's lines for Ray, on a cluster of one node. It needs the wheel and `pip install ray`.

Ray listens on several ports. So the script moves to a network namespace that has nothing but a loopback interface, for
which it needs `unshare` and `ip`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import millpond

SCRIPT = [sys.executable, os.path.abspath(__file__)]
RUN = [sys.executable, "-m", "millpond", "run", "--no-record"]
LOOPBACK = "127.0.0.1"
PORT = 6379
STORE_BYTES = 100 << 20
QUIET_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
NODE = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": STORE_BYTES, "_node_ip_address": LOOPBACK}


class Keeper:
    def __init__(self):
        self.kept = []

    def leak(self):
        for step in range(600):
            self.kept.append(b"x" * (300_000 + step))
            time.sleep(0.025)
        return millpond.report().data


def preloaded_workers():
    import numpy
    import ray

    ray.init(runtime_env={"env_vars": {"LD_PRELOAD": millpond.library_path()}}, **NODE)

    @ray.remote
    def work(array):
        return millpond.is_loaded(), array * 2

    @ray.remote
    class Actor:
        def live_bytes(self):
            self.block = bytearray(b"x") * (50 << 20)
            return millpond.stats().current.live

    array = numpy.arange(1 << 19)
    for is_loaded, doubled in ray.get([work.remote(ray.put(array)) for _ in range(8)]):
        assert is_loaded and (doubled == array * 2).all()
    assert ray.get(Actor.remote().live_bytes.remote()) > 50 << 20
    rows = millpond.share({"label": index} for index in range(1000))
    assert ray.get(ray.remote(lambda rows: rows[999]).remote(rows)) == {"label": 999}


def leaking_actor(address=None):
    import ray

    ray.init(address, **({"_node_ip_address": LOOPBACK} if address else NODE))
    keeper = ray.remote(Keeper).remote()
    expect_leak(ray.get(keeper.leak.remote()))


def expect_leak(report):
    verdict = report["verdict"]
    assert verdict["kind"] == "leak" and "self.kept.append" in verdict["line"]["source"], verdict


def check_runtime_env(folder):
    subprocess.run([*SCRIPT, "preloaded_workers"], check=True)


def check_local_cluster(folder):
    subprocess.run([*RUN, "--json", folder / "local.json", "--", *SCRIPT, "leaking_actor"], check=True)
    expect_leak(json.loads((folder / "local.json").read_text()))


def check_ray_start(folder):
    options = [f"--node-ip-address={LOOPBACK}", f"--port={PORT}", "--num-cpus=2"]
    options += [f"--object-store-memory={STORE_BYTES}", "--include-dashboard=false", "--disable-usage-stats"]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", *options]
    with open(folder / "node.log", "w") as log:
        node = subprocess.Popen([*RUN, "--json", folder / "node.json", "--", *start], stdout=log)
    deadline = time.monotonic() + 120
    try:
        while "Ray runtime started" not in (folder / "node.log").read_text():
            assert node.poll() is None and time.monotonic() < deadline, "the node did not start"
            time.sleep(0.2)
        subprocess.run([*SCRIPT, "leaking_actor", f"{LOOPBACK}:{PORT}"], check=True)
    finally:
        node.terminate()
        node.wait()
    expect_leak(json.loads((folder / "node.json").read_text()))


def check_all():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as name:
        # Without this file, Ray asks the metadata servers of three clouds where it is, even with statistics off.
        Path(name, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(QUIET_RAY, HOME=name, RAY_TMPDIR=name, PYTHONUNBUFFERED="1")
        for check in check_runtime_env, check_local_cluster, check_ray_start:
            check(Path(name))
            print(f"{check.__name__}: passed", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *SCRIPT, "check_all"])
    {step.__name__: step for step in (check_all, preloaded_workers, leaking_actor)}[sys.argv[1]](*sys.argv[2:])
