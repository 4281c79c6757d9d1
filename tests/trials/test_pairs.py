"""How pairs spend a gate's time, on trials whose steps only move a clock."""

import contextlib
from types import SimpleNamespace

import pytest

from ipubench.analysis.evidence import until_clear
from ipubench.jobs.trial import Observed, OutOfTime, Trial, TrialInfo, Turn
from ipubench.trials import loop, pairs


class Simulated(Trial):
    def __init__(self, clock, cost, info):
        super().__init__("a side")
        self.clock, self.cost, self.info, self.taken, self.step_seconds = clock, cost, info, 0, cost(1)

    def turn(self, steps, deadline, profile=None):
        seconds = sum(self.cost(self.taken + step + 1) for step in range(steps))
        self.taken += steps
        self.clock.now += seconds
        if self.clock.now > deadline:
            raise OutOfTime(self.name, 0)
        return Turn(steps, seconds, 0, steps)

    def observed(self):
        return Observed()

    def processor_seconds(self):
        return 0

    def close(self):
        pass


@pytest.fixture
def source(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (loop, pairs):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def make(costs, start_seconds, run_steps=None):
        @contextlib.contextmanager
        def started(jobs, deadline):
            clock.now += start_seconds
            yield [Simulated(clock, cost, TrialInfo(run_steps=run_steps)) for cost in jobs]

        runner = SimpleNamespace(open=started, whole_runs=False, check_hang=lambda late: None)
        runner.with_fallback = lambda measure, deadline: measure()
        return pairs.FreshPairs(runner, costs, 180)

    return make


@pytest.mark.parametrize("start_seconds", [0.5, 5, 14])
@pytest.mark.parametrize("run_steps", [None, 1000])
@pytest.mark.parametrize("usual", [0.02, 0.03])
def test_the_time_goes_to_repeating_a_stall(source, start_seconds, run_steps, usual):
    costs = lambda step: usual + step % 3 * 1e-4, lambda step: usual + 14 * (step % 500 == 0)
    evidence = until_clear(source(costs, start_seconds, run_steps), 5)
    assert evidence.verdict == "regression" and [pair.is_long for pair in evidence.pairs] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(("step_seconds", "start_seconds"), [(0.2, 6), (0.4, 8)])
def test_most_of_a_whole_budget_is_measured(source, step_seconds, start_seconds):
    costs = (lambda step: step_seconds,) * 2
    evidence = until_clear(source(costs, start_seconds), 5, is_clear=lambda _: False)
    parts = [part for pair in evidence.pairs for part in (pair, pair.free_run)]
    assert sum(part.base.seconds + part.other.seconds for part in parts) > 0.7 * 180
    assert len(evidence.pairs) >= 5


def test_a_hurried_comparison_takes_shorter_pairs_and_only_two_long_ones(source):
    usual, hurried = (source((lambda step: 0.2, lambda step: 0.1), 3) for _ in range(2))
    hurried.hurry(True)
    steps = [[each.measure(long=False) for _ in range(2)][-1].base.steps for each in (usual, hurried)]
    assert steps[1] < steps[0] / 2
    assert [hurried.measure(long=True) is not None for _ in range(3)] == [True, True, False]
    hurried.hurry(False)
    assert hurried.measure(long=True)
