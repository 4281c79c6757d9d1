from __future__ import annotations

import collections
import ctypes

import pytest
import torch

from ipubench.loader import DataLoader, DataLoaderBuilder
from ipubench.loader.device import DevicePlacement, Transfer
from tests.loader.samples import Numbered, every_mode, indices, order

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class LateCopy:
    """A copy that, like a GPU's, knows only an address, and reads it at the last moment it may."""

    def __init__(self, source):
        self.address, self.result, self.done = source.data_ptr(), torch.empty_like(source), False

    def synchronize(self):
        if not self.done:
            ctypes.memmove(self.result.data_ptr(), self.address, self.result.numpy().nbytes)
            self.done = True


@pytest.fixture
def copies(monkeypatch):
    """Sends batches through the transfer stage, with copies that finish only when waited for."""
    started = []

    class Copier:
        def start(self, data):
            started.append(LateCopy(data[1]))
            return [data[0], started[-1].result], started[-1]

        def wait_for_copy(self, data, done):
            pass

    monkeypatch.setattr(
        DevicePlacement, "attach", lambda self, batches: Transfer(batches, Copier(), self.look_ahead)
    )
    return started


@every_mode
def test_a_buffer_waits_for_its_copy(mode, copies):
    batches = list(DataLoader(Numbered(60), 2, target_device="meta", **mode))
    assert len({copy.address for copy in copies}) < len(copies)
    assert order(batches) == list(range(60))


@pytest.mark.parametrize(("prefetch", "started"), [(None, 2), (0, 1)])
def test_the_next_copy_runs_during_compute_and_a_break_waits_for_it(copies, prefetch, started):
    iterator = iter(DataLoader(Numbered(60), 2, target_device="meta", prefetch_factor=prefetch))
    next(iterator)
    assert iterator.progress().items_processed == 2
    assert len(copies) == started and not copies[-1].done
    del iterator
    assert copies[-1].done


def test_looking_ahead_does_not_bring_an_error_forward(copies):
    iterator = iter(DataLoader(Numbered(3, trouble={1: lambda: 1 / 0}), target_device="meta"))
    assert indices(next(iterator)) == [0]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert order(list(iterator)) == [2]


def test_every_tensor_of_a_nested_batch_is_moved():
    pair = collections.namedtuple("pair", "x name")
    (batch,) = DataLoader([{"a": [pair(torch.ones(2), "n")], "b": 1}], target_device="meta")
    assert batch["a"][0].x.is_meta and batch["b"].is_meta
    assert batch["a"][0].name == ("n",)


@pytest.mark.parametrize("device", ["cuda:99", 99, "xla"])
def test_a_missing_device_is_a_clear_error(device):
    with pytest.raises(RuntimeError, match=r"target_device .* is not available"):
        DataLoader([0], target_device=device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_pin_memory_without_cuda_warns_and_loads():
    with pytest.warns(UserWarning, match="pin_memory has no effect"):
        assert order(DataLoader(Numbered(3), pin_memory=True)) == [0, 1, 2]


@needs_cuda
@every_mode
def test_batches_reach_a_busy_gpu_intact(mode):
    sums = []
    for _, data in DataLoader(Numbered(200), 4, target_device="cuda", **mode):
        torch.cuda._sleep(1_000_000)
        sums.append(data.mean(1))
    assert torch.cat(sums).tolist() == list(range(200))


@needs_cuda
def test_gpu_direct():
    batches = list(DataLoaderBuilder(Numbered(50)).batch_size(4).target_device(0).gpu_direct().build())
    assert all(data.is_cuda for _, data in batches)
    assert order([field.cpu() for field in batch] for batch in batches) == list(range(50))


@needs_cuda
@every_mode
def test_the_users_own_asynchronous_copies_of_pinned_batches(mode):
    moved = []
    for _, data in DataLoader(Numbered(200), 4, pin_memory=True, **mode):
        assert data.is_pinned()
        torch.cuda._sleep(1_000_000)
        moved.append(data.cuda(non_blocking=True))
    assert torch.cat(moved)[:, -1].tolist() == list(range(200))
