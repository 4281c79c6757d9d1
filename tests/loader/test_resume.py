from __future__ import annotations

import itertools
import json
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import RandomSampler

from ipubench.loader import DataLoader, LengthBudget
from tests.loader.samples import Draws, Numbered, Sharded, lists, order

KINDS = {
    "seeded": lambda **more: DataLoader(range(14), 4, shuffle=True, seed=1, **more),
    "ranks": lambda **more: DataLoader(range(27), 4, shuffle=True, dp_rank=1, dp_world_size=2, **more),
    "draws": lambda **more: DataLoader(Draws(), 3, seed=1, collate_fn=torch.tensor, **more),
    "generator": lambda **more: DataLoader(
        range(14), 4, True, generator=torch.Generator().manual_seed(1), **more
    ),
    "sampler": lambda **more: DataLoader(range(14), 4, sampler=RandomSampler(range(14)), seed=1, **more),
    "strategy": lambda **more: DataLoader(
        range(20), shuffle=True, seed=1, batch_strategy=LengthBudget(60, int), **more
    ),
}


def take(loader, count):
    return lists(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), count))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("make", KINDS.values(), ids=list(KINDS))
def test_every_position_over_epoch_ends(make):
    whole = take(make(), 13)
    for position in range(10):
        first, second, third = make(), make(), make()
        head = take(first, position)
        second.load_state_dict(saved(first))
        assert saved(second) == saved(first)
        middle = take(second, 1)
        third.load_state_dict(saved(second))
        assert head + middle + take(third, 12 - position) == whole


@pytest.mark.parametrize("make", KINDS.values(), ids=list(KINDS))
def test_a_full_prefetch_queue_and_another_worker_count(make):
    first, second = make(num_workers=3), make(num_workers=2, persistent_workers=True)
    iterator = iter(first)
    head = [next(iterator).tolist()]
    time.sleep(0.05)
    second.load_state_dict(saved(first))
    assert head + take(second, 8) == take(make(), 9)


def test_after_a_finished_loop_the_next_epoch_follows():
    first, second = KINDS["generator"](), KINDS["generator"]()
    list(first)
    second.load_state_dict(saved(first))
    assert lists(second) == lists(first)


def test_set_epoch_keeps_a_loaded_position_in_that_epoch_only():
    first = KINDS["seeded"]()
    first.set_epoch(3)
    epoch = lists(first)
    take(first, 1)
    same, other, reset = (KINDS["seeded"]() for _ in range(3))
    for loader in same, other, reset:
        loader.load_state_dict(saved(first))
    same.set_epoch(3)
    other.set_epoch(4)
    reset.reset()
    assert iter(same).progress() == (4, 14)
    same.load_state_dict(saved(first))
    assert (lists(same), lists(same), lists(reset)) == (epoch[1:], epoch, epoch)
    assert len(lists(other)) == 4


def test_an_unseeded_shuffle_finishes_its_epoch_and_spares_the_global_generator():
    first, second = (DataLoader(range(30), 4, shuffle=True) for _ in range(2))
    iterator = iter(first)
    next(iterator)
    second.load_state_dict(saved(first))
    before = torch.get_rng_state()
    assert lists(second) == lists(iterator)
    assert torch.equal(torch.get_rng_state(), before)


def test_consumed_samples_are_not_loaded_again_but_a_failed_batch_is():
    first = DataLoader(Numbered(8, trouble={3: lambda: 1 / 0}), 2)
    with pytest.raises(ZeroDivisionError):
        list(first)
    second = DataLoader(Numbered(8, trouble={0: lambda: 1 / 0}), 2)
    second.load_state_dict(saved(first))
    assert order(second) == [2, 3, 4, 5, 6, 7]


def test_an_iterable_dataset_needs_the_same_workers():
    first, second = (DataLoader(Sharded(15), 2, num_workers=2) for _ in range(2))
    head = take(first, 3)
    state = saved(first)
    second.load_state_dict(state)
    assert head + lists(second) == lists(first)
    with pytest.raises(ValueError, match="iterable_workers was 2 and is now 3"):
        DataLoader(Sharded(15), 2, num_workers=3).load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": range(15)}, "dataset_length was 14 and is now 15"),
        ({"batch_size": 5}, "batch_size was 4 and is now 5"),
        ({"seed": 2}, "seed was 1 and is now 2"),
        ({"dp_world_size": 2}, "dp_world_size was 1 and is now 2"),
    ],
)
def test_state_from_another_loader_is_refused(change, message):
    loader = DataLoader(**{"dataset": range(14), "batch_size": 4, "shuffle": True, "seed": 1, **change})
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(saved(KINDS["seeded"]()))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "version 2"), ({"batches": -1}, "batches"), ({"generator": "AAAA"}, "damaged")],
)
def test_damaged_state_is_refused(change, message):
    loader = KINDS["seeded"]()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**saved(loader), **change})
    with pytest.raises(ValueError, match="not a DataLoader state"):
        loader.load_state_dict({})


def test_state_of_version_1_still_opens():
    loader = KINDS["seeded"]()
    loader.load_state_dict(json.loads((Path(__file__).parent / "state_v1.json").read_text()))
    assert take(loader, 5) == take(KINDS["seeded"](), 11)[6:]
