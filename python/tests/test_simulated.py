"""The CUDA parts on the simulated driver. The tests make the calls that PyTorch and CuPy would."""

import ctypes
import os
import random
import subprocess
import sys
import types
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
    eventually(lambda: pool.stats().memory.current.committed == 0)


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
        # The default stream is alone at first, and then no fences are set.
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


CATCHER = """
#include <exception>
#include <string>
extern "C" const char *attempt(void *(*allocate)(size_t, int, size_t), size_t size, size_t stream) {
    static std::string said;
    try { allocate(size, 0, stream); } catch (const std::exception &error) { return (said = error.what()).c_str(); }
    return "";
}
"""


def failures_are_thrown(catcher):
    torch, driver, attempt = Torch(), Driver(), ctypes.CDLL(catcher).attempt
    attempt.argtypes, attempt.restype = [c_size_t] * 3, ctypes.c_char_p
    assert attempt(torch.addresses[0], 2**40, 0).startswith(b"CUDA out of memory. ")
    stream = driver.stream()
    captured = torch.allocate(MIB, 0, stream)
    driver.cuStreamBeginCapture_v2(stream, 0)
    assert b"graph is being captured" in attempt(torch.addresses[0], MIB, stream)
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


def cupy_reuses_what_pytorch_freed():
    torch, driver, given = Torch(), Driver(), []
    stream = types.SimpleNamespace(ptr=driver.stream())
    cuda = types.SimpleNamespace(
        runtime=types.SimpleNamespace(getDevice=lambda: 0),
        memory=types.SimpleNamespace(OutOfMemoryError=LookupError),
        get_current_stream=lambda: stream,
        set_allocator=given.append,
        UnownedMemory=lambda address, size, owner, device: (address, owner),
        MemoryPointer=lambda memory, offset: memory,
    )
    sys.modules["cupy"] = types.SimpleNamespace(cuda=cuda)
    millpond.cupy.use_allocator()
    first = torch.allocate(64 * MIB, 0, 0)
    driver.cuMemsetD8Async(first, 1, 64 * MIB, 0)
    torch.free(first)
    second, owner = given[0](64 * MIB)
    driver.cuMemsetD8Async(second, 2, 64 * MIB, stream.ptr)
    del owner
    third = torch.allocate(64 * MIB, 0, 0)
    driver.cuMemsetD8Async(third, 3, 64 * MIB, 0)
    assert first == second == third and driver.used() == 64 * MIB
    with pytest.raises(LookupError):
        given[0](2**40)


@pytest.mark.parametrize(
    "case",
    [
        pinned_arrays_outlast_their_copies,
        device_arrays_go_through_dlpack,
        batches_are_pinned_and_outlast_their_copies,
        tensors_on_many_streams_never_race,
        cupy_reuses_what_pytorch_freed,
    ],
)
def test_on_the_simulated_driver(case):
    on_the_simulated_driver(case)


def plug_in():
    import torch

    millpond.torch.use_cuda_allocator()
    millpond.torch.use_cuda_allocator()
    assert torch.cuda.get_allocator_backend() == "pluggable"


def test_pytorch_accepts_the_allocator():
    import torch

    if torch.version.cuda is None:
        pytest.skip("this PyTorch was not built for CUDA")
    on_the_simulated_driver(plug_in)
