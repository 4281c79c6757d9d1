"""Measure the pick against the script on fresh pairs, since the best of many noisy rates is biased upwards."""

from __future__ import annotations

import time

from ipubench.analysis.comparison import comparison_from_evidence, pair_line
from ipubench.analysis.evidence import Evidence, until_clear
from ipubench.analysis.memory_and_loss import memory_changes
from ipubench.analysis.records import Comparison, TuneOutcome
from ipubench.analysis.tune.run import judge
from ipubench.analysis.tune.script.request import ScriptRequest
from ipubench.analysis.tune.script.search import CONFIRM_SECONDS
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import Observed
from ipubench.trials.pairs import FreshPairs
from ipubench.trials.runner import TrialRunner

_WIDEST_MARGIN = 0.08
"""A gain is a figure that people quote, so it is measured on after it is certain, until it is this precise."""


def confirm(
    request: ScriptRequest, runner: TrialRunner, jobs: tuple[Job, Job], label: str
) -> tuple[TuneOutcome, Comparison, tuple[Observed, Observed]]:
    """Also returns what the first pair showed besides its speed."""

    def is_clear(so_far: Evidence) -> bool:
        outcome = judge(so_far, is_cheaper=False)
        is_precise = so_far.estimate is not None and so_far.estimate.margin < _WIDEST_MARGIN
        return outcome == "unchanged" or (outcome == "faster" and is_precise)

    deadline = request.deadline
    if not runner.whole_runs:
        deadline = min(deadline, time.monotonic() + CONFIRM_SECONDS)
    source = FreshPairs(runner, jobs, deadline)
    evidence = until_clear(source, request.threshold, lambda so_far: request.log(pair_line(so_far)), is_clear)
    sides = [[pair.observed[side] for pair in evidence.pairs] for side in (0, 1)]
    validates = any(observed.validates for observed in sides[0])
    notes = ["The script's validation passes are left out of both rates."] * validates
    compared = comparison_from_evidence(("the script", label), evidence, runner.whole_runs, notes)
    return (
        judge(evidence, is_cheaper=False),
        compared.model_copy(update={"memory": memory_changes(*sides)}),
        evidence.pairs[0].observed if evidence.pairs else (Observed(), Observed()),
    )
