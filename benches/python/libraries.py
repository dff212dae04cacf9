"""Work in five real libraries under several allocators, each run in a process of its own.

It needs pandas, opencv-python-headless, av, scipy and tokenizers before 1.0.
"""

import argparse
import io
import json
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

import millpond

# Each function below imports and prepares, and returns the work: a function of a seed that gives a checksum.


def dataframes():
    import pandas

    def work(seed):
        random = numpy.random.default_rng(seed)
        rows = int(random.integers(400_000, 1_200_000))
        columns = {"shop": random.integers(5000, size=rows), "day": random.integers(365, size=rows)}
        sales = pandas.DataFrame(columns | {name: random.random(rows) for name in ("price", "count", "rebate")})
        shops = pandas.DataFrame({"shop": numpy.arange(5000), "region": random.integers(40, size=5000)})
        sales = sales.merge(shops, on="shop").assign(total=lambda frame: frame.price * frame["count"] - frame.rebate)
        best = sales[sales.total > 0].sort_values("total").groupby(["region", "day"]).total.agg(["sum", "size"])
        return int(pandas.concat([part for _, part in sales.groupby("region")]).shop.sum() + best["size"].sum())

    return work, 12


def media():
    import av
    import cv2

    cv2.setNumThreads(1)
    noise = numpy.random.default_rng(0).integers(256, size=(40, 60, 3), dtype="u1")
    sizes = [(640, 480), (1280, 720), (1920, 1080), (3000, 2000)]
    photos = [cv2.imencode(".jpg", cv2.resize(noise, size))[1] for size in sizes]
    clips = []
    for size in sizes[:3]:
        with av.open(file := io.BytesIO(), "w", "mp4") as clip:
            stream = clip.add_stream("mpeg4", width=size[0], height=size[1])
            for shift in range(12):
                frame = av.VideoFrame.from_ndarray(cv2.resize(numpy.roll(noise, shift, 0), size))
                clip.mux(stream.encode(frame))
            clip.mux(stream.encode())
        clips.append(file.getvalue())

    def decode(number):
        if number % 4:
            images = [cv2.imdecode(photos[number // 4 % 4], cv2.IMREAD_COLOR)]
        else:
            with av.open(io.BytesIO(clips[number % 3])) as clip:
                images = [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)][::3]
        scale = 0.3 + number * 7 % 10 / 20
        return numpy.stack([cv2.resize(image, None, fx=scale, fy=scale) for image in images]).astype("f4") / 255

    def work(seed):
        with ThreadPoolExecutor(4) as threads:
            return sum(int(batch[0, 9, 9, 0] * 255) for batch in list(threads.map(decode, range(seed, seed + 32))))

    return work, 6


def tokenizers():
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    choices = random.Random(0)
    words = ["".join(choices.choices("etaoinshrdlucm", k=choices.randint(2, 11))) for _ in range(20_000)]
    texts = [" ".join(choices.choices(words, k=int(2 ** choices.uniform(3, 10)))) for _ in range(3000)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(words, trainers.BpeTrainer(vocab_size=4000, show_progress=False))
    return lambda seed: sum(len(encoded) for encoded in tokenizer.encode_batch(texts[seed % 2 :: 2])) // 1000, 8


def sparse():
    import scipy.sparse

    def work(seed):
        random = numpy.random.default_rng(seed)
        side = int(random.integers(50_000, 150_000))
        edges = random.integers(side, size=(2, 6 * side))
        graph = scipy.sparse.coo_array((numpy.ones(6 * side), edges), shape=(side, side)).tocsr()
        reach = graph @ graph + graph.T
        parts = [reach[start : start + 5000] for start in range(0, side, 5000)]
        return int(scipy.sparse.vstack(parts[::-1]).tocsc().sum())

    return work, 8


def database():
    script = """
        pragma cache_size = -200000; pragma temp_store = memory;
        create table log as with recursive n(i) as (select 1 union all select i + 1 from n where i < {rows})
            select i, i * 7919 % 5003 as user, printf('%.*c', 20 + i * 31 % 700, 'x') || i as line from n;
        create index by_line on log(line);
        delete from log where user % 3 = 0;
    """
    query = "select sum(length(lines)) from (select group_concat(line) as lines from log group by user)"

    def session(seed):
        connection = sqlite3.connect(":memory:")
        connection.executescript(script.format(rows=40_000 + seed * 7907 % 60_000))
        total = connection.execute(query).fetchone()[0]
        connection.close()
        return total

    def work(seed):
        with ThreadPoolExecutor(2) as threads:
            return sum(threads.map(session, [2 * seed, 2 * seed + 1]))

    return work, 6


WORKLOADS = {function.__name__: function for function in (dataframes, media, tokenizers, sparse, database)}


def mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure(workload):
    work, repeats = WORKLOADS[workload]()
    # Resets the kernel's peak.
    Path("/proc/self/clear_refs").write_text("5")
    began = time.perf_counter()
    checksum = sum(map(work, range(repeats)))
    seconds = time.perf_counter() - began
    time.sleep(2)
    print(json.dumps([seconds, mib("VmHWM") - mib("RssFile"), mib("RssAnon"), checksum]))


def compare(workload, libraries, rounds):
    runs = {name: [] for name in libraries}
    for _ in range(rounds):
        for name in random.sample(list(libraries), len(libraries)):
            command, variables = [sys.executable, __file__, "--measure", workload], {"LD_PRELOAD": libraries[name]}
            runs[name].append(json.loads(subprocess.check_output(command, env=os.environ | variables)))
    assert len({run[3] for each in runs.values() for run in each}) == 1, "the results differ"
    print(f"\n{workload:12}{'seconds':>9}{'spread':>8}{'peak MiB':>10}{'idle MiB':>10}")
    for name, each in runs.items():
        times, peaks, idles, _ = zip(*each, strict=True)
        seconds, peak, idle = map(statistics.median, (times, peaks, idles))
        print(f"{name:12}{seconds:9.2f}{(max(times) - min(times)) / seconds:8.0%}{peak:10.0f}{idle:10.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=LIBRARY", help="beside glibc and millpond")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    libraries = {"millpond": millpond.library_path(), "glibc": ""} | dict(peer.split("=", 1) for peer in arguments.peer)
    if arguments.measure:
        measure(arguments.measure)
    else:
        for workload in arguments.only:
            compare(workload, libraries, arguments.rounds)
