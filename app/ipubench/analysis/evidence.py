"""The gate's decision rule: which pair to measure next, and what the pairs so far show about the whole job.

A pair is one process of each side; a short pair takes a few steps, and a long one much of the run. The change in
the job's rate has two parts. That of the typical step is estimated from every pair. What rare stalls add is
estimated from the long pairs, relative to their typical step, so that a process's own speed offset cancels out.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Callable, Sequence

from ipubench.analysis.agreement import Agreement, check_turns, without_drift
from ipubench.analysis.records import Verdict
from ipubench.analysis.verdict import Estimate, limit_of, sequential_estimate
from ipubench.trials.pairs import PairSource
from ipubench.trials.turns import Pair

_LARGEST_OFFSET = 0.12
"""The standard deviation between pairs that a gross slowdown must stand out from. That is several times what
pairs that take turns show, and about what whole runs show on a shared machine whose speed drifts."""
_GROSS_Z, _GROSS_T = 3.3, 4.0
"""The standard errors by which a gross slowdown must pass the limit: from the deviation above, and as observed."""
_UNTRIMMED_NOISE = 3
"""How many times noisier than the trimmed mean a plain one can be, where slow rounds have a heavy tail."""
_DISAGREEMENT_Z = 3.0
_RECURRING_RATIO = 0.75
"""Long stalls in different pairs are the same stall if the smallest has this share of the largest."""
_FEWEST_FOR_A_PASS, _FEWEST_CHECKS = 5, 4
_BORNE_OUT_SHARE = 0.5
"""When time is up, a clear change stands if the free runs show this much of it."""
_MOST_MORE_PAIRS = 30
"""Times as many as were measured. Beyond that, the estimate is too rough to extrapolate from."""


@dataclass(frozen=True)
class Evidence:
    pairs: Sequence[Pair]
    estimate: Estimate | None
    threshold: float
    last: bool
    """Whether time is up."""
    wants_long: bool = False
    """Whether a long pair would narrow the interval more than short ones in the same time."""
    runs_freely: bool = False
    """Whether the turns disagreed with the free runs, so that only free runs count."""
    needs_page_faults: bool = False
    """Whether the sides differ in their page faults, so that only turns with their own allocators count."""
    is_unchecked: bool = False
    """Whether the free runs do not yet bear the turns out, or have not yet replaced them."""

    @property
    def verdict(self) -> Verdict:
        return self.estimate.verdict(self.threshold, self.last) if self.estimate else "inconclusive"

    @property
    def is_slower(self) -> bool:
        """Whether the interval excludes no change, whatever the verdict."""
        return self.estimate is not None and self.estimate.mean + self.estimate.margin < 0

    @property
    def has_unrepeated_stall(self) -> bool:
        long = [pair for pair in self.pairs if pair.is_long]
        return len(long) == 1 and long[0].stalls < limit_of(self.threshold)

    def of_steps_alone(self) -> Evidence:
        """Without saving and the ends of epochs, which would count as stalls of uncertain size."""
        pairs = [pair.with_steps_alone() for pair in self.pairs]
        alone = _weigh(pairs, self.threshold, self.last, lambda _: 0.0)
        return _unsure(alone) if self.is_unchecked else alone

    def pairs_needed(self) -> int | None:
        """About how many pairs would decide, if the estimate stayed. None if it is too near the threshold."""
        count = len(self.pairs)
        if not self.estimate or not math.isfinite(self.estimate.margin) or count < 2:
            return _FEWEST_FOR_A_PASS
        error = self.estimate.margin / sequential_estimate(0, 1, count - 1, last=True).margin
        for needed in range(count + 1, _MOST_MORE_PAIRS * count):
            estimate = sequential_estimate(
                self.estimate.mean, error * math.sqrt(count / needed), needed - 1, True
            )
            if estimate.verdict(self.threshold, last=True) != "inconclusive":
                return needed
        return None


def until_clear(
    source: PairSource,
    threshold: float,
    log: Callable[[Evidence], None] = lambda _: None,
    is_clear: Callable[[Evidence], bool] = lambda evidence: evidence.verdict != "inconclusive",
    earlier: Sequence[Pair] = (),
) -> Evidence:
    """Measure pairs, after the `earlier` ones, until the evidence is clear or time is up."""
    pairs = list(earlier)
    while True:
        evidence = weigh(pairs, threshold, False, source.seconds_spent)
        if evidence.runs_freely:
            source.run_freely(_steps_to_repeat(pairs, threshold))
        if evidence.needs_page_faults:
            source.leave_allocators()
        if pairs:
            log(evidence)
            if is_clear(evidence):
                return evidence
        pair = (source.measure(long=True) if evidence.wants_long else None) or source.measure(long=False)
        if pair is None:
            return weigh(pairs, threshold, True, source.seconds_spent)
        pairs.append(pair)


def _steps_to_repeat(pairs: Sequence[Pair], threshold: float) -> int:
    """Free runs must be long enough to meet any stall that earlier pairs may have met."""
    stalled = [pair for pair in pairs if not pair.is_long or pair.stalls < limit_of(threshold) / 2]
    return max((pair.other.steps + pair.free_run.other.steps for pair in stalled if pair.free_run), default=0)


def weigh(pairs: Sequence[Pair], threshold: float, last: bool, spent: Callable[[bool], float]) -> Evidence:
    """`spent` gives the seconds that long, or short, pairs have taken."""
    in_turns = [pair for pair in pairs if pair.free_run]
    in_turns = [pair for pair in in_turns if not pair.is_steadied] or in_turns
    evidence = _weigh(in_turns or pairs, threshold, last, spent)
    if not (evidence.estimate and in_turns):
        return evidence
    agreement = check_turns(in_turns, evidence.estimate.mean, threshold)
    checks = [
        replace(pair.free_run, infos=pair.infos, observed=pair.observed) for pair in in_turns if pair.free_run
    ]
    longer = [pair for pair in pairs if not pair.free_run]
    if agreement != "disagree" and not longer:
        return _held_to(evidence, agreement, checks)
    if longer[1:] or (longer and not last):
        free, steadier = (
            _weigh(runs, threshold, last, spent) for runs in (longer, without_drift(longer, in_turns))
        )
        return replace(steadier if _sharpens(steadier, free) else free, wants_long=False, runs_freely=True)
    # The checks are so short that they count only at the very end, and for a gain only with a longer run.
    evidence = replace(_weigh([*checks, *longer], threshold, last, spent), runs_freely=True)
    if last and longer and (gain := _overall(evidence.pairs, last)).mean > gain.margin:
        return replace(evidence, estimate=gain)
    return evidence if last and evidence.verdict == "regression" else _unsure(evidence)


def _sharpens(steadier: Evidence, free: Evidence) -> bool:
    """Whether the free runs without drift prove a change that the plain ones show, but too noisily.

    They never give a pass, since the turns behind them may have missed computing that comes seldom.
    """
    if not (steadier.estimate and free.estimate) or steadier.estimate.margin >= free.estimate.margin:
        return False
    sharp, plain = steadier.estimate, free.estimate
    if plain.mean > 0:
        sharp, plain = -sharp, -plain
    is_proven = sharp.verdict(free.threshold, free.last) == "regression"
    is_alike = _BORNE_OUT_SHARE < plain.mean / (sharp.mean or math.inf) < 1 / _BORNE_OUT_SHARE
    return is_proven and is_alike and plain.mean < limit_of(free.threshold)


def _held_to(evidence: Evidence, agreement: Agreement, checks: Sequence[Pair]) -> Evidence:
    """What is left of the turns' evidence, given the free runs."""
    assert evidence.estimate
    change, least = evidence.estimate.mean, -limit_of(evidence.threshold)
    free_change = fmean(check.overall for check in checks)
    is_borne_out = min(abs(change), abs(free_change)) > least and free_change / change > _BORNE_OUT_SHARE
    if agreement == "page faults":
        return replace(_unsure(evidence), needs_page_faults=True)
    if agreement == "suspect" and not (evidence.last and is_borne_out):
        return _unsure(evidence)
    if agreement == "unknown" and evidence.verdict == "pass":
        return _unsure(evidence)
    # A long pair would be wasted if the turns are then discarded.
    if len(checks) < _FEWEST_CHECKS and abs(fmean(check.blocked_change for check in checks)) > least:
        return replace(evidence, wants_long=False)
    return evidence


def _unsure(evidence: Evidence) -> Evidence:
    """Without an interval, until more short pairs have settled it."""
    estimate = evidence.estimate and Estimate(evidence.estimate.mean, math.inf, math.inf)
    return replace(evidence, estimate=estimate, wants_long=False, is_unchecked=True)


def _weigh(pairs: Sequence[Pair], threshold: float, last: bool, spent: Callable[[bool], float]) -> Evidence:
    if not pairs:
        return Evidence(pairs, None, threshold, last)
    limit = limit_of(threshold)
    long = [pair for pair in pairs if pair.is_long]
    short = [pair for pair in pairs if not pair.is_long]
    if not long:
        # Until time is up, only a gross slowdown is called without a long pair.
        estimate = _overall(pairs, last) if last else Estimate(fmean(p.overall for p in pairs), math.inf)
        wants_long = len(pairs) > 1 or estimate.mean > limit - 2 * _LARGEST_OFFSET
    elif not short:
        estimate, wants_long = _overall(long, last), True
    else:
        typical, stalls = _typical([pair for pair in pairs if pair.shows_typical], last), _stalls(long, last)
        estimate = typical + stalls
        # Each part's variance falls in inverse proportion to the time spent on it.
        wants_long = stalls.margin**2 * (spent(False) + spent(True)) >= typical.margin**2 * spent(True) / 2
        if len(long) == 1 and abs(stalls.mean) > -limit:
            wants_long = True  # the job's own stall recurs in a second pair; outside noise does not
        if _disagree(short, long, estimate.verdict(threshold, last), limit):
            estimate, wants_long = _overall(long, last), True
    if estimate.verdict(threshold, last) == "inconclusive":
        estimate = _gross(pairs, limit, last) or estimate
    return Evidence(list(pairs), estimate, threshold, last, wants_long)


def _deviation(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1))


def _overall(pairs: Sequence[Pair], last: bool) -> Estimate:
    changes = [pair.overall for pair in pairs]
    # A few pairs can agree by chance, more closely than the scatter within each of them allows.
    deviation = max(_deviation(changes), median(pair.typical_error for pair in pairs))
    return sequential_estimate(fmean(changes), deviation / math.sqrt(len(pairs)), len(pairs) - 1, last)


def _typical(pairs: Sequence[Pair], last: bool) -> Estimate:
    """A random-effects mean with Hartung and Knapp's interval: long pairs count for more, but only as far as
    the offsets between processes allow."""
    count, changes = len(pairs), [pair.typical for pair in pairs]
    round_variance = median(pair.typical_error**2 * pair.rounds for pair in pairs)
    within = [round_variance / pair.rounds for pair in pairs]
    observed_variance = _deviation(changes) ** 2
    # The variance of the offsets between processes, plus one standard error, since few pairs estimate it badly.
    offsets = max(observed_variance - fmean(within), 0) + observed_variance * math.sqrt(2 / count) + 1e-12
    weights = [1 / (offsets + variance) for variance in within]
    mean = sum(weight * change for weight, change in zip(weights, changes)) / sum(weights)
    scatter = sum(weight * (change - mean) ** 2 for weight, change in zip(weights, changes)) / (count - 1)
    variance = max(scatter / sum(weights), 1 / sum(1 / (variance + 1e-12) for variance in within))
    return sequential_estimate(mean, math.sqrt(variance), count - 1, last)


def _stalls(long: Sequence[Pair], last: bool) -> Estimate:
    """What stalls add to the change. A single slow round may be caused by another program, so its whole size
    also counts as uncertainty. That shrinks if stalls are frequent, or are alike in every long pair."""
    count, changes = len(long), [pair.stalls for pair in long]
    variance = sum(pair.stall_error**2 for pair in long)
    for sizes in zip(*(pair.long_stalls for pair in long)) if count > 1 else ():
        if max(sizes) < _RECURRING_RATIO * min(
            sizes
        ):  # it is the job's own, so only its scatter is uncertain
            variance += count * _deviation(sizes) ** 2 - sum(size**2 for size in sizes)
    error = math.sqrt(max(variance, 0)) / count
    freedom = min(sum(pair.rounds - 1 for pair in long), 100)
    within = sequential_estimate(fmean(changes), error, freedom, last)
    between = sequential_estimate(fmean(changes), _deviation(changes) / math.sqrt(count), count - 1, last)
    return min(within, between, key=lambda estimate: estimate.margin)


def _disagree(short: Sequence[Pair], long: Sequence[Pair], verdict: Verdict, limit: float) -> bool:
    """Whether the short pairs mislead, as they do if the job's speed changes as it goes on."""
    whole = fmean(pair.overall for pair in long)
    if verdict == "pass":
        everywhere = sum(pair.overall * pair.rounds for pair in [*short, *long])
        if min(whole, everywhere / sum(pair.rounds for pair in [*short, *long])) < limit:
            return True
    if verdict == "regression" and whole > limit / 2:
        return True
    early = [pair.typical for pair in short]
    deviation = max(_deviation(early), median(pair.typical_error for pair in short))
    gap = fmean(pair.typical for pair in long) - fmean(early)
    error = deviation * math.sqrt(1 / len(short) + 1 / len(long))
    return len(short) > 2 and abs(gap) > max(_DISAGREEMENT_Z * error, -limit)


def _gross(pairs: Sequence[Pair], limit: float, last: bool) -> Estimate | None:
    """A slowdown so far beyond any offset between processes that two pairs prove it, or one if time is up."""
    in_every_step = [(max(pair.typical, pair.overall), pair.typical_error) for pair in pairs]
    in_long_pairs = [(pair.overall, _UNTRIMMED_NOISE * pair.typical_error) for pair in pairs if pair.is_long]
    for measured, fewest in ((in_every_step, 1 if last else 2), (in_long_pairs, 2)):
        if len(measured) >= fewest:
            changes, errors = zip(*measured)
            assumed = math.hypot(_LARGEST_OFFSET, median(errors))
            margin = max(_GROSS_Z * assumed, _GROSS_T * _deviation(changes)) / math.sqrt(len(changes))
            if fmean(changes) + margin < limit:
                return Estimate(fmean(changes), margin, margin)
    return None
