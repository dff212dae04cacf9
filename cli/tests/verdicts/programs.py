"""`programs.py NAME` runs one of these. Each uses its memory in a way whose verdict `labels.json` gives."""

import json
import os
import sys
import time
from xml.dom import minidom

MIB = 1 << 20


def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def filled(size):
    return bytearray(b"x") * size


class Metric:
    def __init__(self):
        self.predictions = []


def never_reset():
    metric = Metric()
    for step in range(500):
        work(0.008)
        filled(30 * MIB if step % 7 == 0 else MIB)
        metric.predictions.append(filled(100_000))


def freed_early():
    kept = []
    for _ in range(400):
        kept.append(filled(MIB // 2))
        work(0.01)
    kept.clear()
    work(1.5)


def epochs():
    for _ in range(8):
        shards = []
        for _ in range(30):
            shards.append(filled(8 * MIB))
            work(0.015)
        del shards
        work(0.1)


def long_batch():
    for step in range(400):
        filled(1500 * MIB if step == 200 else 4 * MIB)
        work(0.008)


def warm_cache():
    cache = {}
    for step in range(700):
        cache[step % 200] = cache.get(step % 200) or filled(MIB)
        work(0.008)


def no_loop():
    first = filled(90 * MIB), work(0.6)
    second = filled(90 * MIB), work(0.6)
    third = filled(90 * MIB), work(0.6)
    fourth = filled(90 * MIB), work(0.6)
    fifth = filled(90 * MIB), work(0.6)
    sixth = filled(90 * MIB), work(0.6)
    seventh = filled(90 * MIB), work(0.6)
    return first, second, third, fourth, fifth, sixth, seventh


class EndlessDocument:
    start = b"<rows>"

    def read(self, size):
        time.sleep(0.01)
        text, self.start = self.start + b"<row>" + b"x" * 600_000 + b"</row>", b""
        return text


def one_call():
    minidom.parse(EndlessDocument())


def copies_and_a_leak():
    rows, kept = [json.dumps(number) * 8 for number in range(1_500_000)], []
    for _ in range(2):
        if os.fork() == 0:
            sum(map(len, rows))
            time.sleep(7)
            os._exit(0)
    for _ in range(500):
        kept.append(filled(3 * MIB))
        time.sleep(0.01)
    os.wait(), os.wait()


globals()[sys.argv[1]]()
