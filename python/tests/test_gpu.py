"""The CUDA parts on a GPU, each in a process of its own."""

import importlib.util

import pytest
import torch
from support import MIB, apart
from test_lifetimes import Images

import millpond

pytestmark = pytest.mark.skipif(not torch.cuda.is_available() or not torch.version.cuda, reason="there is no GPU")
# About 50 ms.
CYCLES = 10**8


def batches_survive_late_copies():
    loader, stream, copies = (
        millpond.torch.DataLoader(Images(40), num_workers=2, pin_memory=True),
        torch.cuda.Stream(),
        [],
    )
    for images, labels in loader:
        assert images.is_pinned() and labels.is_pinned()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES)
            copies.append(images.cuda(non_blocking=True))
    stream.synchronize()
    assert all((copy == label).all() for label, copy in enumerate(copies))
    assert loader.stats().pool.memory.current.live > 0


def arrays_become_tensors():
    pinned, device = millpond.Pool("pinned", budget=4 * MIB), millpond.Pool("device")
    targets = [torch.from_dlpack(device.empty(MIB, "f4")) for _ in range(5)]
    for value, target in enumerate(targets):
        source = torch.from_dlpack(pinned.empty(MIB, "f4")).fill_(value)
        assert source.is_pinned() and target.is_cuda
        torch.cuda._sleep(CYCLES)
        target.copy_(source, non_blocking=True)
        del source
    assert all((target == value).all() for value, target in enumerate(targets))


def train(is_ours):
    if is_ours:
        millpond.torch.use_cuda_allocator()
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    layers = torch.nn.Conv2d(3, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.ReLU(), torch.nn.Conv2d(32, 3, 3)
    model, side = torch.nn.Sequential(*layers).cuda(), torch.cuda.Stream()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(30):
        with torch.cuda.stream(side):
            images = torch.rand(16, 3, 64 + 4 * step, 64).cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        images.record_stream(torch.cuda.current_stream())
        optimizer.zero_grad()
        (loss := model(images).square().mean()).backward()
        optimizer.step()
    print(loss.item())
    assert (millpond.device_stats().hits > 0) == is_ours
    with pytest.raises(RuntimeError, match="CUDA out of memory"):
        torch.empty(2**42, dtype=torch.uint8, device="cuda")


def cupy_and_pytorch_share_a_pool():
    import cupy

    millpond.torch.use_cuda_allocator()
    millpond.cupy.use_allocator()
    assert torch.ones(256 * MIB, device="cuda")[-1] == 1
    assert cupy.full(256 * MIB, 2, "f4")[-1] == 2
    assert 1024 * MIB <= millpond.device_stats().memory.peak.committed < 1200 * MIB


@pytest.mark.parametrize("case", [batches_survive_late_copies, arrays_become_tensors])
def test_copies(case):
    apart(case)


def test_training_gives_the_same_loss():
    assert float(apart(train, True).stdout) == pytest.approx(float(apart(train, False).stdout), rel=1e-4)


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is not installed")
def test_cupy():
    apart(cupy_and_pytorch_share_a_pool)
