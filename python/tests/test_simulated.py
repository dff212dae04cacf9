"""The CUDA parts on the simulated driver. The tests make the calls that PyTorch and CuPy would."""

import ctypes
import gc
import os
import random
import subprocess
import sys
import time
import types
import warnings
from ctypes import c_int, c_size_t

import pytest
from simulated import Driver, on_the_simulated_driver
from support import MIB, eventually

import millpond


def pinned_arrays_outlast_their_copies():
    driver = Driver()
    pinned = millpond.Pool("pinned", budget=MIB)
    for device in 0, 1:
        driver.use(device)
        stream, array = driver.stream(), pinned.empty(MIB, "u1")
        target = millpond.Pool("device", device=device).empty(MIB, "u1")
        array.fill(1)
        driver.simulatedDelay(stream, 100)
        driver.cuMemcpyHtoDAsync_v2(target._memory.address, array.ctypes.data, MIB, stream)
        del array
        assert pinned.stats().memory.current.cached == MIB
        pinned.empty(MIB, "u1").fill(2)
        assert driver.read(target._memory.address, MIB, stream) == b"\1" * MIB


class ManagedTensor(ctypes.Structure):
    _fields_ = [
        *[("data", c_size_t), ("device", c_int * 2), ("dimensions", c_int), ("item", ctypes.c_uint8 * 4)],
        *[
            ("shape", ctypes.POINTER(ctypes.c_int64)),
            ("strides", c_size_t),
            ("offset", c_size_t),
            ("context", c_size_t),
        ],
        ("deleter", ctypes.CFUNCTYPE(None, c_size_t)),
    ]


def device_arrays_go_through_dlpack():
    driver = Driver(1)
    pool, streams = millpond.Pool("device", device=1, budget="2MiB"), [driver.stream(), driver.stream()]
    for stream in streams:
        array = pool.empty((512, 1024), "f4")
        array.__dlpack__()
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        assert array.__dlpack_device__() == (2, 1)
        with pytest.raises(BufferError):
            array.__dlpack__(dl_device=(1, 0))
        ctypes.pythonapi.PyCapsule_GetPointer.restype = c_size_t
        address = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
        ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), b"used_dltensor")
        del array, capsule
        tensor = ManagedTensor.from_address(address)
        assert [*tensor.device, *tensor.item, *tensor.shape[: tensor.dimensions]] == [2, 1, 2, 32, 1, 0, 512, 1024]
        assert pool.stats().memory.current.live == 2 * MIB
        driver.simulatedDelay(stream, 50)
        driver.cuMemsetD8Async(tensor.data, 1, 2 * MIB, stream)
        tensor.deleter(address)
    with pytest.raises(TypeError, match="DLPack"):
        pool.empty(1, "U3")
    pool.trim()
    assert pool.stats().memory.current.committed == 0


def batches_are_pinned_and_outlast_their_copies():
    import torch
    from test_lifetimes import Images

    from millpond.torch import Collate

    collate = Collate(pin_memory=True)
    batches = iter(torch.utils.data.DataLoader(Images(30), num_workers=2, collate_fn=collate))
    driver = Driver(1)
    torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 1
    stream, pool, copies = driver.stream(), millpond.Pool("device", device=1), []
    for images, labels in batches:
        assert driver.ask("simulatedPinned", images.data_ptr(), MIB, ...)
        copies.append((target := pool.empty(MIB, "u1"), float(labels)))
        driver.simulatedDelay(stream, 30)
        driver.cuMemcpyHtoDAsync_v2(target._memory.address, images.data_ptr(), MIB, stream)
    for target, label in copies:
        assert driver.read(target._memory.address, MIB, stream) == torch.full((MIB // 4,), label).numpy().tobytes()
    assert collate.stats().pool.hits > 5 and not driver.ask("cuDevicePrimaryCtxGetState", 0, ctypes.byref(c_int()), ...)


class Torch:
    """The four functions that PyTorch is given."""

    def __init__(self):
        from millpond.torch._allocator import functions

        signatures = [[c_size_t, c_int, c_size_t], [c_size_t, c_size_t, c_int, c_size_t], [c_size_t] * 2, []]
        self.addresses = functions()
        calls = [ctypes.CFUNCTYPE(c_size_t, *types)(at) for types, at in zip(signatures, self.addresses, strict=True)]
        self.allocate, self._free, self.record_stream, self.empty_cache = calls

    def free(self, address):
        self._free(address, 0, 0, 0)


def tensors_on_many_streams_never_race():
    torch, driver, choices = Torch(), Driver(), random.Random(5)
    streams, live = [0], []
    for step in range(3000):
        streams += [driver.stream()] if step in (600, 900) else []
        if step % 250 == 0:
            torch.empty_cache()
        if len(live) < choices.randrange(30):
            size, stream = int(2 ** choices.uniform(0, 22)), choices.choice(streams)
            address = torch.allocate(size, 0, stream)
            assert address % 256 == 0
            driver.cuMemsetD8Async(address, step % 251, size, stream)
            live.append((address, size, stream, step % 251))
        elif live:
            address, size, stream, value = live.pop(choices.randrange(len(live)))
            if step % 20 == 0:
                assert driver.read(address + size - 1, 1, stream) == bytes([value])
            if (other := choices.choice(streams)) != stream:
                event = driver.ask("cuEventCreate", ..., 0)
                driver.cuEventRecord(event, stream)
                driver.cuStreamWaitEvent(other, event, 0)
                driver.cuMemsetD8Async(address, 0, size, other)
                torch.record_stream(address, other)
            torch.free(address)
    empty = {torch.allocate(0, 0, 0) for _ in range(3)} - {0}
    assert len(empty) == 3
    for address in [*empty, *(address for address, *_ in live)]:
        torch.free(address)
    driver.cuCtxSynchronize()
    torch.empty_cache()
    assert driver.used() == millpond.device_stats().memory.current.committed == 0


def unrecorded_streams_are_as_safe_as_on_pytorchs_allocator(is_minimal):
    """As in FSDP2: a block is freed while another stream uses it, and only its own stream waits, afterwards."""
    torch, driver, choices = Torch(), Driver(), random.Random(7)
    if is_minimal:
        driver.simulatedMinimal()
    streams, kept = [0, driver.stream(), driver.stream()], []
    for step in range(150):
        own, user, third = choices.sample(streams, 3)
        size, event = choices.randrange(1, 90) * MIB, driver.ask("cuEventCreate", ..., 0)
        address = torch.allocate(size, 0, own)
        driver.cuEventRecord(event, own)
        driver.cuStreamWaitEvent(user, event, 0)
        driver.simulatedDelay(user, 10_000)
        for offset in 0, size - 1:
            driver.cuMemsetD8Async(address + offset, 1, 1, user)
        driver.cuEventRecord(event, user)
        torch.free(address)
        kept.append(torch.allocate(size, 0, third))
        driver.cuMemsetD8Async(kept[-1], 2, 1, third)
        if step % 10 == 0:
            torch.empty_cache()
        driver.cuStreamWaitEvent(own, event, 0)
        if len(kept) > 8:
            torch.free(kept.pop(choices.randrange(8)))


def a_new_stream_waits_for_the_one_whose_handle_it_has():
    torch, driver = Torch(), Driver()
    for _ in range(3):
        address = torch.allocate(MIB, 0, stream := driver.stream())
        driver.cuMemsetD8Async(address, 1, MIB, stream)
        torch.free(address)
        driver.cuStreamDestroy_v2(stream)
    assert millpond.device_stats().misses == 1


def a_full_device_takes_from_other_streams():
    torch, driver = Torch(), Driver()
    for stream in 0, driver.stream(), 0:
        address = torch.allocate(8192 * MIB, 0, stream)
        driver.cuMemsetD8Async(address, 1, 1, stream)
        torch.record_stream(address, driver.stream())
        torch.free(address)
    assert driver.used() == 8192 * MIB


def a_pause_keeps_the_working_set():
    torch, driver = Torch(), Driver()
    for pause in 1.6, 0:
        for address in [torch.allocate(MIB, 0, 0) for _ in range(1024)]:
            torch.free(address)
        time.sleep(pause)
        assert driver.used() == 1024 * MIB
    assert driver.ask("simulatedAllocations", ...) == 64


def no_timer_waits_for_a_device():
    """The driver ends the process if one does. Everything here is due long before the pause ends."""
    os.environ["MILLPOND_IDLE_MS"] = "10"
    torch, driver = Torch(), Driver()
    pinned, device = millpond.Pool("pinned"), millpond.Pool("device")
    torch.free(torch.allocate(64 * MIB, 0, 0))
    pinned.empty(MIB), device.empty(MIB)
    outliving = millpond.Pool("pinned").empty(MIB)
    address = outliving.ctypes.data
    del outliving
    time.sleep(2)
    pinned.empty(MIB)
    time.sleep(0.3)
    torch.empty_cache()
    del pinned, device
    millpond.Pool("pinned")
    assert driver.used() == 0 and not driver.ask("simulatedPinned", address, MIB, ...)


def peers_and_networks_reach_tensors():
    torch, driver = Torch(), Driver(1)
    near, far = torch.allocate(MIB, 0, 0), torch.allocate(MIB, 1, 0)
    driver.cuMemsetD8Async(far, 7, MIB, 0)
    driver.simulatedDelay(0, 10_000)
    driver.cuMemcpyDtoDAsync_v2(near, far, MIB, 0)
    assert driver.ask("simulatedShareable", near, ...)
    # Both devices' default streams are 0.
    torch.record_stream(near, 0)
    torch.free(near)
    assert torch.allocate(MIB, 0, 0) != near
    assert driver.read(near, MIB) == b"\7" * MIB


def no_drop_spoils_a_capture(is_blocking):
    torch, driver = Torch(), Driver()
    pinned, device = millpond.Pool("pinned", idle_time=0), millpond.Pool("device", idle_time=0)
    captured, side = driver.stream(is_blocking), driver.stream()
    source, target, other = pinned.empty(MIB, "u1"), device.empty(MIB, "u1"), device.empty(8 * MIB, "u1")
    tensor = torch.allocate(MIB, 0, side)
    torch.record_stream(tensor, 0)
    source.fill(1)
    driver.cuMemcpyHtoDAsync_v2(target._memory.address, source.ctypes.data, MIB, side)
    driver.cuStreamBeginCapture_v2(captured, 0)
    del source, other
    torch.free(tensor)
    torch.empty_cache()
    if is_blocking:
        pinned.empty(MIB, "u1").fill(2)
    assert pinned.trim() >= MIB
    eventually(lambda: device.stats().memory.current.committed == 2 * MIB)
    driver.ask("cuStreamEndCapture", captured, ...)
    assert driver.read(target._memory.address, MIB, side) == b"\1" * MIB


def batches_arrive_during_a_capture():
    import torch
    from test_lifetimes import Images

    class Graph:
        def capture_begin(self):
            driver.cuStreamBeginCapture_v2(stream, 0)

        def capture_end(self):
            driver.ask("cuStreamEndCapture", stream, ...)

    torch.cuda.CUDAGraph, collate = Graph, millpond.torch.Collate(pin_memory=True)
    batches = iter(torch.utils.data.DataLoader(Images(60), num_workers=1, collate_fn=collate))
    driver, graph = Driver(), Graph()
    torch.cuda.is_available, torch.cuda.current_device, stream = lambda: True, lambda: 0, driver.stream()
    graph.capture_begin()
    assert all(next(batches)[0][0, 0] == index for index in range(10))
    graph.capture_end()
    for _ in batches:
        time.sleep(0.005)
    assert collate.stats().pool.memory.peak.committed < 30 * MIB


@pytest.mark.parametrize("is_blocking", [False, True])
def test_no_drop_spoils_a_capture(is_blocking):
    on_the_simulated_driver(no_drop_spoils_a_capture, is_blocking)


@pytest.mark.parametrize("is_minimal", [False, True])
def test_unrecorded_streams(is_minimal):
    on_the_simulated_driver(unrecorded_streams_are_as_safe_as_on_pytorchs_allocator, is_minimal)


CATCHER = """
#include <exception>
#include <string>
namespace c10 { struct OutOfMemoryError : std::exception {}; }
extern "C" const char *attempt(void *(*allocate)(size_t, int, size_t), size_t size, size_t stream) {
    static std::string said;
    try { allocate(size, 0, stream); }
    catch (const c10::OutOfMemoryError &error) { return (said = std::string("Full: ") + error.what()).c_str(); }
    catch (const std::exception &error) { return (said = error.what()).c_str(); }
    return "";
}
"""


def failures_are_thrown(catcher):
    torch, driver, attempt = Torch(), Driver(), ctypes.CDLL(catcher).attempt
    attempt.argtypes, attempt.restype = [c_size_t] * 3, ctypes.c_char_p
    assert attempt(torch.addresses[0], 2**40, 0).startswith(b"Full: CUDA out of memory. ")
    stream = driver.stream()
    captured = torch.allocate(MIB, 0, stream)
    driver.cuStreamBeginCapture_v2(stream, 0)
    assert attempt(torch.addresses[0], MIB, stream).startswith(b"millpond, on device 0: memory cannot be allocated")
    torch.free(captured)
    driver.ask("cuStreamEndCapture", stream, ...)
    assert torch.allocate(MIB, 0, stream) != captured

    child = os.fork()
    if child == 0:
        torch.free(captured)
        os._exit(b"forked child" not in attempt(torch.addresses[0], MIB, 0))
    assert os.waitpid(child, 0)[1] == 0


def test_a_failure_reaches_pytorch_as_an_exception(tmp_path):
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "catcher.so"]
    subprocess.run(compiler, input=CATCHER, text=True, check=True)
    on_the_simulated_driver(failures_are_thrown, str(tmp_path / "catcher.so"))


def plug_into_cupy(driver):
    """Returns the function that CuPy would be given. A block from CuPy's own pool is None."""
    given = []
    runtime = types.SimpleNamespace(
        getDevice=lambda: 0,
        getDeviceCount=lambda: driver.ask("cuDeviceGetCount", ...),
        deviceCanAccessPeer=lambda device, peer: driver.ask("cuDeviceCanAccessPeer", ..., device, peer),
    )
    cuda = types.SimpleNamespace(
        runtime=runtime,
        memory=types.SimpleNamespace(OutOfMemoryError=LookupError),
        get_current_stream=lambda: types.SimpleNamespace(ptr=0),
        set_allocator=given.append,
        UnownedMemory=lambda address, size, owner, device: (address, owner),
        MemoryPointer=lambda memory, offset: memory,
    )
    own_pool = types.SimpleNamespace(malloc=lambda size: None)
    sys.modules["cupy"] = types.SimpleNamespace(cuda=cuda, get_default_memory_pool=lambda: own_pool)
    millpond.cupy.use_allocator()
    return given[0]


def cupy_collects_garbage_before_it_gives_up():
    allocate = plug_into_cupy(Driver())
    gc.disable()
    cycle = [allocate(8192 * MIB)]
    cycle.append(cycle)
    with pytest.raises(LookupError):
        allocate(8192 * MIB)
    del cycle
    assert allocate(8192 * MIB)


def cupy_keeps_its_pool_without_peer_access():
    driver = Driver()
    driver.simulatedNoPeers()
    assert plug_into_cupy(driver)(MIB) is None


def cupy_reuses_what_pytorch_freed():
    torch, driver = Torch(), Driver()
    allocate = plug_into_cupy(driver)
    first = torch.allocate(64 * MIB, 0, 0)
    driver.cuMemsetD8Async(first, 1, 64 * MIB, 0)
    torch.free(first)
    second, owner = allocate(64 * MIB)
    driver.cuMemsetD8Async(second, 2, 64 * MIB, 0)
    del owner
    third = torch.allocate(64 * MIB, 0, 0)
    driver.cuMemsetD8Async(third, 3, 64 * MIB, 0)
    assert first == second == third and driver.used() == 64 * MIB
    with pytest.raises(LookupError):
        allocate(2**40)


@pytest.mark.parametrize(
    "case",
    [
        pinned_arrays_outlast_their_copies,
        device_arrays_go_through_dlpack,
        batches_are_pinned_and_outlast_their_copies,
        tensors_on_many_streams_never_race,
        a_new_stream_waits_for_the_one_whose_handle_it_has,
        a_full_device_takes_from_other_streams,
        a_pause_keeps_the_working_set,
        no_timer_waits_for_a_device,
        peers_and_networks_reach_tensors,
        batches_arrive_during_a_capture,
        cupy_reuses_what_pytorch_freed,
        cupy_collects_garbage_before_it_gives_up,
        cupy_keeps_its_pool_without_peer_access,
    ],
)
def test_on_the_simulated_driver(case):
    on_the_simulated_driver(case)


def plug_in():
    import torch

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "with millpond")
        millpond.torch.use_cuda_allocator()
        millpond.torch.use_cuda_allocator()
    assert torch.cuda.get_allocator_backend() == "pluggable"

    calls, driver = Torch(), Driver()
    driver.simulatedNoPeers()
    torch.cuda.memory.is_initialized = lambda: True
    _, dropped = calls.allocate(1000, 0, 0), calls.allocate(100 * MIB, 0, 0)
    calls.free(dropped)
    assert (torch.cuda.memory_allocated(0), torch.cuda.max_memory_allocated(0)) == (1024, 100 * MIB + 1024)
    calls.empty_cache()
    assert (torch.cuda.memory_reserved(0), torch.cuda.max_memory_reserved(0)) == (16 * MIB, 112 * MIB)
    torch.cuda.reset_peak_memory_stats(0)
    assert (torch.cuda.max_memory_allocated(0), torch.cuda.max_memory_reserved(0)) == (1024, 16 * MIB)
    assert "16384 KiB" in torch.cuda.memory_summary(0)
    copy_without_peer_access(calls, driver)


def copy_without_peer_access(calls, driver):
    """Calls the allocator's `memcpyAsync` as PyTorch does, through its table of virtual functions."""
    from millpond.torch import _cxx

    this = c_size_t.from_address(_cxx._address(_cxx._CURRENT_ALLOCATOR)).value
    stock = (c_size_t * 96).from_address(_cxx._address(f"_ZTV{_cxx._PLUGGABLE}E") + 16)
    table = (c_size_t * 96).from_address(c_size_t.from_address(this).value)
    signature = ctypes.CFUNCTYPE(c_int, c_size_t, c_size_t, c_int, c_size_t, c_int, c_size_t, c_size_t, ctypes.c_bool)
    copy = signature(table[list(stock).index(_cxx.method_address(_cxx.COPY))])
    near, far = calls.allocate(MIB, 0, 0), calls.allocate(MIB, 1, 0)
    driver.cuMemsetD8Async(near, 7, MIB, 0)
    assert copy(this, far, 1, near, 0, MIB, 0, False) == 0
    driver.cuCtxSynchronize()
    driver.use(1)
    assert driver.read(far, MIB) == b"\7" * MIB


def test_pytorch_accepts_the_allocator():
    import torch

    if torch.version.cuda is None:
        pytest.skip("this PyTorch was not built for CUDA")
    on_the_simulated_driver(plug_in)
