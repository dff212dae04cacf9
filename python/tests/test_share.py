"""`millpond.share`: the same rows, once for all processes."""

import collections
import copy
import datetime
import enum
import errno
import gc
import multiprocessing
import os
import pickle
import resource
import sys
import threading
import tracemalloc
import uuid
import warnings
from decimal import Decimal
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, apart, python

import millpond

repeatable = settings(max_examples=50, derandomize=True, database=None, deadline=None)
numbers = st.booleans() | st.integers() | st.floats(allow_nan=False)
atoms = numbers | st.none() | st.binary() | st.sampled_from("aé\ud800")
keys = st.recursive(atoms | st.dates(), lambda inner: st.tuples(inner, inner) | st.frozensets(inner), max_leaves=3)
values = st.recursive(atoms, lambda inner: st.lists(inner) | st.dictionaries(atoms, inner), max_leaves=5)


def files():
    """The shared files that this process has open or mapped, by inode."""
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    opened = {os.stat(link).st_ino: link for link in links if "millpond-share" in os.path.realpath(link)}
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {int(line.split()[4]): None for line in lines if "millpond-share" in line} | opened


def inode(rows):
    return os.fstat(rows._file.descriptor).st_ino


@repeatable
@given(st.lists(values), st.slices(8), st.slices(4))
def test_a_sequence_behaves_as_its_list(rows, first, second):
    shared = millpond.share(iter(rows))
    assert shared == rows and shared != [*rows, 0] and list(reversed(shared)) == rows[::-1]
    assert [shared[numpy.int64(index)] for index in range(-len(rows), len(rows))] == rows * 2
    assert list(shared[first]) == rows[first] and list(shared[first][second]) == rows[first][second]
    for index in len(rows), -len(rows) - 1, 2**70:
        with pytest.raises(IndexError, match=f"no row {index} among {len(rows)}"):
            shared[index]


@repeatable
@given(st.dictionaries(keys, values), keys)
def test_a_mapping_behaves_as_its_dict(rows, other):
    shared = millpond.share(rows)
    assert list(shared.items()) == list(rows.items()) and list(shared.values()) == list(rows.values())
    assert shared == rows and {key: shared[key] for key in shared} == rows
    assert (other in shared, shared.get(other, "none")) == (other in rows, rows.get(other, "none"))


class Split(str, enum.Enum):
    TRAIN = "train"


Pair = collections.namedtuple("Pair", "left right")
# Each key, and an equal one of another type. The first two have one hash, and so have the next two.
TWINS = [
    *[(-1, -1.0), (-2, numpy.int8(-2)), ("plumless", numpy.str_("plumless")), ("buckeroo", "buckeroo")],
    *[(1, numpy.True_), (2.5, Decimal("2.5")), ("train", Split.TRAIN), (("a", 3), Pair("a", 3.0)), (None, None)],
    *[(key, key) for key in (Path("a/b"), uuid.UUID(int=7), datetime.date(2020, 1, 1), frozenset("ab"), b"a")],
]


def test_equal_keys_of_other_types_are_found():
    shared = millpond.share({key: index for index, (key, _) in enumerate(TWINS)})
    assert [shared[twin] for _, twin in TWINS] == list(range(len(TWINS)))
    with pytest.raises(KeyError, match="absent"):
        shared["absent"]
    with pytest.raises(TypeError, match="unhashable"):
        shared[[1]]


GRID = numpy.arange(600).reshape(20, 30)
ARRAYS = [
    *(GRID, GRID.T, GRID[::2, ::-3], GRID[0, ::2], GRID[:0], numpy.array(1.5), GRID.astype(">f2"), GRID > 7),
    *(GRID.astype("M8[s]"), GRID.astype("U5"), GRID.astype(numpy.clongdouble), numpy.ones(3, "u1,f8"), numpy.ones(MIB)),
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: f"{array.dtype}{array.shape}")
def test_arrays_are_views_that_cannot_be_written(array):
    shared = millpond.share([b"odd", {"first": numpy.ones(3, "u1"), "array": array}])
    read, again = shared[1]["array"], shared[1]["array"]
    assert (read.dtype, read.shape, read.flags.fnc) == (array.dtype, array.shape, array.flags.fnc)
    assert (read == array).all() and read.flags.aligned and (array.size == 0 or numpy.shares_memory(read, again))
    with pytest.raises(ValueError, match="read-only"):
        read[...] = array
    with pytest.raises(ValueError, match="WRITEABLE"):
        read.setflags(write=True)


def test_other_arrays_and_objects_are_the_readers_own():
    shared = millpond.share([[1], numpy.array([{}, "a"]), numpy.ma.array([1, 2], mask=[0, 1])])
    shared[0].append(2)
    assert shared[0] == [1] and shared[1].tolist() == [{}, "a"] and shared[2].tolist() == [1, None]
    with pytest.raises(TypeError):
        shared[0] = 1


def test_tensors_are_copies_and_a_view_stores_only_itself():
    import torch
    from test_batches import Image, assert_same

    whole, named = torch.rand(1000, 500), torch.ones(2)
    named.unit = "metre"
    rows = [whole[1], whole[:3, :2].t().clone(), whole[2].as_subclass(Image), whole[3].requires_grad_(), whole[:0]]
    rows += [named, whole[4].bfloat16(), whole[5, 0], whole[6].cfloat().conj(), torch.eye(3).to_sparse(), whole[7] > 0]
    shared = millpond.share(rows)
    shared[0].zero_()
    assert_same(list(shared), rows)
    assert shared[5].unit == "metre" and shared.nbytes < whole.nbytes / 50


def test_a_write_that_ignores_the_flag_neither_crashes_nor_spreads():
    import torch

    shared = millpond.share([numpy.ones(5000)])
    if (child := os.fork()) == 0:
        warnings.simplefilter("ignore")
        torch.from_numpy(shared[0])[7] = 0
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and shared[0].all()


def test_the_memory_is_sealed_and_goes_with_its_last_holder():
    segments = os.listdir("/dev/shm")
    shared = millpond.share([numpy.arange(9)])
    number, array = inode(shared), shared[0]
    assert not any("millpond" in name for name in set(os.listdir("/dev/shm")) - set(segments))
    with open(files()[number], "r+b", buffering=0) as file:
        for change in lambda: file.write(b"x"), lambda: file.truncate(0):
            with pytest.raises(PermissionError):
                change()
    del shared
    assert number in files() and array.sum() == 36
    del array
    assert number not in files()


def test_rows_are_stored_as_they_are_read():
    millpond.share([])
    tracemalloc.start()
    try:
        shared = millpond.share(bytes([index % 256]) * 10_000 for index in range(3000))
        assert tracemalloc.get_traced_memory()[1] < MIB < 28 * MIB < shared.nbytes
    finally:
        tracemalloc.stop()


def test_a_data_set_is_read_up_to_its_length():
    class Endless:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return index * 2

    assert millpond.share(Endless()) == [0, 2, 4]


def test_a_row_that_cannot_be_stored_is_named_and_leaves_nothing_behind():
    gc.collect()
    before = files().keys()
    for rows, words in [
        ([1, 2, threading.Lock()], "row 2 cannot be shared.*lock"),
        ({"a": 1, "b": lambda: 0}, "row 1 cannot be shared.*its key is 'b'"),
        ({1: 1, threading.Lock(): 2}, "the key of row 1 cannot be shared"),
        ({object(): 1}, "the key of row 0 could never be found"),
        ("labels.json", "not a str"),
        (7, "not iterable"),
    ]:
        with pytest.raises(TypeError, match=words):
            millpond.share(rows)
    with pytest.raises(ZeroDivisionError):
        millpond.share(1 / number for number in (1, 0))
    assert files().keys() == before


def share_under_a_limit_on_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    with pytest.raises(OSError, match="ulimit -f") as caught:
        millpond.share([bytes(MIB)] * 2)
    assert caught.value.errno == errno.EFBIG


def test_a_limit_on_files_is_an_error():
    apart(share_under_a_limit_on_files, under=["env", "PYTHONDONTWRITEBYTECODE=1"])


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_plain_pickle_outlives_the_memory(protocol):
    shared = millpond.share({"a": numpy.arange(3)}), millpond.share(range(9))[::-4]
    assert copy.deepcopy(shared)[0] is copy.copy(shared[0]) is millpond.share(shared[0]) is shared[0]
    saved = pickle.dumps(shared, protocol)
    del shared
    mapping, rows = pickle.loads(saved)
    assert mapping["a"].tolist() == [0, 1, 2] and rows == [8, 4, 0]


def answer(mapping, rows, tail, connection):
    late = connection.recv()
    found = [mapping[twin] for _, twin in TWINS], list(tail), list(late)
    connection.send((found, [inode(each) for each in (mapping, rows, tail, late)]))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_gets_the_same_memory(method, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    mapping, rows = millpond.share({key: index for index, (key, _) in enumerate(TWINS)}), millpond.share(range(5))
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context(method).Process(target=answer, args=(mapping, rows, rows[3:], theirs))
    child.start()
    theirs.close()
    ours.send(late := millpond.share(["late"]))
    assert ours.recv() == ((list(range(len(TWINS))), [3, 4], ["late"]), list(map(inode, (mapping, rows, rows, late))))
    child.join()


def copied_by_a_reader(rows):
    """The bytes of its parent's memory that a forked child copies as it reads every row."""

    def copied():
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_Dirty"))

    ours, theirs = multiprocessing.Pipe()
    if (child := os.fork()) == 0:
        before = copied()
        sum(len(row["file"]) for row in rows)
        gc.collect()
        theirs.send(copied() - before)
        os._exit(0)
    os.waitpid(child, 0)
    return ours.recv()


def compare_readers():
    rows = [{"file": f"{index}.jpg", "labels": [index]} for index in range(100_000)]
    shared = millpond.share(rows)
    # A page of shared memory counts as private while only one process has it mapped.
    assert shared == rows
    assert copied_by_a_reader(shared) < copied_by_a_reader(rows) / 10


def test_a_forked_reader_copies_no_rows():
    apart(compare_readers)


def test_it_is_a_data_set():
    from millpond.torch import DataLoader

    shared = millpond.share({"image": numpy.full(20_000, index), "label": index} for index in range(12))
    batches = list(DataLoader(shared, 4, num_workers=1))
    assert [batch["image"][:, -1].add_(batch["label"]).tolist() for batch in batches][2] == [16, 18, 20, 22]


def be_a_rank():
    from torch import distributed

    from millpond.torch import _ranks, share_across_ranks

    def everyones(value):
        values = [None, None]
        distributed.all_gather_object(values, value)
        return values

    def meet(place):
        distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}{place}", rank=rank, world_size=2)

    rank = int(sys.argv[2])
    meet("first")
    shared = share_across_ranks(lambda: {"loaded by": rank})
    assert shared["loaded by"] == 0 and len(set(everyones(inode(shared)))) == 1
    with pytest.raises([ZeroDivisionError, RuntimeError][rank], match=["division", "rank 0 .*ZeroDivisionError"][rank]):
        share_across_ranks(lambda: 1 / 0)
    ended = distributed.group.WORLD, *_ranks._GROUPS
    distributed.destroy_process_group()
    meet("second")
    assert share_across_ranks(lambda: [rank]) == [0] and (len(ended), len(_ranks._GROUPS)) == (2, 2)
    _ranks._machine = lambda: rank
    assert share_across_ranks(lambda: [rank], distributed.group.WORLD) == [rank]
    distributed.barrier()
    # A Gloo thread that frees its last tensors while the interpreter exits aborts the process, whoever made the group.
    os._exit(0)


def test_ranks_share_one_copy_on_each_machine(tmp_path, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    code = "import test_share; test_share.be_a_rank()"
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda rank: python("-c", code, tmp_path / "meeting", rank, timeout=60), "01"))


def test_a_lone_process_needs_no_group(monkeypatch):
    from millpond.torch import share_across_ranks

    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="init_process_group"):
        assert share_across_ranks(lambda: range(3)) == [0, 1, 2]
    with pytest.raises(TypeError, match="lambda"):
        share_across_ranks([1])
