"""millpond's CUDA allocator beside PyTorch's, with and without expandable segments. It needs a GPU with 24 GiB.

    python benches/python/cuda_allocator.py

Each allocator runs in a process of its own. Memory is the peak that it reserved, against the tensors' peak.
"""

import json
import os
import random
import subprocess
import sys
import time

import torch

MIB = 2**20
RIVALS = {"PyTorch": "", "expandable": "expandable_segments:True", "millpond": ""}


def train(lengths):
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, device="cuda", dtype=torch.bfloat16)
    model = torch.nn.TransformerEncoder(layer, 8, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters())
    # cuDNN's attention would spend the time on making a plan for each length.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        for length in lengths:
            model(torch.randn(32, length, 768, device="cuda", dtype=torch.bfloat16)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def small_tensors():
    for _ in range(200_000):
        torch.empty(1000, device="cuda")


def fill_and_empty():
    for _ in range(3):
        assert len([torch.empty(50 * MIB, dtype=torch.uint8, device="cuda") for _ in range(160)]) == 160
        torch.cuda.empty_cache()


CASES = {
    "training, one length": lambda: train([512] * 40),
    "training, random lengths": lambda: train(random.Random(0).choices(range(64, 1024), k=60)),
    "training, growing lengths": lambda: train(range(64, 1024, 16)),
    "200,000 small tensors": small_tensors,
    "8 GiB from the driver, three times": fill_and_empty,
}


def run(rival):
    if rival == "millpond":
        import millpond

        millpond.torch.use_cuda_allocator()
    train([64, 1024])
    for case in CASES.values():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        case()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        print(json.dumps([seconds, torch.cuda.max_memory_reserved() / MIB, torch.cuda.max_memory_allocated() / MIB]))


def main():
    if not torch.cuda.is_available():
        return print("skipped the CUDA allocators: there is no GPU")
    results = {}
    for rival, settings in RIVALS.items():
        variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings}
        output = subprocess.check_output([sys.executable, __file__, rival], env=variables, text=True)
        results[rival] = dict(zip(CASES, map(json.loads, output.splitlines()), strict=True))
    for case in CASES:
        print(f"\n{case}")
        for rival, own in results.items():
            seconds, reserved, allocated = own[case]
            ratio = seconds / results["PyTorch"][case][0]
            print(f"  {rival:12}{seconds:7.2f} s {ratio:5.2f} x {reserved:8.0f} MiB {reserved / allocated:5.2f} x")


if __name__ == "__main__":
    run(sys.argv[1]) if sys.argv[1:] else main()
