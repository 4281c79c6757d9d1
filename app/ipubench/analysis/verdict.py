"""From log ratios of rates to a verdict, with an interval that holds however often it is looked at."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean, median
from typing import Callable, Iterable, Sequence

import numpy as np

from ipubench.analysis.records import Verdict
from ipubench.measure.statistics import t_quantile
from ipubench.trials.pairs import Pair

RISK = 0.05
_FIRST_CHECK = 3


def percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 50))


@dataclass(frozen=True)
class Estimate:
    """A log ratio of rates, give or take `margin`, which is infinite while there is too little to go on."""

    mean: float
    margin: float

    def __neg__(self) -> Estimate:
        return Estimate(-self.mean, self.margin)

    @property
    def interval(self) -> tuple[float, float] | None:
        known = math.isfinite(self.margin)
        return (percent(self.mean - self.margin), percent(self.mean + self.margin)) if known else None

    def verdict(self, threshold: float, last: bool) -> Verdict:
        """A regression needs an estimate past the threshold, and a slowdown that is certain. While more can
        be measured, it must certainly be half the threshold, so that a small one is seldom taken for it."""
        limit = math.log1p(-threshold / 100)
        if self.mean - self.margin > limit:
            return "pass"
        if self.mean < limit and self.mean + self.margin < (0 if last else limit / 2):
            return "regression"
        return "inconclusive"

    def detectable(self, threshold: float) -> float | None:
        """The smallest slowdown, in per cent, that a last look with this margin calls a regression."""
        return max(threshold, -percent(-self.margin)) if math.isfinite(self.margin) else None


@dataclass(frozen=True)
class Evidence:
    pairs: Sequence[Pair]
    estimate: Estimate | None
    threshold: float
    last: bool

    @property
    def verdict(self) -> Verdict:
        return self.estimate.verdict(self.threshold, self.last) if self.estimate else "inconclusive"


def sequential_estimate(ratios: Sequence[float], last: bool, least_deviation: float = 0.0) -> Estimate:
    """Student's interval, with the risk shared out among all looks.

    Look n gets 3 / (n (n + 1)) of it, which sums to 1 from the third on. The last look, which the clock
    chooses and not the data, gets all that the earlier ones have left.
    """
    count = len(ratios)
    if count < (2 if last else _FIRST_CHECK):
        return Estimate(fmean(ratios), math.inf)
    share = min(1.0, _FIRST_CHECK / count) if last else _FIRST_CHECK / (count * (count + 1))
    error = max(float(np.std(ratios, ddof=1)), least_deviation) / math.sqrt(count)
    return Estimate(fmean(ratios), t_quantile(RISK * share, count - 1) * error)


def estimate_of(pairs: Sequence[Pair], threshold: float, last: bool) -> Estimate:
    """Trimming keeps outside bursts out of the estimate, but would also hide a candidate that stalls now and
    then. So the untrimmed rates count instead where they alone are past the threshold, or clearly lower."""
    # A few pairs can agree by chance, more closely than the scatter within each of them allows.
    least_deviation = median(pair.error for pair in pairs)
    typical = sequential_estimate([pair.typical for pair in pairs], last, least_deviation)
    overall = sequential_estimate([pair.overall for pair in pairs], last, least_deviation)
    gap = sequential_estimate([pair.overall - pair.typical for pair in pairs], last)
    if gap.mean + gap.margin < 0:
        return overall
    if percent(overall.mean) < -threshold < percent(typical.mean):
        # Chosen for being the worse of two, so it carries the uncertainty of both its parts.
        return Estimate(overall.mean, typical.margin + gap.margin)
    return typical


def until_clear(
    source: Iterable[Pair], threshold: float, is_clear: Callable[[Evidence], bool] | None = None
) -> Evidence:
    """Take pairs until there are no more, or the estimate is clear: by default, until it has a verdict."""
    pairs: list[Pair] = []
    for pair in source:
        pairs.append(pair)
        found = Evidence(pairs, estimate_of(pairs, threshold, last=False), threshold, last=False)
        if is_clear(found) if is_clear else found.verdict != "inconclusive":
            return found
    return Evidence(pairs, estimate_of(pairs, threshold, last=True) if pairs else None, threshold, last=True)
