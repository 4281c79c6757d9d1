import itertools
import math
import random

import pytest

from ipubench.backends.protocol import StepOutcome
from ipubench.jobs import planted
from ipubench.jobs.config.loop import timed_steps
from ipubench.results.head_start import had_head_start
from ipubench.results.rank import RankRecord, Step
from ipubench.results.statistics import rate_interval
from ipubench.results.window import timing


class Bench:
    """A fake clock, with a loader and an asynchronous device that spend its time."""

    def __init__(self, batches, load=lambda batch: 0, compute=lambda batch: 0):
        self.now = self._idle_at = 0.0
        self._batches, self._load, self._compute = batches, load, compute

    def _loaded(self):
        for batch in self._batches:
            self.now += self._load(batch)
            yield batch

    def step(self, batch):
        self._idle_at = max(self.now, self._idle_at) + self._compute(batch)

    def finish(self):
        self.now = max(self.now, self._idle_at)
        return StepOutcome(1.0, 1, 0)

    def figures(self):
        steps = timed_steps(self._loaded(), self, len, lambda: self.now)
        return dict(timing([RankRecord("host", list(itertools.islice(steps, len(self._batches))))]))


def test_the_rate_is_not_a_mean_of_rates():
    assert Bench([[1] * 10, [9] * 10], compute=lambda batch: batch[0]).figures()["samples_per_sec"] == 2.0


def test_a_slow_loader_shows_in_the_headline():
    found = Bench([[0] * 10] * 4, load=lambda _: 0.05).figures()
    assert (found["samples_per_sec"], found["loader_wait_fraction"]) == pytest.approx((200, 1))


def test_an_asynchronous_device_is_charged_its_own_time():
    found = Bench([[0] * 10] * 4, compute=lambda _: 0.05).figures()
    assert (found["samples_per_sec"], found["loader_wait_fraction"]) == pytest.approx((200, 0))


@pytest.mark.parametrize("sizes", [[4] * 8, [32], [32, 5]])
def test_samples_are_counted_as_consumed(sizes):
    found = Bench([[0] * size for size in sizes], compute=lambda batch: len(batch) / 100).figures()
    assert (found["samples"], found["samples_per_sec"]) == pytest.approx((sum(sizes), 100))


def test_all_samples_over_the_slowest_instance():
    waiting = RankRecord("a", [Step(10, 1.9, 0, 1.0, 1, 0, 1.0)] * 2)
    late = RankRecord("b", [Step(10, 2.0, 0.5, 3.0, 1, 0, 0.0)] * 2)
    found = dict(timing([waiting, late]))
    assert (found["samples_per_sec"], found["losses"], found["straggler"]) == (10, [2, 2], 1)
    assert timing([late, late]).straggler is None


@pytest.mark.parametrize(
    ("waits", "workers", "first_batch", "is_head_start"),
    [
        pytest.param([0, 0, 0, 100, 100, 100], 1, 100, True, id="a queue that drains"),
        pytest.param([4, 0, 0, 100, 100, 100], 1, 100, True, id="the same after jitter"),
        pytest.param([0, 0, 0, 0, 0, 100], 1, 100, True, id="a queue that only just drains"),
        pytest.param([100] * 6, 1, 100, False, id="a slow loader from the start"),
        pytest.param([0, 0, 0, 400, 0, 0, 0, 400], 4, 400, False, id="bursts from four workers"),
        pytest.param([0, 0, 0, 0, 0, 300], 1, 2, False, id="a stall of the machine"),
        pytest.param([0, 300, 0], 1, 300, False, id="workers that start anew each epoch"),
    ],
)
def test_a_head_start_is_told_from_other_waits(waits, workers, first_batch, is_head_start):
    steps = [Step(1, (wait + 1) / 1000, wait / 1000, None, 0, 0, 0) for wait in waits]
    assert had_head_start(steps, workers, 3, first_batch / 1000) == is_head_start


def test_the_interval_holds_for_correlated_steps():
    draw, covered = random.Random(0), 0
    for _ in range(300):
        drift = itertools.accumulate(range(300), lambda level, _: 0.7 * level + draw.gauss(0, 0.05))
        seconds = [1 + level for level in drift]
        low, high = rate_interval(len(seconds) / math.fsum(seconds), seconds)
        covered += low < 1 < high
    assert 0.9 < covered / 300 < 0.99


def test_the_planted_slowdown_wastes_its_share_of_batches():
    assert len(list(planted.wasteful(iter(range(1000)), 0.1))) == 900
