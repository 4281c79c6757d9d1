"""The check of turns against free running, on simulated pairs with the noise that the ordinary jobs show."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from ipubench.analysis.comparison import comparison_from_evidence
from ipubench.analysis.evidence import Evidence, until_clear, weigh
from ipubench.analysis.verdict import Estimate
from ipubench.jobs.trial import TrialInfo, Turn
from ipubench.report.kinds.comparison import summary
from ipubench.trials.turns import Pair


def pair(change, error=0.01, **fields):
    base, other = Turn(20, 1, 0, 20), Turn(20, math.exp(-change), 0, 20)
    return Pair(base, other, change, error, 0.002, **{"rounds": 20, **fields})


class Source:
    """The changes are what turns show, what is true, and the part of that in which the job is blocked."""

    def __init__(self, seed, noise, in_turns, true, blocked):
        self.normal, self.noise = np.random.default_rng(seed).normal, noise
        self.changes, self.spent, self.is_free = (in_turns, true, blocked), Counter(), False

    def seconds_spent(self, long):
        return self.spent[long]

    def run_freely(self, least_steps):
        self.is_free = True

    def measure(self, long):
        self.spent[long] += 24 if long else 20 if self.is_free else 8
        if sum(self.spent.values()) > 180:
            return None
        in_turns, true, blocked = (
            self.normal(mean, self.noise * deviation)
            for mean, deviation in zip(self.changes, (0.02, 0.1, 0.04))
        )
        if self.is_free:
            return pair(self.normal(self.changes[1], 0.04 * self.noise), is_long=True, rounds=1)
        return pair(in_turns, is_long=long, free_run=pair(true, rounds=1, blocked_change=blocked))


def gates(noise, *changes):
    return [until_clear(Source(seed, noise, *changes), 5) for seed in range(300)]


def share(found, verdict):
    return sum(evidence.verdict == verdict for evidence in found) / len(found)


@pytest.mark.parametrize("noise", [0.3, 1, 2])
def test_a_slowdown_that_turns_hide_does_not_pass(noise):
    found = gates(noise, 0, -0.16, -0.16)
    assert share(found, "pass") < 0.005 and (noise > 0.3 or share(found, "regression") > 0.98)


@pytest.mark.parametrize("noise", [0.3, 1, 2])
def test_a_timer_or_work_behind_a_wait_that_turns_overstate_seldom_raises_an_alarm(noise):
    assert share(gates(noise, -0.4, -0.01, 0), "regression") < 0.1
    assert share(gates(noise, -0.16, 0, 0.16), "regression") < 0.1


def test_the_check_seldom_costs_an_ordinary_job_its_verdict():
    unchanged = gates(1, 0, 0, 0)
    assert share(unchanged, "pass") > 0.95 and share(unchanged, "regression") < 0.01
    assert share(gates(1, -0.105, -0.105, 0), "regression") > 0.95


def test_a_sleep_that_turns_show_seldom_needs_free_runs_and_a_timer_that_they_overstate_does():
    assert np.mean([evidence.runs_freely for evidence in gates(0.3, -0.16, -0.16, -0.16)]) < 1 / 3
    assert np.mean([evidence.runs_freely for evidence in gates(1, -0.29, -0.15, -0.15)]) > 0.9


def on_a_drifting_machine(seed, waits, computing, computing_in_turns):
    """A commit adds these shares of the base's time. Each free run computes up to a fifth faster or slower."""
    random, reads = np.random.default_rng(seed), (TrialInfo(has_long_reads=True),) * 2
    pairs = [
        pair(
            0,
            free_run=pair(0, rounds=1),
            infos=reads,
            running_ratio=random.normal(1 + computing_in_turns, 0.01),
        )
        for _ in range(3)
    ]
    for before, after in random.uniform(0.8, 1.2, (8, 2)):
        change = math.log(before / (after * (1 + computing) + waits))
        pairs.append(pair(change, 0, rounds=1, is_long=True, blocked_change=-math.log1p(waits / before)))
    return weigh(pairs, 5, True, lambda _: 10)


def test_a_wait_is_caught_at_its_size_although_the_free_runs_drift():
    found = [on_a_drifting_machine(seed, 0.18, 0, 0) for seed in range(200)]
    close = [one for one in found if abs(one.estimate.mean + math.log(1.18)) < 0.03]
    assert share(close, "regression") * len(close) > 0.85 * len(found)


@pytest.mark.parametrize(
    ("changes", "wrong"),
    [((0, 0, 0), "regression"), ((0.18, -0.18, -0.18), "regression"), ((0, 0.18, 0), "pass")],
    ids=["unchanged", "computing became waiting", "computing that the turns missed"],
)
def test_taking_the_drift_out_gives_no_wrong_verdict(changes, wrong):
    assert share([on_a_drifting_machine(seed, *changes) for seed in range(300)], wrong) < 0.01


def test_turns_that_scatter_far_more_than_free_runs_are_discarded():
    def runs_freely(*free_changes):
        pairs = [pair(-0.1, 0.3, free_run=pair(change, rounds=1)) for change in free_changes]
        return weigh(pairs, 5, False, lambda _: 10).runs_freely

    assert runs_freely(-0.1, -0.11) and not runs_freely(0.1, -0.3)


def test_a_stall_that_only_some_turns_meet_is_settled_by_free_runs():
    pairs = [pair(change, free_run=pair(0, rounds=1)) for change in (-2.2, -0.05, 0, -2.2, 0.15)]
    assert weigh(pairs, 20, False, lambda _: 10).runs_freely
    free = [pair(change, rounds=1, is_long=True) for change in (-0.9, -0.95)]
    assert weigh([*pairs, *free], 20, False, lambda _: 10).verdict == "regression"


def test_a_clear_gain_stands_if_time_ends_after_the_first_longer_free_run():
    reads = (TrialInfo(has_long_reads=True),) * 2
    pairs = [pair(0.4, free_run=pair(change, rounds=1), infos=reads) for change in (0.41, 0.48, 0.36, 0.39)]
    assert weigh(pairs, 5, True, lambda _: 10).estimate.interval is None
    assert weigh([*pairs, pair(0.45, rounds=1, is_long=True)], 5, True, lambda _: 10).estimate.interval[0] > 5


def test_turns_that_hide_page_faults_give_way_to_turns_that_do_not():
    check = pair(-0.15, rounds=1, blocked_change=-0.15, fault_change=-0.15)
    steadied = [pair(0, free_run=check, is_steadied=True, is_long=True)] * 6
    assert weigh(steadied, 5, True, lambda _: 10).needs_page_faults
    evidence = weigh([*steadied, *[pair(-0.15, free_run=check, is_long=True)] * 5], 5, False, lambda _: 10)
    assert evidence.verdict == "regression" and evidence.estimate.mean == pytest.approx(-0.15)


@pytest.mark.parametrize(("second_stall", "verdict"), [(34, "regression"), (12, "inconclusive")])
def test_long_stalls_count_as_the_job_s_own_if_they_recur_at_their_size(second_stall, verdict):
    def long(stall):
        rounds = [
            (Turn(1, 1, 0), Turn(1, 1 + stall * (step % 200 == 50) + step % 3 / 100, 0))
            for step in range(600)
        ]
        return replace(Pair.of(rounds), is_long=True)

    pairs = [*(pair(change) for change in (0.01, -0.01, 0, 0.005)), long(35), long(second_stall)]
    assert weigh(pairs, 5, False, lambda _: 10).verdict == verdict


def test_a_wait_that_a_deep_queue_hides_at_first_is_not_passed():
    reads_ahead = (TrialInfo(works_in_background=True),) * 2
    pairs = [pair(0, free_run=pair(0, rounds=1), infos=reads_ahead) for _ in range(9)]
    for blocked, verdict in ((0, "pass"), (-0.16, "inconclusive")):
        long = replace(pairs[0], is_long=True, free_run=pair(blocked, rounds=1, blocked_change=blocked))
        assert weigh([*pairs, long], 5, True, lambda _: 10).verdict == verdict


def test_an_interval_past_the_threshold_is_never_said_to_be_perhaps_within_it():
    evidence = Evidence([pair(-0.74)], Estimate(-0.74, 0.59, 1.5), 5, True)
    headline = summary(comparison_from_evidence(("a", "b"), evidence, False, [])).headline
    assert "past the threshold" in headline and "less than the threshold" not in headline
