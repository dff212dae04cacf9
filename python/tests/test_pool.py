"""`millpond.Pool` on the host. `test_simulated` and `test_gpu` have the other two sources."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy
import pytest
from support import MIB, apart, count, eventually

import millpond

sources = pytest.mark.parametrize("source", ["host", "shared"])


@sources
@pytest.mark.parametrize("dtype", ["?", "u1", "f2", ">i4", "c16", "M8[s]", "U3", [("a", "i1"), ("b", "f8")], "(2,)f4"])
@pytest.mark.parametrize("shape", [(), 0, 5, (3, 0), [300, numpy.int8(70)]])
def test_an_array_is_like_numpys_own(source, dtype, shape):
    array, model = millpond.Pool(source).empty(shape, dtype), numpy.zeros(shape, dtype)
    array[...] = model
    assert (type(array), array.shape, array.dtype) == (numpy.ndarray, model.shape, model.dtype)
    assert array.flags.c_contiguous and array.ctypes.data % 64 == 0 and (array == model).all()


@sources
def test_memory_goes_back_with_the_last_view_and_outlives_the_pool(source):
    import torch

    pool = millpond.Pool(source, budget="8MiB")
    tensor = torch.from_dlpack(pool.empty((1024, 1024), "f4")).fill_(7)[5]
    pool.empty(4 * MIB, "u1").fill(0)
    assert pool.stats().memory.current.live == 4 * MIB
    del tensor
    assert pool.stats().memory.current.live == 0 and pool.trim() == 8 * MIB

    array = pool.empty(MIB, "u1")
    array.fill(3)
    del pool
    assert (array == 3).all()


@sources
def test_a_wait_releases_the_gil_or_times_out(source):
    pool = millpond.Pool(source, budget=MIB)
    held = [pool.empty(MIB, "u1")]
    for timeout in 0, 0.05:
        with pytest.raises(TimeoutError, match="no room for 8 bytes"):
            pool.empty(1, timeout=timeout)
    threading.Timer(0.2, held.clear).start()
    assert pool.empty(MIB, "u1").size == MIB and not held
    assert pool.stats().waited > 0.1


def test_a_wait_answers_ctrl_c_and_leaves_the_queue():
    pool = millpond.Pool(budget=2 * MIB)
    held = pool.empty(MIB, "u1")
    # A shell starts its background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        pool.empty(2 * MIB, "u1")
    assert pool.empty(MIB, "u1", timeout=0).size == held.size


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: millpond.Pool("disk"), ValueError, "'disk'"),
        (lambda: millpond.Pool(budget="lots"), ValueError, "'lots'"),
        (lambda: millpond.Pool(budget=""), ValueError, "budget"),
        (lambda: millpond.Pool(budget=0), ValueError, "above 0"),
        (lambda: millpond.Pool(budget=-1), ValueError, "-1"),
        (lambda: millpond.Pool(budget=0.5), TypeError, "0.5"),
        (lambda: millpond.Pool(idle_time=float("nan")), ValueError, "idle_time"),
        (lambda: millpond.Pool("device", device=-1), ValueError, "device"),
        (lambda: millpond.Pool("device", device=999), RuntimeError, "CUDA"),
        (lambda: millpond.Pool("pinned", device=999), RuntimeError, "CUDA"),
        (lambda: millpond.Pool().empty((2, -1)), ValueError, "negative"),
        (lambda: millpond.Pool().empty(2.5), TypeError, "float"),
        (lambda: millpond.Pool().empty(2, object), TypeError, "objects"),
        (lambda: millpond.Pool().empty(2, timeout=-1), ValueError, "timeout"),
        (lambda: millpond.Pool().empty((2**40, 2**40)), MemoryError, "no memory"),
        (lambda: millpond.Pool().empty(2**50), MemoryError, "no memory"),
        (lambda: millpond.Pool(budget="1KiB").empty(1025, "u1"), MemoryError, "budget of 1024"),
    ],
)
def test_bad_input_gets_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_a_forked_child_shares_an_array_and_keeps_it_after_its_parent():
    pool = millpond.Pool("shared", budget=MIB)
    array = pool.empty(MIB, "u1")
    array.fill(1)
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        array[0] = 2
        os.read(reader, 1)
        os._exit(int(array.sum() != MIB + 1))
    eventually(lambda view=array: view[0] == 2)
    del array
    with pytest.raises(TimeoutError):
        pool.empty(MIB, "u1", timeout=0.2).fill(9)
    assert pool.stats().memory.current.cached == MIB
    os.write(writer, b"x")
    assert pool.empty(MIB, "u1").size == MIB
    assert os.waitpid(child, 0)[1] == 0


def fork_twice():
    pool = millpond.Pool("shared", budget=MIB)
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    for _ in range(3):
        array = pool.empty(MIB, "u1", timeout=20)
        array.fill(1)
        grandchild = os.fork() or time.sleep(0.2) or os._exit(int(array.min() != 1))
        del array
        pool.empty(MIB, "u1", timeout=20).fill(0)
        assert os.waitpid(grandchild, 0)[1] == 0


def test_a_childs_array_comes_back_after_its_own_children():
    apart(fork_twice)


def stop_the_owner():
    pool = millpond.Pool("shared")
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    array, owner = pool.empty(MIB, "u1"), os.getppid()
    signal.signal(signal.SIGALRM, lambda *_: os.kill(owner, signal.SIGCONT) or os._exit(1))
    signal.alarm(20)
    os.kill(owner, signal.SIGSTOP)
    try:
        eventually(lambda: all(") T " in path.read_text() for path in Path(f"/proc/{owner}/task").glob("*/stat")))
        del array
        with pytest.raises(TimeoutError, match="did not answer"):
            pool.empty(MIB, "u1", timeout=0.05)
    finally:
        os.kill(owner, signal.SIGCONT)
    eventually(lambda: pool.stats().memory.current.live == 0)


def test_a_timeout_holds_while_the_owner_is_stopped():
    apart(stop_the_owner)


def fork_often_beside_a_kept_array():
    kept = millpond.Pool("shared").empty(10)
    descriptors = count("fd")
    for _ in range(50):
        os.waitpid(os.fork() or os._exit(0), 0)
    assert count("fd") <= descriptors + 1 and kept.size == 10


def test_children_that_have_ended_cost_no_descriptors():
    apart(fork_often_beside_a_kept_array)
