"""Measure the pick against the start on fresh pairs, since the best of many noisy rates is biased upwards."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Callable

from ipubench.analysis.comparison import comparison_from_evidence, pair_line
from ipubench.analysis.evidence import Evidence, until_clear, weigh
from ipubench.analysis.memory_and_loss import memory_changes
from ipubench.analysis.records import Comparison
from ipubench.analysis.verdict import percent
from ipubench.analysis.whole_run import weigh_run, with_whole_run
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import Observed
from ipubench.jobs.tuning import Sides, tie_share
from ipubench.results.tuning import TuneOutcome
from ipubench.trials.pairs import FreshPairs
from ipubench.trials.runner import TrialRunner

CONFIRM_SECONDS = 120.0
"""Whole runs may take longer."""
_REHEARSED_PAIRS = 3
_LARGE_GAIN, _HURRIED_PAIRS = math.log(1.25), 6
"""The first pairs of so large a gain are short. If they do not settle it, the later ones have the usual length."""
_QUOTED_MARGIN, _FEWEST_QUOTED = 0.08, 4
"""People quote the gain, so it is measured on after it is certain, until this many pairs make it this precise."""
_QUOTED_SECONDS = 60.0
"""After this long, a certain gain is quoted with the interval that it has."""


def confirm(
    runner: TrialRunner,
    jobs: tuple[Job, Job],
    labels: tuple[str, str],
    threshold: float,
    is_cheaper: bool,
    deadline: float,
    log: Callable[[str], None],
) -> tuple[TuneOutcome, Comparison, Sides]:
    """Also returns what the first pair showed besides its speed."""
    start = time.monotonic()
    if not runner.whole_runs:
        deadline = min(deadline, start + CONFIRM_SECONDS)
    source = FreshPairs(runner, jobs, deadline)

    def after_pair(so_far: Evidence) -> None:
        log(pair_line(so_far))
        source.rehearse(len(so_far.pairs) < _REHEARSED_PAIRS)
        is_large = min(pair.overall for pair in so_far.pairs) > _LARGE_GAIN
        source.hurry(is_large and len(so_far.pairs) < _HURRIED_PAIRS)

    def as_last(so_far: Evidence) -> Evidence:
        """A gain that is certain is not tested again, so its interval need not allow for further checks."""
        return replace(
            weigh(so_far.pairs, threshold, True, source.seconds_spent), runs_freely=so_far.runs_freely
        )

    def is_clear(so_far: Evidence) -> bool:
        if (outcome := judge(so_far, is_cheaper)) != "faster":
            return outcome != "unconfirmed"
        has_enough_pairs = len(so_far.pairs) >= _FEWEST_QUOTED
        if has_enough_pairs and not runner.whole_runs and time.monotonic() > start + _QUOTED_SECONDS:
            return True
        estimate = as_last(so_far).estimate if has_enough_pairs else so_far.estimate
        return estimate is not None and estimate.margin < _QUOTED_MARGIN

    evidence = until_clear(source, threshold, after_pair, is_clear)
    if not evidence.last and judge(evidence, is_cheaper) == "faster":
        evidence = as_last(evidence)
    sides = [[pair.observed[side] for pair in evidence.pairs] for side in (0, 1)]
    compared = comparison_from_evidence(labels, evidence, runner.whole_runs, [])
    outcome, run = judge(evidence, is_cheaper), weigh_run(evidence)
    if run and outcome == "faster":
        is_known = bool(run.accounts[0].steps)
        compared = with_whole_run(compared, evidence, leads=is_known)
        if is_known and percent(run.estimate.mean) < threshold:
            outcome = "unchanged"
    return (
        outcome,
        compared.model_copy(update={"memory": memory_changes(*sides)}),
        evidence.pairs[0].observed if evidence.pairs else (Observed(), Observed()),
    )


def judge(evidence: Evidence, is_cheaper: bool) -> TuneOutcome:
    """The gate's rule, both ways: the pick is faster if going back to the start would be a regression."""
    forwards, last = evidence.verdict, evidence.last
    back = (-evidence.estimate).verdict(evidence.threshold, last) if evidence.estimate else "inconclusive"
    if back == "regression":
        return "faster"
    if last and evidence.estimate:
        # The gate's stricter level protects a build from false alarms. Here it would deny the printed interval.
        gain = evidence.estimate
        if gain.mean - gain.margin > 0 and percent(gain.mean) > evidence.threshold:
            return "faster"
    if is_cheaper and evidence.estimate and forwards == "pass" and (back == "pass" or last):
        ties = percent(evidence.estimate.mean) > -100 * tie_share(evidence.threshold)
        return "cheaper" if ties else "unchanged"
    if forwards == "regression" or (back == "pass" and (last or not is_cheaper)):
        return "unchanged"
    return "unconfirmed"
