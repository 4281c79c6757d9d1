"""Judge a script's whole run, from the evidence on its steps and from what each pair did between them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Mapping, Sequence

from ipubench.analysis.evidence import Evidence
from ipubench.analysis.records import Comparison, RunChange, Verdict
from ipubench.analysis.verdict import Estimate, limit_of, percent, sequential_estimate
from ipubench.results.whole_run import RunAccount

_ASSUMED_NOISE, _ASSUMED_Z = 0.12, 3.3
"""Until there are enough pairs to show it: by how much a part differs between two processes that run freely, and
the standard errors that an interval then spans."""
_LEAST_NOISE = 0.02
_FEWEST_TO_SHOW_NOISE = 4


@dataclass(frozen=True)
class RunEvidence:
    estimate: Estimate
    verdict: Verdict
    changes: Sequence[float]
    """Of each pair."""
    added: Mapping[str, float]
    """What each part adds, as a share of the base's time."""
    accounts: tuple[RunAccount, RunAccount]
    wants_more: bool
    """Whether the parts between the steps are what keeps the verdict open."""


def weigh_run(evidence: Evidence) -> RunEvidence | None:
    """None if no pair has shown anything but steps."""
    accounts = [
        (base, other)
        for base, other in ((each.whole_run for each in pair.observed) for pair in evidence.pairs)
        if base and other and len(base.parts(base.steps)) + len(other.parts(base.steps)) > 2
    ]
    # A pair that did not reach a part would make it seem small.
    most = max((len({*base.per_step, *other.per_step}) for base, other in accounts), default=0)
    accounts = [both for both in accounts if len({*both[0].per_step, *both[1].per_step}) == most]
    if not (accounts and evidence.estimate):
        return None
    shares = [_shares(*both) for both in accounts]
    step_share = fmean(base["steps"] for base, _ in shares)
    names = {name for both in shares for side in both for name in side} - {"steps"}
    added = {name: fmean(other.get(name, 0) - base.get(name, 0) for base, other in shares) for name in names}
    each = [sum(other.get(name, 0) - base.get(name, 0) for name in names) for base, other in shares]
    size = fmean(sum(side.get(name, 0) for name in names) for both in shares for side in both)
    alone = evidence.of_steps_alone()
    between, steps = _estimate(each, size, evidence.last), alone.estimate or evidence.estimate
    if not math.isfinite(steps.margin):  # their own verdict still waits for a long pair, or for its check
        steps = replace(_estimate([pair.overall for pair in alone.pairs], 1, evidence.last), mean=steps.mean)
    in_steps = step_share * math.expm1(-steps.mean)
    time = max(1 + in_steps + between.mean, 0.01)
    weight = (step_share + in_steps) / time
    # Where the other parts have certainly grown, this is not unchanged code, which the strict margin protects.
    has_grown = between.mean > between.strict_margin and -math.log(time) < limit_of(evidence.threshold)
    margin = math.hypot(weight * steps.margin, between.margin / time)
    strict_margin = math.hypot(weight * steps.strict_margin, between.strict_margin / time)
    estimate = Estimate(-math.log(time), margin, margin if has_grown else strict_margin)
    verdict = estimate.verdict(evidence.threshold, evidence.last)
    if evidence.verdict == "inconclusive" and in_steps > max(between.mean, 0) and verdict == "regression":
        verdict = (
            "inconclusive"  # a slowdown in the steps needs their own evidence, which is checked for bias
        )
    return RunEvidence(
        estimate,
        verdict,
        [-math.log(max(1 + in_steps + one, 0.01)) for one in each],
        {**added, "steps": in_steps},
        accounts[-1],
        verdict == "inconclusive" and between.margin / time > -0.25 * math.log1p(-evidence.threshold / 100),
    )


def joint_verdict(evidence: Evidence, run: RunEvidence | None) -> Verdict:
    verdicts = {evidence.verdict, run.verdict if run else "pass"}
    return "regression" if "regression" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"


def with_whole_run(comparison: Comparison, evidence: Evidence, leads: bool = False) -> Comparison:
    """The headline becomes the whole run's change if that decides the verdict, or with `leads`."""
    if not (run := weigh_run(evidence)):
        return comparison
    verdict, change = joint_verdict(evidence, run), percent(run.estimate.mean)
    part = max(run.added, key=run.added.__getitem__)
    is_worse = change < min(comparison.change_percent or 0, -evidence.threshold)
    is_in_doubt_or_slower = run.verdict == "regression" or verdict == run.verdict == "inconclusive"
    leads |= verdict != evidence.verdict or (is_worse and part != "steps" and is_in_doubt_or_slower)
    is_slower = run.estimate.mean + run.estimate.margin < 0 or verdict == "regression"
    base = run.accounts[0]
    fields = {
        "verdict": verdict,
        "whole_run": RunChange(
            scope="run" if base.steps else "epoch" if base.steps_per_epoch else "cycle",
            change_percent=change,
            interval=run.estimate.interval,
            steps_change_percent=comparison.change_percent,
            is_headline=leads,
            part=part if is_slower and run.added[part] > 0 else None,
            added_percent={name: 100 * share for name, share in run.added.items()},
            base=base,
            candidate=run.accounts[1],
        ),
    }
    headline = {
        "change_percent": change,
        "interval": run.estimate.interval,
        "detectable_percent": run.estimate.detectable(evidence.threshold),
        "pair_changes_percent": [*map(percent, run.changes)],
        "long_pairs": [],
        "pair_steps": [],
        "cause": comparison.cause if part == "steps" or evidence.verdict == "regression" else "other",
    }
    return comparison.model_copy(update={**fields, **(headline if leads else {})})


def _shares(base: RunAccount, other: RunAccount) -> tuple[dict[str, float], dict[str, float]]:
    """Each side's parts for one sample, as shares of the base's sum. Both runs are given the base's length."""
    ratio = base.samples_per_step / other.samples_per_step
    before, after = base.parts(base.steps), other.parts(base.steps and round(base.steps * ratio))
    if base.ending_seconds is None or other.ending_seconds is None:
        before.pop("ending", None)
        after.pop("ending", None)
    whole = sum(before.values())
    return (
        {name: seconds / whole for name, seconds in before.items()},
        {name: ratio * seconds / whole for name, seconds in after.items()},
    )


def _estimate(added: Sequence[float], size: float, last: bool) -> Estimate:
    """`size` is the share of the parts themselves, which bounds their noise."""
    count, deviation = len(added), stdev(added) if added[1:] else 0.0
    margin = _ASSUMED_Z * math.hypot(_ASSUMED_NOISE * size, deviation) / math.sqrt(count)
    assumed = Estimate(fmean(added), margin, margin)
    error = max(deviation, _LEAST_NOISE * size) / math.sqrt(count)
    shown = sequential_estimate(assumed.mean, error, count - 1, last)
    return shown if count >= _FEWEST_TO_SHOW_NOISE and shown.margin < margin else assumed
