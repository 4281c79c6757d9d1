"""Finds the steps and the slow drift in a series of positive measurements, and sets its spikes aside.

The logarithms of the values are modelled as a level plus a few ramps; a step is a ramp of one point. ruptures
proposes steps. It knows nothing of drift, which it would cut into a staircase, so a local search then moves,
merges and drops its proposals, and the evidence for a step and for a drift is weighed at each one that is left.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Sequence, Tuple

import numpy as np

LASTING_POINTS = 4
"""A new level counts once this many points have it. A shorter excursion is a spike."""
FEWEST_POINTS = 2 * LASTING_POINTS

# These were chosen on the simulated histories of benchmarks/history.py.
_SPIKE_DEVIATIONS = 3.0
_PENALTY = 13.0
"""The fall in deviance that a change must bring. About 2% of flat histories of 100 points reach it."""
_DRIFT_PENALTY = 1.0
_PROPOSAL_PENALTY = 8.0
_STEP_ODDS, _DRIFT_ODDS = 5.0, 30.0
"""The Bayes factors from which a change is clearly a step, or clearly a drift. A drift needs more, because it
names no commit to look at."""
_NEAR_POINTS = 3

_LEAST_NOISE = 0.002
"""Peak memory can repeat to the byte, and then any difference at all would be significant."""
_CREDIBLE = 0.95
_MOST_RAMP_ENDS = 100
_MAD_TO_DEVIATION = 1.4826

_Ramp = Tuple[int, int]
"""The first and the last point that a change moves. They are the same for a step."""


@dataclass(frozen=True)
class Change:
    """Positions are indices into the series."""

    kind: Literal["step", "drift"]
    is_clear: bool
    """False if the change is real, but may be of the other kind."""
    before: float
    after: float
    at: int
    """The first point of the new level if this is a step; for a clear drift, the point where it starts."""
    last_before: int
    first_after: int
    """The change lies between these two points; for a step, with 95% probability."""

    @property
    def percent(self) -> float:
        return 100 * (self.after / self.before - 1)


@dataclass(frozen=True)
class Trend:
    changes: Sequence[Change]
    spikes: Sequence[int]
    fitted: Sequence[float]
    """The level at each point."""
    noise: float
    """The relative deviation of the points, other than spikes, from their level."""


@dataclass(frozen=True)
class _Classified:
    """A change, with positions in the series without spikes."""

    kind: Literal["step", "drift"]
    is_clear: bool
    ramp: _Ramp
    at: int
    span: _Ramp


def relative_noise(values: Sequence[float]) -> float:
    """The relative deviation of one value. Neighbours' differences show it whatever steps and spikes there are."""
    return float(_MAD_TO_DEVIATION * np.median(np.abs(np.diff(np.log(values)))) / math.sqrt(2))


def find_trend(values: Sequence[float], smallest_percent: float, least_noise: float = 0.0) -> Trend:
    """Needs `FEWEST_POINTS` values. Changes under `smallest_percent` are fitted, but not listed."""
    logs, least_noise = np.log(values), max(least_noise, _LEAST_NOISE)
    noise = max(relative_noise(values), least_noise)
    rough = _fit(logs, np.abs(logs - _running_median(logs)) > _SPIKE_DEVIATIONS * noise, noise, least_noise)
    # Find the spikes again from the fit, which beats a running median. Next to a step, either level is normal.
    noise = max(rough.noise, least_noise)
    levels = np.lib.stride_tricks.sliding_window_view(np.pad(np.log(rough.fitted), 1, mode="edge"), 3)
    is_spike = np.abs(logs[:, None] - levels).min(axis=1) > _SPIKE_DEVIATIONS * noise
    trend = _fit(logs, is_spike, noise, least_noise)
    return replace(
        trend, changes=[change for change in trend.changes if abs(change.percent) >= smallest_percent]
    )


def _fit(logs: Any, is_spike: Any, noise: float, least_noise: float) -> Trend:
    kept = np.flatnonzero(~is_spike)
    model = _RampModel(logs[kept], least_noise)
    ramps = model.improved(_proposed_steps(logs[kept], noise))
    classified = []
    for index in range(len(ramps)):
        classified.append(model.classify(ramps[:index] + ramps[index + 1 :]))
        ramps[index] = classified[-1].ramp
    design = model.design(ramps)
    sizes = np.linalg.lstsq(design, model.logs, rcond=None)[0]
    fitted = design @ sizes
    changes = []
    for change, size in zip(classified, sizes[1:]):
        before = math.exp(fitted[change.ramp[0] - 1])
        positions = (int(kept[at]) for at in (change.at, change.span[0] - 1, change.span[1]))
        changes.append(Change(change.kind, change.is_clear, before, before * math.exp(size), *positions))
    # A spike takes the level of the last point before it that is not one.
    levels = fitted[np.maximum(np.cumsum(~is_spike) - 1, 0)]
    return Trend(
        sorted(changes, key=lambda change: change.at),
        np.flatnonzero(is_spike).tolist(),
        np.exp(levels).tolist(),
        float(np.std(model.logs - fitted, ddof=1)),
    )


def _running_median(logs: Any) -> Any:
    """It follows a step exactly, and ignores an excursion of fewer than `LASTING_POINTS` points."""
    windows = np.lib.stride_tricks.sliding_window_view(logs, 2 * LASTING_POINTS - 1)
    return np.pad(np.median(windows, axis=1), LASTING_POINTS - 1, mode="edge")


def _proposed_steps(logs: Any, noise: float) -> list[_Ramp]:
    import ruptures  # slow to import, and only a long history needs it

    if len(logs) < FEWEST_POINTS:
        return []
    search = ruptures.BottomUp(model="l2", min_size=LASTING_POINTS, jump=1)
    return [(at, at) for at in search.fit_predict(logs / noise, pen=_PROPOSAL_PENALTY)[:-1]]


class _RampModel:
    """Least-squares fits of ramps to a series without spikes."""

    def __init__(self, logs: Any, least_noise: float) -> None:
        self.logs, self._least_variance, count = logs, least_noise**2, len(logs)
        steps = np.arange(LASTING_POINTS, count - LASTING_POINTS + 1)
        ends = np.unique(np.linspace(1, count - 1, _MOST_RAMP_ENDS).round().astype(int))
        first, last = np.meshgrid(ends, ends)
        is_slow = last - first + 1 >= FEWEST_POINTS - 1
        # The candidates: every step, then the drifts.
        self._first, self._last = np.r_[steps, first[is_slow]], np.r_[steps, last[is_slow]]
        self._lengths = lengths = self._last - self._first + 1
        self._squared_norms = count - 1 - self._last + (lengths + 1) * (2 * lengths + 1) / (6 * lengths)

    def design(self, ramps: Sequence[_Ramp]) -> Any:
        points = np.arange(len(self.logs))
        shapes = (np.clip((points - first + 1) / (last - first + 1), 0, 1) for first, last in ramps)
        return np.column_stack([np.ones(len(points)), *shapes])

    def improved(self, ramps: list[_Ramp]) -> list[_Ramp]:
        """Replace up to three neighbouring ramps by the best one, or by none, for as long as that helps."""
        if len(self.logs) < FEWEST_POINTS:
            return []
        cost, earlier = self._deviances(ramps)[0] + _penalty(ramps), math.inf
        while cost < earlier:
            earlier = cost
            for width in (1, 2, 3, 0):
                at = 0
                while at <= (len(ramps) - width if width else 0):
                    new_cost, new_ramps = self._best_with(ramps[:at] + ramps[at + width :])
                    if new_cost < cost - 1e-6:
                        cost, ramps = new_cost, new_ramps
                    else:
                        at += 1
        return ramps

    def classify(self, others: Sequence[_Ramp]) -> _Classified:
        """Decide whether the change that the `others` do not explain is a step or a drift."""
        deviances = self._deviances(others)[1]
        likelihoods = np.exp((deviances.min() - deviances) / 2)
        is_step = self._lengths == 1
        steps, drifts = likelihoods[is_step], likelihoods * ~is_step
        # A short drift can hardly be told from a step, so the prior favours the long ones.
        for_step, for_drift = steps.mean(), np.average(drifts, weights=~is_step * self._lengths**2)
        drift = self._candidate(drifts.argmax())
        if for_drift > _DRIFT_ODDS * for_step:
            return _Classified("drift", True, drift, drift[0], drift)
        chances = steps / steps.sum()
        first, last = np.searchsorted(np.cumsum(chances), [(1 - _CREDIBLE) / 2, (1 + _CREDIBLE) / 2])
        # Choose the position that most probably has the step near it, and among near equals the likeliest.
        near = np.convolve(chances, np.ones(2 * _NEAR_POINTS + 1))[_NEAR_POINTS:-_NEAR_POINTS]
        first, at, last = self._first[[first, np.clip((near + chances / 20).argmax(), first, last), last]]
        if for_drift > for_step:
            return _Classified("drift", False, drift, at, drift)
        return _Classified("step", bool(for_step > _STEP_ODDS * for_drift), (at, at), at, (first, last))

    def _best_with(self, ramps: list[_Ramp]) -> tuple[float, list[_Ramp]]:
        alone, with_one = self._deviances(ramps)
        costs = with_one + _PENALTY + _DRIFT_PENALTY * (self._lengths > 1)
        if alone <= costs.min():
            return alone + _penalty(ramps), ramps
        return costs.min() + _penalty(ramps), sorted([*ramps, self._candidate(costs.argmin())], key=sum)

    def _candidate(self, index: Any) -> _Ramp:
        return int(self._first[index]), int(self._last[index])

    def _deviances(self, ramps: Sequence[_Ramp]) -> tuple[float, Any]:
        """The deviance of these ramps alone, and with each candidate added."""
        basis = np.linalg.qr(self.design(ramps))[0]
        residuals = self.logs - basis @ (basis.T @ self.logs)
        # A ramp is the mean of the steps that it spans, so two running sums give every candidate's products.
        tails = np.cumsum(np.column_stack([residuals, basis])[::-1], axis=0)[::-1]
        sums = np.cumsum(tails, axis=0)
        products = (sums[self._last] - sums[self._first - 1]) / self._lengths[:, None]
        unexplained = self._squared_norms - (products[:, 1:] ** 2).sum(axis=1)
        gains = products[:, 0] ** 2 / np.where(unexplained > 1e-6, unexplained, np.inf)
        squares = residuals @ residuals
        return float(self._deviance(squares)), self._deviance(np.maximum(squares - gains, 0))

    def _deviance(self, squares: Any) -> Any:
        variance = np.maximum(squares / len(self.logs), self._least_variance)
        return len(self.logs) * np.log(variance) + squares / variance


def _penalty(ramps: Sequence[_Ramp]) -> float:
    return sum(_PENALTY + _DRIFT_PENALTY * (first < last) for first, last in ramps)
