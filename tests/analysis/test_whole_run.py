"""The verdict on a whole run, on simulated pairs whose steps have no interval of their own yet."""

import math
from dataclasses import replace

import numpy as np
import pytest

from ipubench.analysis.comparison import comparison_from_evidence
from ipubench.analysis.evidence import weigh
from ipubench.analysis.whole_run import joint_verdict, weigh_run, with_whole_run
from ipubench.jobs.trial import Observed, Turn
from ipubench.results.whole_run import RunAccount
from ipubench.trials.turns import Pair

UNKNOWN = {name: None for name, field in RunAccount.model_fields.items() if field.is_required()}


def pairs_of(seed, count, added):
    """Turns scatter by 3%, and validation, which is a twentieth of the run, by 10%."""
    normal = np.random.default_rng(seed).normal

    def side(step, validation):
        per_step = {"steps": step, "validation": validation * math.exp(normal(0, 0.1))}
        account = RunAccount(
            **{**UNKNOWN, "steps_per_epoch": 50, "samples_per_step": 1, "per_step": per_step}
        )
        return Observed(whole_run=account)

    for change in normal(0, 0.03, count):
        observed = side(1, 0.05), side(math.exp(-change), 0.05 + 1.05 * added)
        yield Pair(
            Turn(10, 10, 0, 10), Turn(10, 10 * math.exp(-change), 0, 10), change, 0.01, observed=observed
        )


def verdict_of(pairs):
    """It is checked after every pair, and once more when time is up."""
    for count, last in [*((count, False) for count in range(1, len(pairs) + 1)), (len(pairs), True)]:
        evidence = weigh(pairs[:count], 5, last, lambda _: 10)
        if (verdict := joint_verdict(evidence, weigh_run(evidence))) != "inconclusive":
            break
    return verdict


@pytest.mark.parametrize("added, least, most", [(0, 0, 0.01), (0.02, 0, 0.03), (0.15, 0.95, 1)])
def test_six_short_pairs_catch_longer_validation_and_raise_no_false_alarm(added, least, most):
    verdicts = [verdict_of([*pairs_of(seed, 6, added)]) for seed in range(300)]
    assert least <= verdicts.count("regression") / len(verdicts) <= most


def test_a_longer_save_is_decided_although_the_long_pair_met_it_as_one_stall():
    normal = np.random.default_rng(0).normal

    def pair(steps):
        saves = [7.5 * (step == 40) for step in range(steps)]
        rounds = [
            (Turn(1, normal(1, 0.03), 0, 1), Turn(1, normal(1, 0.03) + save, 0, 1, between_seconds=save))
            for save in saves
        ]
        observed = next(pairs_of(steps, 1, 0.15)).observed
        return replace(Pair.of(rounds), is_long=steps == 50, observed=observed)

    evidence = weigh([pair(steps) for steps in (10, 50, 11, 12)], 5, False, lambda _: 10)
    run = weigh_run(evidence)
    assert run.verdict == "regression" and run.added["steps"] == pytest.approx(0, abs=0.02)


def test_an_undecided_gate_gives_the_whole_run_s_change_where_that_is_the_worse():
    evidence = weigh([*pairs_of(0, 2, 0.15)], 5, False, lambda _: 10)
    found = with_whole_run(comparison_from_evidence(("a", "b"), evidence, False, []), evidence)
    assert found.verdict == "inconclusive" and found.change_percent == pytest.approx(-13, abs=4)
