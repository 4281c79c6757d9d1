"""How long a turn is, and the figures that the turns of two trials reduce to.

A round is one turn of each side. Ratios are natural logarithms of the other side's rate over the base's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import median
from typing import Iterable, Sequence, Tuple

import numpy as np
from numpy.typing import NDArray

from ipubench.jobs.trial import Observed, Trial, TrialInfo, Turn, total
from ipubench.trials.coverage import with_untimed_stalls

Round = Tuple[Turn, Turn]

_TURN_SECONDS = 0.015
"""Short enough that a change in the machine's speed, or a neighbour's burst, reaches both sides alike."""
_DISCARDING_TURN_SECONDS = 0.4
"""For a trial that discards its prefetched batches before each turn, which takes time too."""
LEAST_TIME_SHARE = 0.01
"""Where parts of a time are added up, noise could otherwise take the sum to zero or below."""
_TRIM = 0.2
_LONG_STALL = math.log(10)
"""A neighbour seldom makes one turn take ten times as long as even the slow ones."""
_LONG_WAIT_SECONDS = 0.25


def steps_for(trials: Sequence[Trial], seconds: float) -> int:
    """The number of steps that takes the slowest trial about this long, in whole strides."""
    stride = max(trial.stride for trial in trials)
    step_seconds = max(trial.step_seconds for trial in trials)
    # A step's time says nothing of what an epoch's start costs, so a longer turn stops at an epoch.
    epoch = min(trial.info.steps_per_epoch or math.inf for trial in trials)
    return stride * max(
        1, math.ceil(min(seconds / step_seconds, max(epoch, _TURN_SECONDS / step_seconds)) / stride)
    )


def turn_seconds(turns: Iterable[Turn]) -> float:
    """How long a turn should be, for trials that have taken these."""
    return _DISCARDING_TURN_SECONDS if any(turn.untimed_seconds for turn in turns) else _TURN_SECONDS


@dataclass(frozen=True)
class Pair:
    """What one pair of fresh processes showed."""

    base: Turn
    other: Turn
    typical: float
    """The trimmed mean over rounds. A burst of outside load hardly moves it, but neither does a stall."""
    typical_error: float = 0.0
    """The standard error of `typical`, from the scatter of its rounds."""
    stall_error: float = 0.0
    """The standard error of `stalls`, if every slow round was chance."""
    rounds: int = 1
    is_long: bool = False
    """Whether it ran as much of the configured run as the budget allows."""
    infos: tuple[TrialInfo, TrialInfo] = (TrialInfo(), TrialInfo())
    observed: tuple[Observed, Observed] = (Observed(), Observed())
    free_run: Pair | None = None
    """What the same processes showed before their turns, with each running freely."""
    blocked_change: float = 0.0
    """Only of a free run: the change that the time blocked and the page faults would make by themselves."""
    fault_change: float = 0.0
    """The part of that from page faults."""
    blocked_share: float = 0.0
    """Only of a free run: the share of the base's time in which its main thread was blocked."""
    running_ratio: float | None = None
    """Only of turns: the time for which the other side's main thread was not blocked, over the base's."""
    is_steadied: bool = False
    """Whether both sides kept freed memory in their turns."""
    shows_typical: bool = True
    long_stalls: Sequence[float] = ()
    """What each of the other side's far slower rounds adds to `stalls`, the largest first."""
    steps_alone: Pair | None = None
    """The same rounds without what saving and the ends of epochs added to them, if they added anything."""

    @property
    def overall(self) -> float:
        """Over all steps, as `train` counts them."""
        return math.log(self.other.rate / self.base.rate)

    @property
    def stalls(self) -> float:
        """What the trimmed rounds add."""
        return self.overall - self.typical

    def with_only_stalls(self, typical: float) -> Pair:
        """For sides that ran one after the other. The machine's drift is taken out by another pair's `typical`."""
        other = replace(self.other, seconds=self.other.seconds * math.exp(self.typical - typical))
        return replace(self, other=other, typical=typical, shows_typical=False)

    def with_steps_alone(self) -> Pair:
        if not self.steps_alone:
            return self
        alone = replace(self.steps_alone, is_long=self.is_long)
        return alone if self.shows_typical else alone.with_only_stalls(self.typical)

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> Pair:
        if not any(turn.between_seconds for both in rounds for turn in both):
            return cls._of(rounds)
        alone = [(_steps_alone(base), _steps_alone(other)) for base, other in rounds]
        return replace(cls._of(rounds), steps_alone=cls._of(alone))

    @classmethod
    def _of(cls, rounds: Sequence[Round]) -> Pair:
        bases, others = (with_untimed_stalls(turns) for turns in zip(*rounds))
        base, other = total(bases), total(others)
        ratios = np.log([theirs.rate / ours.rate for ours, theirs in zip(bases, others)])
        if len(rounds) == 1:
            return cls(base, other, float(ratios[0]), math.hypot(bases[0].error, others[0].error))
        cut = int(len(ratios) * _TRIM)
        kept = np.sort(ratios)[cut : len(ratios) - cut]
        # Each round's influence on the trimmed mean (Tukey and McLaughlin), and on the overall ratio.
        clipped = np.clip(ratios, kept[0], kept[-1])
        on_typical = (clipped - clipped.mean()) / len(kept)
        on_overall = _influence(others, other) - _influence(bases, base)
        correction = len(ratios) / (len(ratios) - 1)
        typical_variance = correction * np.sum(on_typical**2)
        stall_variance = correction * np.sum((on_overall - on_typical) ** 2)
        # A read goes on while its process is frozen, so it can end unseen during the other side's long wait.
        # Such waits therefore count as uncertain even where both sides have them in the same round.
        stall_variance += max(_long_waits(bases, base), _long_waits(others, other))
        return cls(
            base,
            other,
            float(kept.mean()),
            math.sqrt(typical_variance),
            math.sqrt(stall_variance),
            len(rounds),
            long_stalls=sorted(map(float, (on_overall - on_typical)[ratios < kept[0] - _LONG_STALL])),
        )


def _steps_alone(turn: Turn) -> Turn:
    return replace(turn, seconds=turn.seconds - turn.between_seconds, between_seconds=0.0)


def _influence(turns: Sequence[Turn], whole: Turn) -> NDArray[np.float64]:
    """The jackknife: how much the log rate falls when each turn is left out."""
    without = [(whole.samples - turn.samples) / (whole.seconds - turn.seconds) for turn in turns]
    return np.array([math.log(whole.rate / rate) * (1 - 1 / len(turns)) for rate in without])


def _long_waits(turns: Sequence[Turn], whole: Turn) -> float:
    """The sum of the squared shares of the time that unusually long waits for the loader took."""
    usual = 2 * median(turn.seconds for turn in turns) + _LONG_WAIT_SECONDS
    return sum((turn.loader_seconds / whole.seconds) ** 2 for turn in turns if turn.loader_seconds > usual)
