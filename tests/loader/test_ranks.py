"""Ranks, epochs and random streams."""

from __future__ import annotations

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, RandomSampler

from ipubench.loader import DataLoader, LengthBudget
from tests.loader.samples import Draws, Sharded, every_mode, lists


def flat(loader):
    return [value for batch in lists(loader) for value in batch]


@settings(max_examples=100)
@given(
    st.integers(0, 30), st.integers(1, 7), st.integers(1, 5), st.booleans(), st.booleans(), st.integers(0, 99)
)
def test_order_and_padding_equal_distributed_samplers(length, world, size, shuffle, drop_last, seed):
    for rank in range(world):
        ranks = {"drop_last": drop_last, "dp_rank": rank, "dp_world_size": world}
        loader = DataLoader(range(length), size, shuffle, seed=seed, **ranks)
        sampler = DistributedSampler(range(length), world, rank, shuffle, seed)
        theirs = torch.utils.data.DataLoader(range(length), size, sampler=sampler, drop_last=drop_last)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert lists(loader) == lists(theirs)
        assert len(loader) == len(theirs)
        if not shuffle:
            for other in (
                DataLoader(Sharded(length), size, **ranks),
                DataLoader(range(length), size, sampler=range(length), **ranks),
            ):
                assert (lists(other), len(other)) == (lists(theirs), len(theirs))


def test_the_defaults_for_ranks_are_seed_42_and_no_shuffle():
    ranks = {"dp_rank": 1, "dp_world_size": 2}
    assert flat(DataLoader(range(5), **ranks)) == [1, 3, 0]
    assert flat(DataLoader(range(50), shuffle=True, **ranks)) == list(
        DistributedSampler(range(50), 2, 1, seed=42)
    )


@pytest.mark.parametrize(
    ("rank", "world"),
    [(True, 2), (0, True), (0.0, 2), (0, 2.0), ("0", 2), (None, 2), (-1, 2), (2, 2), (0, 0)],
)
def test_bad_ranks(rank, world):
    with pytest.raises(ValueError, match=r"dp_(rank|world_size)"):
        DataLoader(range(4), dp_rank=rank, dp_world_size=world)


def test_ranks_share_a_random_sampler_a_batch_sampler_and_a_stream_with_workers():
    def both(dataset, **settings):
        return [flat(DataLoader(dataset, dp_rank=rank, dp_world_size=2, **settings)) for rank in range(2)]

    first, second = both(range(20), sampler=RandomSampler(range(20)))
    assert sorted(first + second) == list(range(20))
    assert both(range(9), batch_sampler=[[0, 1], [2], [3, 4]]) == [[0, 1, 3, 4], [2, 0, 1]]
    first, second = both(Sharded(11), num_workers=2)
    assert len(first) == len(second) and set(first + second) == set(range(11))


def test_the_data_is_never_split_twice():
    with pytest.raises(ValueError, match="twice"):
        DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 0), dp_world_size=2)


def test_three_epochs_with_persistent_workers_and_no_set_epoch():
    settings = {"shuffle": True, "num_workers": 2, "persistent_workers": True, "dp_world_size": 2}
    ranks = [DataLoader(range(40), 4, dp_rank=rank, **settings) for rank in range(2)]
    epochs = [flat(ranks[0]) + flat(ranks[1]) for _ in range(3)]
    assert all(sorted(epoch) == list(range(40)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    ranks[0].set_epoch(1)
    assert flat(ranks[0]) == flat(ranks[0]) == epochs[1][:20]


class Epochal(list):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class EpochalStream(Sharded):
    def set_epoch(self, epoch):
        self.current = epoch

    def __iter__(self):
        return (self.current for _ in super().__iter__())


@every_mode
@pytest.mark.parametrize("make", [lambda: Epochal(range(6)), lambda: EpochalStream(6)])
def test_the_epoch_reaches_the_dataset_inside_workers(mode, make):
    loader = DataLoader(make(), persistent_workers=True, **mode)
    assert [flat(loader) for _ in range(2)] == [[0] * 6, [1] * 6]
    loader.set_epoch(7)
    assert flat(loader) == flat(loader) == [7] * 6


def test_an_epoch_set_on_the_sampler_or_dataset_itself_is_respected():
    sampler, dataset = DistributedSampler(range(20), 2, 0), Epochal(range(2))
    by_sampler = DataLoader(range(20), sampler=sampler)
    by_dataset = DataLoader(dataset, num_workers=1, persistent_workers=True)
    for epoch in (5, 6, 6):
        sampler.set_epoch(epoch)
        dataset.set_epoch(epoch)
        expected = list(sampler)
        assert flat(by_sampler) == expected
        assert flat(by_dataset) == [epoch, epoch]


def draws(seed=3, **settings):
    """Two epochs on each of two ranks."""
    ranks = [
        DataLoader(Draws(), collate_fn=list, seed=seed, dp_rank=rank, dp_world_size=2, **settings)
        for rank in range(2)
    ]
    return [value for loader in ranks * 2 for batch in loader for sample in batch for value in sample]


@pytest.mark.filterwarnings("ignore:under a batch_strategy")
@pytest.mark.parametrize("batching", [{"batch_size": 2}, {"batch_strategy": LengthBudget(2, lambda _: 1)}])
def test_streams_differ_and_repeat_with_any_process_workers(batching):
    values = draws(**batching)
    assert len(set(values)) == len(values) == 2 * 12 * 5
    assert (
        values
        == draws(num_workers=1, **batching)
        == draws(num_workers=3, persistent_workers=True, **batching)
    )
    assert not set(values) & set(draws(seed=4, **batching))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_callers_random_state_is_untouched(workers):
    def callers_draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        # Every other normal draw leaves a spare deviate behind, which is part of the state.
        return [Draws()[0] for _ in between], Draws()[0], torch.initial_seed()

    loader = DataLoader(Draws(), 2, shuffle=True, seed=5, num_workers=workers)
    assert callers_draws(loader) == callers_draws(range(6))


def test_without_a_seed_workers_still_differ():
    loader = DataLoader(Draws(), None, num_workers=2)
    values = [value for _ in range(2) for sample in loader for value in sample]
    assert len(set(values)) == len(values)


@given(st.lists(st.sampled_from(["normal", "uniform", "nothing"]), max_size=12))
def test_the_callers_numpy_stream_is_untouched_whatever_it_draws_between_batches(draws):
    def stream(batches):
        np.random.seed(0)
        draw = {"normal": np.random.standard_normal, "uniform": np.random.random, "nothing": float}
        return [draw[name]() for name, _ in zip(draws, batches)]

    loader = DataLoader(range(12), seed=0, collate_fn=lambda _: np.random.standard_normal())
    assert stream(loader) == stream(range(12))
