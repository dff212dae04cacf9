"""The CUDA parts on a GPU, each in a process of its own."""

import gc
import importlib.util
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MIB, apart
from test_lifetimes import Images

import millpond

pytestmark = pytest.mark.skipif(not torch.cuda.is_available() or not torch.version.cuda, reason="there is no GPU")
# About 50 ms.
CYCLES = 10**8


def needing(module, case):
    return pytest.param(case, marks=pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"no {module}"))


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


def start(is_ours):
    if is_ours:
        millpond.torch.use_cuda_allocator()
    torch.manual_seed(0)


def convolutions():
    layers = torch.nn.Conv2d(3, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.ReLU(), torch.nn.Conv2d(32, 3, 3)
    return torch.nn.Sequential(*layers).cuda()


def step(model, optimizer, inputs):
    optimizer.zero_grad()
    (loss := model(inputs).square().mean()).backward()
    optimizer.step()
    return loss.detach()


def train_with_a_side_stream(is_ours):
    start(is_ours)
    torch.backends.cudnn.deterministic = True
    model, side = convolutions(), torch.cuda.Stream()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for index in range(30):
        with torch.cuda.stream(side):
            images = torch.rand(16, 3, 64 + 4 * index, 64).cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        images.record_stream(torch.cuda.current_stream())
        loss = step(model, optimizer, images)
    print(loss.item())
    assert (millpond.device_stats().hits > 0) == is_ours


def train_with_fsdp2(is_ours):
    from torch.distributed.fsdp import fully_shard

    start(is_ours)
    torch.cuda.set_device(0)
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6))).cuda()
        for layer in model:
            fully_shard(layer)
        optimizer, losses = torch.optim.Adam(fully_shard(model).parameters(), lr=1e-4), []
        for index in range(12):
            # The processor runs ahead of the device.
            torch.cuda._sleep(CYCLES)
            losses.append(step(model, optimizer, torch.rand(64 + 300 * index, 2048, device="cuda")))
        torch.distributed.all_reduce(total := torch.stack(losses))
        print(total.tolist())
        torch.distributed.destroy_process_group()


def train_compiled(is_ours):
    start(is_ours)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).cuda()
    optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.1), torch.compile(model)
    # The compiler picks its kernels by timing them, so the last digits may differ.
    print([f"{step(compiled, optimizer, torch.rand(64, 256, device='cuda')):.4g}" for _ in range(5)])


def use_streams_without_recording_them(is_ours):
    """Only a block's own stream waits for its user, and only after the free. That is right on PyTorch's allocator."""
    start(is_ours)
    own, user, third = (torch.cuda.Stream() for _ in range(3))
    sums = []
    for index in range(12):
        with torch.cuda.stream(own):
            block = torch.full((8 * MIB * (1 + index % 5),), index, device="cuda")
        user.wait_stream(own)
        with torch.cuda.stream(user):
            torch.cuda._sleep(CYCLES)
            sums.append(block.sum())
        del block
        if index % 3 == 0:
            torch.cuda.empty_cache()
        with torch.cuda.stream(third):
            torch.full((8 * MIB * (1 + index % 5),), -1, device="cuda")
        own.wait_stream(user)
    torch.cuda.synchronize()
    print([int(total) for total in sums])


def count_bytes(is_ours):
    start(is_ours)
    kept = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (1, 5000, 64 * MIB, 256 * MIB)][:3]
    print(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), len(kept))
    assert 320 * MIB <= torch.cuda.memory_reserved() == torch.cuda.max_memory_reserved() <= 400 * MIB
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    print(torch.cuda.max_memory_allocated(), "Allocated memory" in torch.cuda.memory_summary())
    assert 64 * MIB <= torch.cuda.max_memory_reserved() <= 100 * MIB
    if hasattr(getattr(torch, "accelerator", None), "memory_allocated"):
        print(torch.accelerator.memory_allocated(), torch.accelerator.max_memory_allocated())


def generate_with_a_device_map(is_ours):
    from transformers import AutoModelForCausalLM, GPT2Config

    start(is_ours)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(GPT2Config(n_layer=2, n_embd=128, n_head=4)).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    assert model.device.type == "cuda"
    print(model.generate(torch.arange(8, device="cuda")[None], max_new_tokens=8).tolist())


@pytest.mark.parametrize(
    "case",
    [
        train_compiled,
        needing("transformers", generate_with_a_device_map),
        train_with_fsdp2,
        train_with_a_side_stream,
        use_streams_without_recording_them,
        count_bytes,
    ],
)
def test_the_result_is_that_of_pytorchs_allocator(case):
    with ThreadPoolExecutor() as threads:
        ours, stock = threads.map(lambda is_ours: apart(case, is_ours).stdout, [True, False])
    assert ours and ours == stock


def cudnn_benchmarks_within_a_limit():
    start(True)
    model, images = convolutions(), torch.rand(64, 3, 128, 128, device="cuda")
    with torch.backends.cudnn.flags(enabled=False):
        expected = model(images).detach()
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_per_process_memory_fraction(2048 * MIB / torch.cuda.mem_get_info()[1])
    torch.testing.assert_close(model(images), expected, rtol=1e-2, atol=1e-2)
    model(images[:48]).sum().backward()
    with pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(2048 * MIB, dtype=torch.uint8, device="cuda")


def a_pause_keeps_the_working_set():
    start(True)
    assert len([torch.ones(MIB, device="cuda") for _ in range(256)]) == 256
    time.sleep(2.5)
    assert torch.cuda.memory_reserved() >= 1024 * MIB


def memory_can_be_exported():
    from cuda.bindings import driver

    start(True)
    tensor = torch.ones(MIB, device="cuda")
    _, handle = driver.cuMemRetainAllocationHandle(tensor.data_ptr())
    kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    assert driver.cuMemExportToShareableHandle(handle, kind, 0)[0] == driver.CUresult.CUDA_SUCCESS


def copy_between_devices():
    start(True)
    tensor = torch.rand(8 * MIB, device="cuda:0")
    assert torch.equal(tensor.to("cuda:1").double().to("cuda:0", torch.float32), tensor)


def the_device_fills_up():
    start(True)
    size = torch.cuda.mem_get_info()[0] * 6 // 10
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(size, dtype=torch.uint8, device="cuda")
    kept = torch.ones(size, dtype=torch.uint8, device="cuda")
    for wanted in size, 2**42:
        with pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory"):
            torch.empty(wanted, dtype=torch.uint8, device="cuda")
    assert torch.ones(size // 4, dtype=torch.uint8, device="cuda")[-1] == kept[-1]


def batches_arrive_during_captures():
    loader = millpond.torch.DataLoader(Images(60), num_workers=2, pin_memory=True, prefetch_factor=4)
    static = torch.zeros(1, MIB // 4, device="cuda")
    for index, batch in enumerate(loader):
        static.copy_(batch[0], non_blocking=True)
        # This is torch.compile's mode. In the default one, PyTorch's own pinning thread spoils captures.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            batch.clear()
            result = static + 1
            time.sleep(0.01)
        graph.replay()
        assert (result == index + 1).all()
    assert loader.stats().batches == 60


def reduce_overhead_with_pinned_batches():
    double = torch.compile(lambda images: images * 2, mode="reduce-overhead", dynamic=False)
    for images, labels in millpond.torch.DataLoader(Images(60), num_workers=2, pin_memory=True):
        # Each length is captured anew.
        assert (double(images.cuda(non_blocking=True)[:, : 64 << int(labels) // 15]) == 2 * int(labels)).all()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def arrays_come_and_go_during_cupys_captures():
    import cupy

    millpond.cupy.use_allocator()
    pool, counter = millpond.Pool("pinned", idle_time=0), cupy.zeros(8)
    counter += 1
    for is_blocking in True, False:
        array, dropped = pool.empty(MIB), cupy.ones(MIB)
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=not is_blocking) as stream:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            del array, dropped
            pool.empty(MIB)
            counter += 1
            pool.trim()
            assert pool.stats().memory.current.committed == 0
            stream.end_capture().launch()
            stream.synchronize()
    assert (counter == 3).all()


def a_mem_pool_is_refused():
    start(True)
    kept = torch.ones(8, device="cuda")
    with pytest.raises(RuntimeError, match="does not yet support"):
        torch.cuda.MemPool()
    assert kept.clone().sum() == 8


def cupy_collects_garbage_before_it_gives_up():
    import cupy

    start(True)
    millpond.cupy.use_allocator()
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.mem_get_info()[1])
    gc.disable()
    for _ in range(3):
        cycle = []
        cycle += [cycle, cupy.ones(600 * MIB, "u1")]
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.ones(600 * MIB, "u1")


def cupy_and_pytorch_share_a_pool():
    import cupy

    millpond.torch.use_cuda_allocator()
    millpond.cupy.use_allocator()
    assert torch.ones(256 * MIB, device="cuda")[-1] == 1
    assert cupy.full(256 * MIB, 2, "f4")[-1] == 2
    assert 1024 * MIB <= millpond.device_stats().memory.peak.committed < 1200 * MIB


@pytest.mark.parametrize(
    "case",
    [
        reduce_overhead_with_pinned_batches,
        batches_survive_late_copies,
        arrays_become_tensors,
        batches_arrive_during_captures,
        cudnn_benchmarks_within_a_limit,
        a_pause_keeps_the_working_set,
        a_mem_pool_is_refused,
        needing("cupy", cupy_collects_garbage_before_it_gives_up),
        needing("cuda", memory_can_be_exported),
        pytest.param(copy_between_devices, marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")),
        needing("cupy", cupy_and_pytorch_share_a_pool),
        needing("cupy", arrays_come_and_go_during_cupys_captures),
    ],
)
def test_on_a_gpu(case):
    apart(case)


def test_a_full_device():
    apart(the_device_fills_up)
