"""Check what turns show against the same processes running freely.

Reads and timers go on while a side is frozen, and a steadied allocator takes no page faults. So each pair first
runs freely, one side after the other, and that gives two gaps. One is between the two changes in rate. It is as
noisy as the machine, and shows gross errors. The other is the change in time blocked and in page faults that the
turns do not account for. A neighbour hardly moves it, so it shows small errors too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Literal, Sequence

from ipubench.analysis.verdict import limit_of, sequential_estimate
from ipubench.results.statistics import t_quantile
from ipubench.trials.turns import LEAST_TIME_SHARE, Pair

Agreement = Literal["agree", "unknown", "suspect", "page faults", "disagree"]

_SHARE_OF_THRESHOLD, _SHARE_OF_CHANGE = 0.6, 0.2
"""A gap matters if it is larger than both."""
_SUSPECT_ERRORS, _GROSS_ERRORS = 2, 4
_RATES_DEVIATION, _UNSEEN_DEVIATION = 0.1, 0.04
"""Of the two gaps, as the ordinary jobs show them on a shared machine. A few pairs can agree better by chance."""
_LEAST_OFFSET = 0.01
"""Two processes of one job differ by at least this much."""


@dataclass(frozen=True)
class _Gap:
    values: Sequence[float]

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def deviation(self) -> float:
        return stdev(self.values) if self.values[1:] else 0.0

    @property
    def error(self) -> float:
        return self.deviation / math.sqrt(len(self.values))

    def is_certain(self, usual_deviation: float) -> bool:
        count = len(self.values)
        gross = _GROSS_ERRORS * math.hypot(self.deviation, usual_deviation) / math.sqrt(count)
        margin = sequential_estimate(self.mean, self.error, count - 1, last=False).margin
        return count > 1 and abs(self.mean) > min(gross, margin)


def check_turns(pairs: Sequence[Pair], change: float, threshold: float) -> Agreement:
    """`change` is what the turns estimate. `unknown` allows no pass, and `suspect` no verdict.

    With `page faults`, the turns would agree if they left the allocators alone.
    """
    runs = [(pair, pair.free_run) for pair in pairs if pair.free_run]
    if not runs:  # whole runs are free runs
        return "agree"
    if any(info.has_long_reads for pair in pairs for info in pair.infos):
        return "disagree"
    # A free run is too short to meet a long pair's rare stalls. Those are checked by repeating the pair freely.
    comparable = [pair.typical if pair.is_long else pair.overall for pair, _ in runs]
    limit, in_turns = limit_of(threshold), fmean(comparable)
    tolerance = max(-_SHARE_OF_THRESHOLD * limit, _SHARE_OF_CHANGE * abs(in_turns))
    rates = _Gap([free.overall - turns for turns, (_, free) in zip(comparable, runs)])
    shown = shown_in_turns(fmean(free.blocked_change for _, free in runs), in_turns)
    unseen = _Gap([free.blocked_change - shown for _, free in runs])
    faults = _Gap([free.fault_change if pair.is_steadied else 0.0 for pair, free in runs])
    if abs(faults.mean) > tolerance and faults.is_certain(_UNSEEN_DEVIATION):
        return "page faults"
    for gap, deviation in ((rates, _RATES_DEVIATION), (unseen, _UNSEEN_DEVIATION)):
        if abs(gap.mean) > tolerance and gap.is_certain(deviation):
            return "page faults" if abs(faults.mean) > abs(gap.mean) / 2 else "disagree"
    # Where the sides clearly differ in their waits, a timer may be firing too often, so a noisy gap is enough.
    waits = _Gap([free.blocked_change - free.fault_change for _, free in runs])
    if min(abs(waits.mean), abs(rates.mean)) > tolerance and waits.is_certain(_UNSEEN_DEVIATION):
        return "disagree"
    # Where a wait ends unseen in only some turns, they scatter far more than any machine makes free runs do.
    scatter = max(_RATES_DEVIATION, _GROSS_ERRORS * _Gap([free.overall for _, free in runs]).deviation)
    are_erratic = len(runs) > 1 and max(pair.typical_error for pair, _ in runs) > 2 * scatter
    if are_erratic or _appears_late([pair for pair, _ in runs], unseen, tolerance):
        return "disagree"
    # Only a gap that points against the verdict casts doubt on it. Turns can overstate a timer, but cannot hide it.
    against = [(rates, 1), (unseen, 1)] if change < limit else [(unseen, -1)]
    is_doubted = any(sign * gap.mean > max(tolerance, _SUSPECT_ERRORS * gap.error) for gap, sign in against)
    # However noisy the free runs are, they must leave half of a slowdown.
    if is_doubted or (change < limit and rates.mean > -change / 2):
        # A long stall that falls now in the turns and now in the free run scatters the gap too much ever to settle.
        return "disagree" if rates.deviation > _GROSS_ERRORS * _RATES_DEVIATION else "suspect"
    if len(runs) < 2:
        return "unknown"
    with_unseen = change + min(unseen.mean, 0)
    lowest = change + unseen.mean - t_quantile(0.1, len(runs) - 1) * unseen.error
    return "agree" if with_unseen > limit and lowest > 2 * limit else "unknown"


def shown_in_turns(blocked_change: float, in_turns: float) -> float:
    """The part of a free run's change in time blocked that the turns show too, as they do a sleep in the loop."""
    low, high = sorted([0.0, blocked_change])
    return min(max(in_turns, low), high)


def without_drift(free_runs: Sequence[Pair], in_turns: Sequence[Pair]) -> list[Pair]:
    """The free runs with their own waits, but with the ratio of computing that the turns showed.

    The machine's speed drifts between the two halves of a free run, and that moves computing, not waiting.
    """
    ratios = _Gap([pair.running_ratio for pair in in_turns if pair.running_ratio])
    if len(ratios.values) < 2:
        return []
    # That ratio's error is shared by all the free runs, so it does not shrink with their number.
    deviation = max(ratios.deviation, _LEAST_OFFSET) * math.sqrt(len(free_runs) / len(ratios.values))
    corrected = []
    for run in free_runs:
        waits, running = math.exp(-run.blocked_change) - math.exp(-run.fault_change), 1 - run.blocked_share
        time = max(1 + waits + running * (ratios.mean - 1), LEAST_TIME_SHARE)
        corrected.append(replace(run.with_only_stalls(-math.log(time)), typical_error=running * deviation))
    return corrected


def _appears_late(pairs: Sequence[Pair], unseen: _Gap, tolerance: float) -> bool:
    """A deep queue hides a slower reader until it is empty, which only a long pair's free run waits for."""
    is_late = [pair.is_long and any(info.works_in_background for info in pair.infos) for pair in pairs]
    early = [value for value, late in zip(unseen.values, is_late) if not late]
    least = 2 * tolerance + _GROSS_ERRORS * _Gap(early).deviation
    return any(late and -value > least for value, late in zip(unseen.values, is_late))
