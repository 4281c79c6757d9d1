"""The gate's statistics, on a simulated machine with drift, bursts and an offset for each process."""

import math
from collections import Counter

import numpy as np
import pytest

from ipubench.analysis.verdict import RISK, Estimate, sequential_estimate, until_clear
from ipubench.trials.client import Turn
from ipubench.trials.pairs import Pair, rounds

PAIRS, ROUNDS = 16, 12  # what fits the default budget on two cores


class Machine:
    def __init__(self, seed, pair_noise):
        self.random = np.random.default_rng(seed)
        # Offsets make up what the noise of turns leaves of a pair's deviation.
        self.offset_noise = math.sqrt((pair_noise**2 - 0.019**2) / 2)
        self.level = 0.0

    def slowness(self):
        """The speed wanders by 13.5% from run to run, and one turn in twenty meets a burst."""
        self.level = 0.99 * self.level + self.random.normal(0, 0.019)
        burst = self.random.uniform(0.2, 1) if self.random.random() < 0.05 else 0
        return math.exp(self.level + burst + self.random.normal(0, 0.03))


class Process:
    stride, step_seconds = 1, 1.0

    def __init__(self, machine, slowdown=0.0, stall_every=0):
        self.machine, self.stall_every, self.turns = machine, stall_every, 0
        self.cost = math.exp(machine.random.normal(0, machine.offset_noise)) / (1 - slowdown)

    def turn(self, steps, deadline):
        self.turns += 1
        stall = 4 if self.stall_every and self.turns % self.stall_every == 0 else 1
        return Turn(steps, steps * self.cost * stall * self.machine.slowness(), 0)


def pairs(machine, count=PAIRS, **fault):
    for number in range(count):
        turns = rounds(Process(machine), Process(machine, **fault), number % 2 == 0, math.inf)
        yield Pair.of([next(turns) for _ in range(ROUNDS)])


def verdicts(pair_noise, trials, **fault):
    return Counter(
        until_clear(pairs(Machine(seed, pair_noise), **fault), 5).verdict for seed in range(trials)
    )


@pytest.mark.parametrize("pair_noise", [0.027, 0.057])
def test_false_alarms_and_catches(pair_noise):
    simulated = np.std([pair.typical for pair in pairs(Machine(0, pair_noise), 2000)])
    assert pair_noise * 0.97 < simulated < pair_noise * 1.2
    unchanged = verdicts(pair_noise, 1000)
    assert unchanged["regression"] <= 10
    assert unchanged["pass"] >= (950 if pair_noise < 0.03 else 500)
    assert verdicts(pair_noise, 1000, slowdown=0.1)["regression"] >= 950


def test_a_slowdown_well_under_the_threshold_is_seldom_called_one():
    assert verdicts(0.027, 300, slowdown=0.025)["regression"] <= 300 * RISK


def test_a_machine_that_is_too_noisy_is_inconclusive():
    found = verdicts(0.4, 100)
    assert found["inconclusive"] >= 90 and found["regression"] <= 2


def test_trimming_does_not_hide_a_rare_stall():
    assert verdicts(0.027, 50, stall_every=10) == {"regression": 50}


@pytest.mark.parametrize(("scatter", "verdict"), [(0.0, "regression"), (0.1, "inconclusive")])
def test_a_few_pairs_that_agree_are_no_surer_than_their_own_rounds(scatter, verdict):
    def pair(change):
        ratios = change + np.linspace(-scatter, scatter, ROUNDS)
        return Pair.of([(Turn(1, 1, 0), Turn(1, math.exp(-ratio), 0)) for ratio in ratios])

    changes = (-0.056, -0.055, -0.048, -0.059, 0.03, 0.01)
    assert until_clear(map(pair, changes), 5).verdict == verdict


def test_the_interval_holds_at_every_look():
    random, missed = np.random.default_rng(1), 0
    for _ in range(1000):
        ratios = random.normal(0, 1, 12).tolist()
        looks = [
            sequential_estimate(ratios[:count], last=count == len(ratios))
            for count in range(1, len(ratios) + 1)
        ]
        missed += any(abs(one.mean) > one.margin for one in looks)
    assert 0 < missed <= 1000 * RISK


def test_too_few_pairs_never_pass():
    assert until_clear([], 5).verdict == until_clear(pairs(Machine(0, 0.027), 1), 5).verdict == "inconclusive"


def test_the_smallest_slowdown_is_what_the_rule_would_call_one():
    smallest = Estimate(0, 0.1).detectable(5)
    assert Estimate(math.log1p(-smallest / 100) - 1e-6, 0.1).verdict(5, last=True) == "regression"
    assert Estimate(math.log1p(-smallest / 100) + 1e-6, 0.1).verdict(5, last=True) == "inconclusive"
