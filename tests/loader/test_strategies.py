from __future__ import annotations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from ipubench.loader import DataLoader, FixedSize, LengthBudget
from tests.loader.samples import WIDE, Numbered, Sharded, every_mode, indices, lists


@settings(max_examples=100)
@given(st.lists(st.integers(0, 12), max_size=40), st.integers(1, 20), st.booleans())
def test_batches_are_within_the_budget_and_as_full_as_can_be(lengths, budget, padded):
    def cost(batch):
        return max(map(len, batch)) * len(batch) if padded else sum(map(len, batch))

    samples = [[number] * length for number, length in enumerate(lengths)]
    batches = list(
        DataLoader(samples, batch_strategy=LengthBudget(budget, padded=padded), collate_batches=False)
    )
    assert [sample for batch in batches for sample in batch] == samples
    assert all(cost(batch) <= budget or len(batch) == 1 for batch in batches)
    assert all(cost([*batch, following[0]]) > budget for batch, following in zip(batches, batches[1:]))


@every_mode
def test_a_budget_gives_the_same_batches_with_any_workers(mode):
    strategy = LengthBudget(7 * WIDE, lambda sample: len(sample[1]))
    loader = DataLoader(Numbered(40), batch_strategy=strategy, **mode)
    next(iter(loader))  # an abandoned pass leaves nothing in the strategy
    iterator = iter(loader)
    assert [indices(batch) for batch in iterator] == [list(range(n, min(n + 7, 40))) for n in range(0, 40, 7)]
    assert iterator.progress() == (40, 40)
    with pytest.raises(TypeError, match="depends on the samples"):
        len(loader)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, 0), lambda x: {"frames": x, "label": 0}])
def test_the_default_length_is_that_of_the_first_field(wrap):
    samples = [wrap(torch.ones(length)) for length in (3, 4, 5, 1)]
    assert list(DataLoader(samples, batch_strategy=LengthBudget(7), collate_fn=len)) == [2, 2]


def test_drop_last_drops_what_would_be_flushed():
    samples = [torch.ones(length) for length in (3, 4, 5, 1)]
    loader = DataLoader(samples, batch_strategy=LengthBudget(7), collate_fn=pad_sequence, drop_last=True)
    assert [batch.shape for batch in loader] == [(4, 2)]


def test_fixed_size():
    loader = DataLoader(range(5), batch_strategy=FixedSize(2))
    assert (lists(loader), len(loader)) == ([[0, 1], [2, 3], [4]], 3)
    strategy = FixedSize(2)
    assert list(map(strategy.add, "abc")) == [None, ["a", "b"], None]
    assert (strategy.flush(), strategy.flush()) == (["c"], None)


def test_a_users_strategy_may_reorder_and_flush_several_batches():
    class ByParity:
        def __init__(self):
            self.buckets = {}

        def add(self, sample):
            self.buckets.setdefault(sample % 2, []).append(sample)
            return self.buckets.pop(sample % 2) if len(self.buckets[sample % 2]) == 3 else None

        def flush(self):
            return self.buckets.popitem()[1] if self.buckets else None

    assert lists(DataLoader(Sharded(9), batch_strategy=ByParity())) == [[0, 2, 4], [1, 3, 5], [7], [6, 8]]


def test_bad_strategies():
    with pytest.raises(ValueError, match="budget"):
        LengthBudget(0)
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader(range(4), 2, batch_strategy=FixedSize(2))
    with pytest.raises(TypeError, match="add and flush"):
        DataLoader(range(4), batch_strategy=4)


def test_ranks_are_warned_that_their_steps_may_differ():
    with pytest.warns(UserWarning, match="different numbers of batches"):
        DataLoader(range(4), batch_strategy=LengthBudget(2), dp_world_size=2)
