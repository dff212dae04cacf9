"""When a loader's memory is reused, and when it comes back."""

import io
import itertools
import multiprocessing
import os
import signal
import time

import pytest
import torch
from support import MIB, apart, count, eventually, resident
from torch.utils import data

from millpond.torch import Collate, DataLoader

# OpenMP's threads hang a forked child.
torch.set_num_threads(1)
pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")
# A loader that pins has another kind of pool, even where there is no GPU.
pinned_or_not = pytest.mark.parametrize("pin_memory", [False, True])


class Images(data.Dataset):
    """Each is full of its label, and has 1 MiB unless they vary."""

    def __init__(self, length, varies=False, fatal=None):
        self.length, self.varies, self.fatal = length, varies, fatal

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.full((MIB // 4 + self.varies * (index * 7919 % 13) * 30_000,), float(index)), index


def check(batch):
    images, labels = batch
    assert (images == labels[:, None]).all()


def usage(loader):
    return loader.stats().pool.memory.current


@pinned_or_not
def test_the_pool_is_recycled(pin_memory):
    loader = DataLoader(Images(200), 2, num_workers=2, pin_memory=pin_memory)
    for batch in loader:
        check(batch)
    stats = loader.stats()
    assert (stats.batches, stats.fallbacks) == (100, 0)
    assert stats.pool.misses < 12 and stats.pool.memory.peak.committed < 24 * MIB


@pinned_or_not
@pytest.mark.parametrize("budget", [None, 8 * MIB, 1])
def test_keeping_every_batch_gives_no_hang_and_no_wrong_data(budget, pin_memory):
    loader = DataLoader(Images(40, varies=True), num_workers=2, memory_budget=budget, pin_memory=pin_memory)
    kept = [(images[:, 5:], labels) for index, (images, labels) in enumerate(loader) if index % 3]
    for batch in kept:
        check(batch)
    stats = loader.stats()
    assert stats.batches == 40 and (stats.fallbacks > 15 if budget else stats.fallbacks == 0)
    assert stats.pool.memory.peak.committed <= (budget or 2**30)


def with_a_column(samples):
    images, labels = data.default_collate(samples)
    return images, labels, images[:, 0]


def test_small_tensors_keep_no_large_ones():
    loader = DataLoader(Images(60), 2, num_workers=2, memory_budget="16MiB", collate_fn=with_a_column)
    labels, columns = zip(*[batch[1:] for batch in loader], strict=True)
    assert torch.cat(labels).tolist() == torch.cat(columns).tolist() == list(range(60))
    assert loader.stats().fallbacks == usage(loader).live == 0


def test_a_slice_of_the_data_set_travels_alone():
    loader = DataLoader(data.TensorDataset(torch.rand(40, 2**16)), None, num_workers=1)
    for (row,), (expected,) in zip(loader, loader.dataset, strict=True):
        assert torch.equal(row, expected)
    torch.save(row, file := io.BytesIO())
    assert file.tell() < 2**19 and loader.stats().pool.memory.peak.live < 8 * MIB


def test_a_batch_outlives_its_loader():
    view = next(iter(DataLoader(Images(9), 3, num_workers=1)))[0][2].numpy()
    for batch in DataLoader(Images(30), 3, num_workers=1):
        check(batch)
    assert (view == 2).all()


def check_later(batch, go):
    go.wait()
    check(batch)


def test_a_forked_child_keeps_the_batch_that_it_inherited():
    context, loader = multiprocessing.get_context("fork"), DataLoader(Images(40), num_workers=1)
    batches, go = iter(loader), context.Event()
    child = context.Process(target=check_later, args=(next(batches), go))
    child.start()
    for batch in batches:
        check(batch)
    del batch
    go.set()
    child.join()
    assert child.exitcode == 0
    eventually(lambda: usage(loader).live + usage(loader).cached == 0)


def test_a_batch_can_be_sent_on_and_its_arrays_stay():
    queue, views = multiprocessing.get_context("fork").SimpleQueue(), []
    for batch in DataLoader(Images(12), num_workers=1):
        views.append([tensor.numpy() for tensor in batch])
        queue.put(batch)
    for index, view in enumerate(views):
        check(queue.get())
        check(view)
        assert view[1] == index


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_leaving_an_epoch_early_loses_no_memory(persistent_workers):
    collate = Collate(memory_budget="12MiB")
    loader = data.DataLoader(Images(50), num_workers=2, collate_fn=collate, persistent_workers=persistent_workers)
    for _ in range(6):
        for _ in map(check, itertools.islice(loader, 3)):
            time.sleep(0.01)
    assert collate.stats().fallbacks == 0
    del loader
    eventually(lambda: usage(collate).live == 0)


def test_two_epochs_at_once_share_the_pool():
    loader = DataLoader(Images(20), num_workers=1)
    first, second = iter(loader), iter(loader)
    check(next(first))
    check(next(second))
    del first
    assert len([check(batch) for batch in second]) == 19


def a_worker_dies():
    for fatal, pause in (0, 0), (9, 0), (9, 0.05):
        loader = DataLoader(Images(40, fatal=fatal), num_workers=2, prefetch_factor=4)
        with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid.* (exited unexpectedly|killed by signal)"):
            for _ in map(check, loader):
                time.sleep(pause)
        eventually(lambda loader=loader: usage(loader).live == 0)


def test_a_dead_worker_gives_the_usual_error_and_its_memory():
    apart(a_worker_dies)


def run_as_a_rank(loader):
    for batch in loader:
        check(batch)
    assert (loader.stats().batches, loader.stats().fallbacks) == (6, 0)


def test_a_forked_rank_gets_its_own_pool():
    loader = DataLoader(Images(6), num_workers=1)
    rank = multiprocessing.get_context("fork").Process(target=run_as_a_rank, args=(loader,))
    rank.start()
    rank.join()
    assert rank.exitcode == 0 and loader.stats().batches == 0


def stay_flat(epochs, loaders):
    def figures(repeat, times):
        for _ in range(times):
            repeat()
        time.sleep(0.3)
        return resident(), count("fd"), count("task")

    def epoch():
        assert len([check(batch) for batch in lasting]) == 12

    def open_and_drop():
        check(next(iter(DataLoader(Images(6), num_workers=1))))

    lasting = DataLoader(Images(12), num_workers=2)
    for repeat, times in (epoch, epochs), (open_and_drop, loaders):
        early, late = figures(repeat, 3), figures(repeat, times)
        assert late[0] < early[0] + 10 * MIB and late[1:] == early[1:], (early, late)
        lasting = None


def test_epochs_and_loaders_leave_memory_descriptors_and_threads_flat():
    apart(stay_flat, 20, 200)


def many_loaders():
    before = count("fd"), count("task")
    loaders = [DataLoader(Images(2), num_workers=1) for _ in range(20)]
    loaders += [data.DataLoader(Images(2), num_workers=1, collate_fn=Collate()) for _ in range(20)]
    assert len(list(data.DataLoader(Images(2), num_workers=1))) == 2
    assert all(loader.collate_fn.stats().pool.misses == 0 for loader in loaders)
    eventually(lambda: count("fd") <= before[0] + 2 and count("task") <= before[1] + 1)
    unfinished = iter(loaders[0])
    for loader in [*loaders[1:], loaders[1]]:
        assert len(list(map(check, loader))) == 2
    assert len(list(map(check, unfinished))) == 2 and loaders[1].stats().batches == 4
    eventually(lambda: count("fd") < before[0] + 60 and count("task") < before[1] + 30)


def test_only_the_loaders_in_use_have_pools():
    apart(many_loaders)
