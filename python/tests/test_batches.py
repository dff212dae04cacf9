"""Our loader gives the stock loader's batches."""

import collections
import copy
import dataclasses
import functools
import gc
import inspect
import math
import os
import pickle
import warnings
import weakref

import numpy
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import apart
from torch.utils import data

from millpond.torch import Collate, DataLoader

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]
# PyTorch's own workers cannot send these.
RARE_DTYPES = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]


@dataclasses.dataclass
class Box:
    contents: object
    count: int


class Image(torch.Tensor):
    pass


def as_bytes(tensor):
    return tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def assert_same(ours, stock):
    assert type(ours) is type(stock)
    if isinstance(stock, torch.Tensor) and stock.is_sparse:
        assert_same(ours.to_dense(), stock.to_dense())
    elif isinstance(stock, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.requires_grad) == (stock.dtype, stock.shape, stock.requires_grad)
        assert ours.numel() < 2 or ours.stride() == stock.stride()
        assert torch.equal(as_bytes(ours), as_bytes(stock))
    elif isinstance(stock, numpy.ndarray):
        assert (ours.dtype, ours.shape, ours.flags.writeable) == (stock.dtype, stock.shape, stock.flags.writeable)
        assert ours.flags.f_contiguous == stock.flags.f_contiguous and ours.tobytes() == stock.tobytes()
    elif isinstance(stock, Box):
        assert_same(vars(ours), vars(stock))
    elif isinstance(stock, dict):
        assert_same(list(ours.items()), list(stock.items()))
    elif isinstance(stock, list | tuple):
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair)
    else:
        assert ours == stock


def random_tensor(random, dtype, shape):
    """Any bits, NaNs among them."""
    size = math.prod(shape) * dtype.itemsize
    bits = torch.from_numpy(random.integers(2 if dtype is torch.bool else 256, size=size + 16, dtype="u1"))
    return bits.view(dtype)[: math.prod(shape)].clone().view(shape)


def sample(plan, random, stretch):
    kind, *parts = plan
    if kind in ("tensor", "transposed", "array"):
        dtype, shape = parts
        value = random_tensor(random, dtype, [length * stretch for length in shape[:1]] + shape[1:])
        value = value.permute(*range(value.dim())[::-1]) if kind != "tensor" and value.dim() else value
        return value.numpy() if kind == "array" and dtype is not torch.bfloat16 else value
    if kind == "scalar":
        return parts[0](random.integers(100))
    items = [sample(part, random, stretch) for part in parts[0]]
    named = [(f"key {index}", item) for index, item in enumerate(items)]
    makers = {"list": lambda: items, "tuple": lambda: tuple(items), "pair": lambda: Pair(items[0], items[-1])}
    return makers.get(kind, lambda: kind(named))()


@dataclasses.dataclass
class Samples(data.Dataset):
    plan: tuple
    length: int
    # The shapes change after this many samples.
    period: int

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(self.plan, numpy.random.default_rng(index), 1 + index // self.period % 3)


@dataclasses.dataclass
class Stream(data.IterableDataset):
    """Its workers run out at different times."""

    samples: Samples

    def __iter__(self):
        worker = data.get_worker_info()
        return map(self.samples.__getitem__, range(len(self.samples) // (1 + 2 * worker.id if worker else 1)))


def boxed(samples):
    return Box(data.default_collate(samples), len(samples))


def uncollated(samples):
    return samples


shapes = st.sampled_from([[], [0], [3], [2, 0, 5], [4, 5], [40_000], [3, 90, 90]])
leaves = st.tuples(st.sampled_from(["tensor", "transposed", "array"]), st.sampled_from(DTYPES), shapes) | st.tuples(
    st.just("scalar"), st.sampled_from([int, float, bool, str, bytes, numpy.float32])
)
containers = st.sampled_from(["list", "tuple", "pair", dict, collections.OrderedDict])
plans = st.recursive(leaves, lambda inner: st.tuples(containers, st.lists(inner, min_size=1, max_size=3)), max_leaves=6)
options = st.fixed_dictionaries(
    {
        "batch_size": st.sampled_from([None, 1, 3, 5]),
        "num_workers": st.sampled_from([2, 1, 2, 0]),
        "collate_fn": st.sampled_from([None, None, boxed, uncollated]),
        "drop_last": st.booleans(),
        "shuffle": st.booleans(),
        "persistent_workers": st.booleans(),
        "pin_memory": st.booleans(),
    }
)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@settings(max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(plans, options, st.integers(1, 12), st.booleans(), st.sampled_from([None, None, "300KiB"]))
def test_random_samples_and_options(plan, options, length, is_stream, budget):
    options["persistent_workers"] &= options["num_workers"] > 0
    options["shuffle"] &= not is_stream
    if options["batch_size"] is None:
        options |= {"drop_last": False, "collate_fn": None}
    can_vary = not options["shuffle"] or options["collate_fn"] is uncollated
    samples = Samples(plan, length, (options["batch_size"] or 1) if can_vary else length)

    def epochs(kind, **more):
        generator = torch.Generator().manual_seed(1)
        loader = kind(Stream(samples) if is_stream else samples, generator=generator, **options, **more)
        return [list(loader) for _ in range(1 + options["persistent_workers"])]

    assert_same(epochs(DataLoader, memory_budget=budget), epochs(data.DataLoader))


EVERYTHING = Samples((dict, [("tensor", dtype, [length]) for dtype in DTYPES for length in (3, 40_000)]), 8, 2)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_start_method_and_dtype(method):
    loader = DataLoader(EVERYTHING, 2, num_workers=1, multiprocessing_context=method, collate_fn=boxed)
    assert_same(list(loader), list(data.DataLoader(EVERYTHING, 2, collate_fn=boxed)))
    assert (loader.stats().batches, loader.stats().fallbacks) == (4, 0)
    assert loader.stats().pool.memory.peak.live > 4_000_000


@dataclasses.dataclass
class Fresh(data.Dataset):
    """Each sample is new, and tells how many of the earlier ones' large parts the worker still has."""

    alive: list = dataclasses.field(default_factory=list)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        held = sum(each() is not None for each in self.alive)
        image, mask = torch.full((3, 90, 90), float(index)), numpy.full((200, 100), index, order="F")
        self.alive += [weakref.ref(image), weakref.ref(mask)]
        return image, {"masks": [mask], "name": str(index)}, held


@pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="this PyTorch does not count a storage's users")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_never_holds_a_batch_twice(method):
    samples = data.Subset(Fresh(), range(31, -1, -1))
    loader = DataLoader(samples, 16, num_workers=1, multiprocessing_context=method)
    ours, stock = list(loader), list(data.DataLoader(samples, 16, num_workers=1))
    assert_same([batch[:2] for batch in ours], [batch[:2] for batch in stock])
    assert [max(int(batch[2].max()) for batch in batches) for batches in (ours, stock)] == [2 * 3, 2 * 15]
    assert loader.stats().pool.memory.peak.live < 2.1 * (ours[0][0].nbytes + ours[0][1]["masks"][0].nbytes)


def outcome(kind, samples, batch_size=2):
    batches = iter(kind(samples, batch_size, num_workers=1))
    try:
        return list(batches)
    except (KeyError, RuntimeError, TypeError) as error:
        return type(error)
    finally:
        # Left to the garbage collector, this waits five seconds for the worker.
        batches._shutdown_workers()


class Awkward(data.Dataset):
    """Samples that cannot be moved into their batch, or not all of them."""

    def __init__(self, kind):
        self.kind, self.buffer, self.record, self.kept = kind, torch.zeros(40_000), {}, []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        new = torch.full((40_000,), float(index))
        match self.kind:
            case "one buffer":
                return self.buffer.copy_(new)[:]
            case "one array":
                return torch.from_numpy(self.buffer.copy_(new).numpy())
            case "one record":
                self.record["image"] = new
                return self.record
            case "changed later":
                self.kept = [each.add_(100) for each in self.kept] + [new] * (index % 2)
            case "twice":
                return new, new
            case "collates":
                return data.default_collate([new, new])
            case "stops" if index == 5:
                raise StopIteration
            case "fails" if index == 5:
                raise KeyError(index)
            case odd if index == 5:
                return {"shape": new[1:], "type": new.int(), "class": new.as_subclass(Image)}[odd]
        return new


@pytest.mark.parametrize(
    "kind",
    [
        *("one buffer", "one array", "one record", "changed later", "twice", "collates"),
        *("stops", "fails", "shape", "type", "class"),
    ],
)
def test_awkward_samples_give_the_stock_outcome(kind):
    assert_same(outcome(DataLoader, Awkward(kind), 8), outcome(data.DataLoader, Awkward(kind), 8))


def test_fresh_samples_arrive_when_the_budget_is_short():
    loader = DataLoader(Fresh(), 16, num_workers=1, memory_budget="2MiB")
    assert_same([batch[:2] for batch in loader], [batch[:2] for batch in data.DataLoader(Fresh(), 16)])
    assert loader.stats().fallbacks == 2


def test_a_forked_worker_does_not_collect_what_it_inherited():
    inherited = []
    loader = DataLoader([0], num_workers=1, collate_fn=lambda _: any(each is inherited for each in gc.get_objects()))
    assert list(loader) == [False] and any(each is inherited for each in gc.get_objects())


def test_rare_dtypes():
    samples = Samples(("list", [("tensor", dtype, [length]) for dtype in RARE_DTYPES for length in (3, 40_000)]), 4, 2)
    assert_same(list(DataLoader(samples, 2, num_workers=1)), list(data.DataLoader(samples, 2)))


def oddities(samples):
    whole = data.default_collate(samples)
    cycle = [whole]
    cycle.append(cycle)
    return {
        "aliases": (whole, whole, whole[:, 1:], whole.t()),
        "row": whole[1],
        "expanded": torch.arange(3).expand(50_000, 3),
        "sparse": whole.relu().to_sparse(),
        "subclass": data.default_collate([sample.as_subclass(Image) for sample in samples]),
        "parameter": torch.nn.Parameter(whole + 1),
        "leaf": (whole + 2).requires_grad_(),
        "arrays": [whole.numpy(), whole.numpy().T, whole.numpy()[:, ::2], numpy.frombuffer(bytes(2**17), "u1")],
        "text": ["word" * 50_000],
    }


def test_a_custom_function_may_return_anything():
    samples = list(torch.randn(8, 30_000))
    ours, stock = (list(kind(samples, 4, num_workers=1, collate_fn=oddities)) for kind in (DataLoader, data.DataLoader))
    assert_same(ours, stock)
    whole, same, shifted, _ = ours[0]["aliases"]
    assert same is whole and shifted.data_ptr() == whole.data_ptr() + 4


def test_mixed_dtypes_and_errors_are_as_in_stock_workers():
    for length in 3, 50_000:
        ones = torch.ones(length)
        for samples in [ones, ones.double()], [ones.int(), ones], [ones, ones[1:]], [Box(ones, 1)], [ones.to_sparse()]:
            assert_same(outcome(DataLoader, samples), outcome(data.DataLoader, samples))


class Keeper:
    """Keeps the first batch, and returns it again with every later one."""

    first = None

    def __call__(self, samples):
        batch = data.default_collate(samples)
        self.first = batch if self.first is None else self.first
        return batch, self.first


@pytest.mark.parametrize("budget", [None, "600KiB"])
def test_a_tensor_that_the_worker_keeps_is_not_recycled(budget):
    samples = [torch.full((100_000,), index) for index in range(20)]
    loader = DataLoader(
        [sample.float() for sample in samples], num_workers=1, collate_fn=Keeper(), memory_budget=budget
    )
    for index, (batch, first) in enumerate(loader):
        assert (batch == index).all() and (first == 0).all()


def test_an_array_that_the_worker_keeps_arrives_when_the_pool_is_full():
    kept = []

    def keep(samples):
        kept.append(data.default_collate(samples).numpy())
        return kept[-1]

    loader = DataLoader([torch.ones(100_000)], num_workers=1, collate_fn=keep, memory_budget="600KiB")
    assert_same(list(loader), [numpy.ones((1, 100_000), "f4")])
    assert loader.stats().fallbacks == 1


def descriptors_and_segments(samples):
    batch = {"stacked": data.default_collate(samples), "joined": torch.cat(samples), "small": torch.ones(2)}
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return batch, len(links), sum("/dev/shm/torch" in link for link in links)


def test_no_shared_segment_and_no_descriptor_is_made_for_a_batch():
    loader = DataLoader([torch.ones(50_000)] * 40, 2, num_workers=1, collate_fn=descriptors_and_segments)
    batches, descriptors, segments = zip(*loader, strict=True)
    assert not any(tensor.is_shared() for batch in batches for tensor in batch.values())
    assert len(set(descriptors)) == len(set(segments)) == 1


def test_collate_outside_a_worker_is_its_function():
    keeper = Keeper()
    collate = Collate(keeper, memory_budget="1GiB")
    assert_same(collate([1, 2]), (torch.tensor([1, 2]),) * 2)
    assert collate.first is keeper.first
    collate.first = "set from outside"
    assert keeper.first == "set from outside"
    for twin in pickle.loads(pickle.dumps(collate)), copy.deepcopy(collate):
        assert twin([3])[1] == keeper.first and twin.stats().batches == 0


def test_a_wrapped_function_looks_like_itself():
    keeper = Keeper()
    keeper.stats = "the function's own"
    loader = DataLoader([1], num_workers=1, collate_fn=keeper)
    for collate in loader.collate_fn, copy.copy(loader.collate_fn), pickle.loads(pickle.dumps(loader.collate_fn)):
        assert isinstance(collate, Keeper) and isinstance(collate, Collate)
        assert (collate.__doc__, vars(collate), collate.stats) == (keeper.__doc__, vars(keeper), keeper.stats)
    assert loader.stats().batches == 0
    collate = Collate(boxed)
    assert collate == boxed and collate in {boxed} and inspect.signature(collate) == inspect.signature(boxed)
    assert (collate.__name__, collate.__module__) == (boxed.__name__, boxed.__module__)
    assert Collate(max)([1, -2], key=abs) == -2


class Scaled(Collate):
    offset = 100

    def __init__(self, factor):
        self.factor, self.offset = factor, 0
        super().__init__()

    def __call__(self, samples):
        return super().__call__([sample * self.factor + self.offset for sample in samples])


def test_a_subclass_keeps_its_attributes_to_itself():
    double, triple = Scaled(2), pickle.loads(pickle.dumps(Scaled(3)))
    assert (double([1]), triple([1])) == (2, 3) and not hasattr(data.default_collate, "factor")
    loader = DataLoader([torch.ones(50_000)], num_workers=1, collate_fn=triple, memory_budget="1GiB")
    assert_same(list(loader), [torch.full((1, 50_000), 3.0)])
    assert loader.stats().batches == 1


@pytest.mark.parametrize("num_workers", [0, 1])
def test_without_a_batch_size_samples_are_not_stacked(num_workers):
    samples = [(torch.zeros(8, 9000), torch.ones(8, 9000)), [numpy.zeros(3), numpy.ones(3)]]
    loader = data.DataLoader(samples, None, num_workers=num_workers, collate_fn=Collate())
    assert_same(list(loader), list(data.DataLoader(samples, None)))


def call(function, samples):
    return function(samples)


def test_a_collate_is_found_inside_another_function():
    collate = Collate()
    for outer in functools.partial(call, collate), lambda samples: collate(samples):
        assert_same(list(data.DataLoader([1], num_workers=1, collate_fn=outer)), [torch.tensor([1])])
    assert collate.stats().batches == 2


def load_without_a_private_name():
    import importlib
    import sys

    del data._utils.collate.collate_tensor_fn
    for name in [name for name in sys.modules if name.startswith("millpond.torch")]:
        del sys.modules[name]
    loader = importlib.import_module("millpond.torch").DataLoader([torch.ones(50_000)], num_workers=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(batch.is_shared() and batch.all() for _ in range(3) for batch in loader)
    assert ["collate_tensor_fn" in str(each.message) for each in caught if "millpond" in str(each.message)] == [True]


def test_without_a_private_name_batches_travel_the_stock_way():
    apart(load_without_a_private_name)


def test_a_function_may_be_put_around_the_loaders_own():
    loader = DataLoader([torch.ones(50_000)] * 2, num_workers=1)
    inner = loader.collate_fn
    loader.collate_fn = lambda samples: inner(samples)[0] * 2
    assert_same(list(loader), [torch.full((50_000,), 2.0)] * 2)
    assert loader.stats().batches == 2
    with pytest.raises(TypeError, match=r"Collate\(function\)"):
        list(data.DataLoader([1], num_workers=1, collate_fn=lambda samples: inner(samples)[0]))


def test_bad_settings_fail_at_once():
    with pytest.raises(ValueError, match="memory_budget.*'2 heaps'"):
        DataLoader([1], memory_budget="2 heaps")
    with pytest.raises(TypeError, match="collate_fn"):
        Collate("2GiB")
    with pytest.raises(TypeError, match="no_such"):
        DataLoader([1], no_such=1)
