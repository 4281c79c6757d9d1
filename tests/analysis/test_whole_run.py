"""The verdict on a whole run, on simulated pairs whose steps have no interval of their own yet."""

import math
from dataclasses import replace

import numpy as np
import pytest

from ipubench.analysis.comparison import comparison_from_evidence
from ipubench.analysis.diagnose.whole_run import with_run_shares
from ipubench.analysis.evidence import weigh
from ipubench.analysis.whole_run import joint_verdict, weigh_run, with_whole_run
from ipubench.jobs.trial import Observed, Turn
from ipubench.results.diagnosis import Cause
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


def test_a_slowdown_in_the_steps_keeps_their_headline_and_their_long_pairs():
    def slowed(pair):
        base, other = pair.observed
        account = other.whole_run.model_copy(update={"per_step": {"steps": 2, "validation": 0.1}})
        observed = base, replace(other, whole_run=account)
        turn = replace(pair.other, seconds=2 * pair.other.seconds)
        alone = Pair(pair.base, replace(turn, seconds=1.1 * turn.seconds), pair.typical - 0.79, 0.01)
        return replace(
            pair,
            other=turn,
            typical=pair.typical - math.log(2),
            observed=observed,
            is_long=True,
            steps_alone=alone,
        )

    evidence = weigh([*map(slowed, pairs_of(0, 5, 0))], 5, False, lambda _: 10)
    found = with_whole_run(comparison_from_evidence(("a", "b"), evidence, False, []), evidence)
    assert found.whole_run.change_percent < found.change_percent < -45 and len(found.long_pairs) == 5


@pytest.mark.parametrize(
    ("restart_percent", "kinds"), [(80, ["worker_restart"]), (20, ["between_epochs", "worker_restart"])]
)
def test_restarting_workers_is_not_named_again_as_work_between_epochs(restart_percent, kinds):
    per_step = {"steps": 0.15, "other": 0.85}
    account = RunAccount(**{**UNKNOWN, "samples_per_step": 1, "per_step": per_step, "cycle_steps": 16})
    restart = Cause(kind="worker_restart", where="the loader", share_percent=restart_percent, what="", fix="")
    causes = with_run_shares([restart], account)
    assert [cause.kind for cause in causes] == kinds and causes[-1].run_percent == restart_percent
    assert sum(cause.run_percent for cause in causes) < 86
