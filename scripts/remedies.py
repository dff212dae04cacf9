#!/usr/bin/env python3
"""Tries each remedy that `millpond run` knows on the real library.

Each program runs twice. As it is, the report has to name the line that is marked, and give the remedy. With the remedy
applied, the peak has to be lower. A program whose library this interpreter lacks is shown as skipped.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

PRELUDE = "import os, sys, time\nFIXED = len(sys.argv) > 1\n"
LEAST_SAVING = 30 << 20

# By name: the module that it needs, words of the remedy, and the program.
PROGRAMS = {
    "autograd": (
        "torch",
        "detach",
        """
import torch
torch.set_num_threads(1)
model, losses = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()), []
for _ in range(600):
    loss = model(torch.rand(128, 256)).square().mean()  # here
    losses.append(loss.detach() if FIXED else loss)
    time.sleep(0.01)
""",
    ),
    "figures": (
        "matplotlib",
        "close(",
        """
import io
import matplotlib.pyplot as plt
for step in range(80):
    figure, axes = plt.subplots()  # here
    figure.savefig(io.BytesIO())  # here
    if FIXED:
        plt.close(figure)
""",
    ),
    "lru_cache": (
        "functools",
        "cached_property",
        """
import functools
class Scan:
    def __init__(self, number):
        self.pixels = b"x" * (500_000 + number)  # here
    @functools.lru_cache(maxsize=None)
    def cached(self):
        return len(self.pixels)
    @functools.cached_property
    def own(self):
        return len(self.pixels)
for number in range(400):
    Scan(number).own if FIXED else Scan(number).cached()
    time.sleep(0.01)
""",
    ),
    "imap": (
        "multiprocessing",
        "Pool.imap",
        """
import multiprocessing
def load(number):
    time.sleep(0.01)
    return b"x" * 800_000
with multiprocessing.get_context("fork").Pool(1) as pool:
    for numbers in [range(10)] * 25 if FIXED else [range(250)]:
        for result in pool.imap(load, numbers):  # here
            time.sleep(0.04)  # here
""",
    ),
    "cycles": (
        "gc",
        "reference cycle wait",
        """
import gc
class Node:
    def __init__(self, parent):
        self.parent = parent
        self.children, self.payload = [], b"x" * (2_000_000 + bool(parent))  # here
for _ in range(120):
    root = Node(None)
    root.children.append(Node(root))
    if FIXED:
        gc.collect()
    time.sleep(0.04)
""",
    ),
    "onnxruntime": (
        "onnxruntime",
        "enable_cpu_mem_arena",
        """
import numpy as np, onnx.parser, onnxruntime
graph = "g (float[n] x) => (float y) { a = Exp(x)  b = Sin(a)  c = Add(a, b)  y = ReduceSum<keepdims = 0>(c) }"
model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + graph).SerializeToString()
options = onnxruntime.SessionOptions()
options.enable_cpu_mem_arena = not FIXED
sessions = [onnxruntime.InferenceSession(model, options) for _ in range(3)]
for step in range(150):
    sessions[step % 3].run(None, {"x": np.ones(12_000_000 if 50 <= step < 53 else 1000, np.float32)})  # here
    time.sleep(0.04)
""",
    ),
    "gdal": (
        "rasterio",
        "GDAL_CACHEMAX",
        """
if FIXED:
    os.environ["GDAL_CACHEMAX"] = "64"
import numpy as np, rasterio
shape = dict(width=16384, height=16384, count=1, dtype="uint8", tiled=True, sparse_ok=True)
rasterio.open("map.tif", "w", **shape).close()
with rasterio.open("map.tif") as image:
    for top in range(0, 16384, 256):
        image.read(1, window=((top, top + 256), (0, 16384)))  # here
        time.sleep(0.08)
""",
    ),
    "protobuf": (
        "google.protobuf",
        "new message",
        """
from google.protobuf.wrappers_pb2 import BytesValue
record, message = BytesValue(value=b"x" * 400_000).SerializeToString(), BytesValue()
for _ in range(400):
    if FIXED:
        message = BytesValue()
    message.ParseFromString(record)  # here
    time.sleep(0.01)
""",
    ),
    "pre_buffer": (
        "pyarrow",
        "pre_buffer=False",
        """
import pyarrow as pa, pyarrow.parquet as pq
table = pa.table({"blob": [os.urandom(1000) for _ in range(2000)]})
with pq.ParquetWriter("rows.parquet", table.schema, use_dictionary=False) as writer:
    for _ in range(120):
        writer.write_table(table)
for batch in pq.ParquetFile("rows.parquet", pre_buffer=not FIXED).iter_batches(2000):  # here
    time.sleep(0.05)
""",
    ),
    "jax": (
        "jax",
        "clear_caches",
        """
import jax, numpy as np
score = jax.jit(lambda rows: jax.numpy.tanh(rows - rows.mean(0)).sum())
for step in range(70):
    score(np.ones((40 + step, 16), np.float32)).block_until_ready()  # here
    if FIXED and step % 5 == 0:
        jax.clear_caches()
    time.sleep(0.05)
""",
    ),
    "onednn": (
        "torch",
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
        """
if FIXED:
    os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="16", LRU_CACHE_CAPACITY="16")
import torch
torch.set_num_threads(1)
layer = torch.nn.Conv1d(16, 16, 5)
with torch.no_grad():
    for step in range(1000):
        layer(torch.rand(2, 16, 200 + step))  # here
        time.sleep(0.008)
""",
    ),
}


def run(command, source, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(source)
        job = [command, "run", "--no-record", "--json", "report", "--", sys.executable, "job.py", *arguments]
        said = subprocess.run(job, cwd=folder, capture_output=True, text=True, check=True).stderr
        return said, json.loads(Path(folder, "report").read_text())


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", type=Path, help="the millpond command")
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    arguments = parser.parse_args()
    command, failures = arguments.command.resolve(), 0
    for name in arguments.only:
        module, words, source = PROGRAMS[name]
        if not is_installed(module):
            print(f"{name}: skipped, as {module} is not installed")
            continue
        (said, before), (_, after) = run(command, PRELUDE + source), run(command, PRELUDE + source, "fixed")
        line = before["verdict"]["line"] or before["peak"]["sites"][0]["line"] or {}
        is_named = "# here" in line.get("source", "") and words in said
        helps = after["peak_bytes"] + LEAST_SAVING < before["peak_bytes"]
        peaks = " MiB, and with the remedy ".join(str(report["peak_bytes"] >> 20) for report in (before, after))
        print(f"{name}: {before['verdict']['kind']}, {peaks}{'' if helps else ', WHICH IS NO HELP'}", flush=True)
        if not is_named:
            print(f"  THE LINE OR THE REMEDY IS MISSING FROM:\n{said}")
        failures += not (is_named and helps)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
