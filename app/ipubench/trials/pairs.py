"""Starting trials side by side, and letting two of them take turns."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from dataclasses import dataclass, replace
from typing import Any, Iterator, Mapping, Sequence, Union

import numpy as np

from ipubench.errors import RunError
from ipubench.trials.client import Exclusive, LiveTrial, OutOfTime, TrialSpec, Turn, WholeRuns, total

Trial = Union[LiveTrial, WholeRuns]

_TURN_SECONDS = 0.1
_LOADER_TURN_SECONDS = 0.4
"""Once a side has waited for its loader: a read that spans the end of a turn is partly lost to the clock."""
_SOME_WAIT = 0.1
_HANGS = 3
_PAIR_SECONDS = (1.0, 6.0)
_PAIR_SHARE = 1 / 30
"""A pair measures for this share of the budget; starting its processes takes about as long again."""
_TRIM = 0.2


class TrialRunner:
    """Opens trials, as live processes until it learns that they cannot share the device."""

    def __init__(self, specs: Sequence[TrialSpec]) -> None:
        self.whole_runs = any(spec.instances > 1 or spec.launcher for spec in specs)
        self._opened: list[Trial] = []

    @property
    def longest_answer(self) -> float:
        """The longest that any trial has taken to start or to end a turn."""
        return max((trial.longest_answer for trial in self._opened), default=0.0)

    @contextlib.contextmanager
    def open(self, specs: Sequence[TrialSpec], deadline: float) -> Iterator[Sequence[Trial]]:
        with contextlib.ExitStack() as stack:
            try:
                if not self.whole_runs:
                    # They import side by side, but only one at a time reaches for the device and warms up.
                    live = [stack.enter_context(contextlib.closing(LiveTrial(spec))) for spec in specs]
                    self._opened += live
                    for trial in live:
                        trial.warm(deadline)
            except Exclusive:
                stack.close()
                self._opened.clear()
                self.whole_runs = True
            if self.whole_runs:
                self._opened += map(WholeRuns, specs)
            yield self._opened[-len(specs) :]


def steps_for(trials: Sequence[Trial], seconds: float) -> int:
    """Steps that take about this long, in whole bursts of every trial's workers."""
    stride = max(trial.stride for trial in trials)
    step_seconds = max(trial.step_seconds for trial in trials)
    return stride * max(1, math.ceil(seconds / (step_seconds * stride)))


def rounds(base: Trial, other: Trial, base_first: bool, deadline: float) -> Iterator[tuple[Turn, Turn]]:
    """The same steps on each side, in the order AB, BA, AB, ..., in which a steady drift cancels."""
    seconds = _TURN_SECONDS
    for forwards in itertools.cycle([base_first, not base_first]):
        steps = steps_for([base, other], seconds)
        order = 1 if forwards else -1
        first, second = [trial.turn(steps, deadline) for trial in (base, other)[::order]][::order]
        if any(turn.loader_seconds > _SOME_WAIT * turn.seconds for turn in (first, second)):
            seconds = _LOADER_TURN_SECONDS
        yield first, second


@dataclass(frozen=True)
class Pair:
    """What one pair of processes showed. Ratios are logarithms of the other's rate over the base's."""

    base: Turn
    other: Turn
    typical: float
    """The trimmed mean over rounds, which a burst of outside load hardly moves."""
    configs: tuple[Mapping[str, Any], Mapping[str, Any]] = ({}, {})
    """As the two sides resolved them."""
    error: float = 0.0
    """The standard error of `typical`, from the scatter of its rounds; 0 if there is only one."""

    @property
    def overall(self) -> float:
        """Over all steps, so that a rare but long stall counts in full."""
        return math.log(self.other.rate / self.base.rate)

    @classmethod
    def of(cls, taken: Sequence[tuple[Turn, Turn]]) -> Pair:
        ratios = sorted(math.log(other.rate / base.rate) for base, other in taken)
        cut = int(len(ratios) * _TRIM)
        kept = ratios[cut : len(ratios) - cut]
        # Tukey and McLaughlin's error of a trimmed mean.
        scatter = float(np.std(np.clip(ratios, kept[0], kept[-1]), ddof=1)) if len(ratios) > 1 else 0.0
        error = scatter * math.sqrt(len(ratios)) / len(kept)
        bases, others = zip(*taken)
        return cls(total(bases), total(others), float(np.mean(kept)), error=error)


def fresh_pairs(runner: TrialRunner, base: TrialSpec, other: TrialSpec, deadline: float) -> Iterator[Pair]:
    """Pair after pair of new processes, until the deadline."""
    seconds = float(np.clip((deadline - time.monotonic()) * _PAIR_SHARE, *_PAIR_SECONDS))
    try:
        for base_first in itertools.cycle([True, False]):
            yield _pair(runner, base, other, base_first, seconds, deadline)
    except OutOfTime as late:
        # Pipelines let an inconclusive gate through, and must not do so for a side that hangs.
        if runner.longest_answer and late.waited > _HANGS * runner.longest_answer:
            raise RunError(
                f"{late.name} hangs: it gave no answer in {late.waited:.0f} s, "
                f"where no other took over {runner.longest_answer:.1f} s"
            ) from None


def _pair(
    runner: TrialRunner, base: TrialSpec, other: TrialSpec, base_first: bool, seconds: float, deadline: float
) -> Pair:
    order = 1 if base_first else -1
    with runner.open((base, other)[::order], deadline) as trials:
        ours, theirs = trials[::order]
        taken, end = [], time.monotonic() + seconds
        for turns in rounds(ours, theirs, base_first, deadline):
            taken.append(turns)
            if runner.whole_runs or (len(taken) % 2 == 0 and time.monotonic() > end):
                break
    return replace(Pair.of(taken), configs=(ours.config, theirs.config))
