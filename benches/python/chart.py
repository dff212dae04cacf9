"""Draws time against peak memory, from a JSON table of {workload: {allocator: {"seconds", "peak"}}}.

Each allocator is one point: the geometric means of its ratios to millpond over the workloads.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot, ticker

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    workloads = list(json.loads(arguments.table.read_text()).values())
    figure, axes = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
    for name in (name for name, row in workloads[0].items() if "seconds" in row):
        point = [
            geometric_mean(rows[name][key] / rows["millpond"][key] for rows in workloads) for key in ("peak", "seconds")
        ]
        axes.scatter(*point, color="#dd5f45" if name == "millpond" else "#5b8fd0", zorder=2)
        axes.annotate(name, point, xytext=(6, 4), textcoords="offset points")
    axes.set(xlabel="Peak memory, against millpond's", ylabel="Time, against millpond's")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    figure.savefig(arguments.picture, dpi=110)
