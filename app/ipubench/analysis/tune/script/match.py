"""Measure a script against a changed copy of it, in one pair of fresh processes that see the same batches."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, replace
from typing import Sequence

from ipubench.jobs.profile import SURVEY_SECONDS
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import KEPT_LOSSES, JobEnded, Trial, Turn
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import Pair, Round, rounds, steps_for

SMALLEST_GAIN = math.log(1.025)
"""A smaller gain is within what two processes of one script differ by, and is not worth a line of the patch."""
EPOCH_SECONDS = 15.0
"""Changes that gain only at an epoch's start are tried on a shorter epoch. A match covers one of twice this."""
_FEWEST_ROUNDS = 8
_FEWEST_SECONDS, _MOST_SECONDS = 1.0, 8.0
_CLEAR_ERRORS, _PRECISE_ERROR = 3, 0.02
_HOPELESS_BEFORE_EPOCH_END = -0.1
"""A change to the loader may gain only at an epoch's start, so it is given up early only if it loses this much."""
_LOSS_STEPS = KEPT_LOSSES - 5
"""The warm-up gives the other losses."""


@dataclass(frozen=True)
class Match:
    pair: Pair
    gain: float
    """The logarithm of the changed copy's rate over the other's."""
    one_time_seconds: float
    """What the changed copy spent once, such as on compiling."""
    surveyed: Turn | None
    """Further steps of the changed copy, if it gained or they were asked for."""

    @property
    def steps_to_repay(self) -> int | None:
        saved = -math.expm1(-self.gain) * self.pair.base.seconds / self.pair.base.steps
        return math.ceil(self.one_time_seconds / saved) if saved > 0 and self.one_time_seconds else None


def play(
    runner: TrialRunner,
    jobs: Sequence[Job],
    deadline: float,
    covers_epoch: bool = False,
    is_timed: bool = True,
    always_surveys: bool = False,
) -> Match:
    """The changed copy is the second job. Unless `is_timed`, it only takes enough steps to compare the losses."""
    with runner.open(jobs, deadline) as (base, other):
        taken, epoch = _take_rounds(base, other, deadline, covers_epoch, is_timed)
        pair = replace(
            Pair.of(taken), infos=(base.info, other.info), observed=(base.observed(), other.observed())
        )
        gain = pair.overall if epoch and pair.other.steps >= epoch else pair.typical
        surveyed = None
        if other.pid and (always_surveys or (is_timed and gain > SMALLEST_GAIN)):
            with contextlib.suppress(JobEnded):
                surveyed = survey(other, deadline)
    before = pair.observed[0].warmup_seconds + pair.base.seconds
    after = pair.observed[1].warmup_seconds + pair.other.seconds
    excess = after - before * max(math.exp(-gain), 1)
    return Match(pair, gain, excess if excess > max(1.0, before / 4) else 0.0, surveyed)


def survey(trial: Trial, deadline: float) -> Turn:
    return trial.turn(max(steps_for([trial], SURVEY_SECONDS), 2), deadline, "survey")


def _take_rounds(
    base: Trial, other: Trial, deadline: float, covers_epoch: bool, is_timed: bool
) -> tuple[list[Round], int | None]:
    """The rounds, and the length of an epoch if they were to cover one."""
    epoch = base.info.steps_per_epoch if covers_epoch else None
    if not epoch or epoch * min(base.step_seconds, other.step_seconds) > 2 * EPOCH_SECONDS:
        epoch = None
    taken: list[Round] = []
    start, steps = time.monotonic(), 0
    try:
        for turns in rounds(base, other, True, deadline):
            taken.append(turns)
            steps += turns[1].steps
            if not is_timed:
                is_enough = steps >= _LOSS_STEPS
            elif math.isinf(base.step_seconds):
                is_enough = steps >= _LOSS_STEPS and len(taken) >= 2
            else:
                is_enough = _is_enough(taken, steps, time.monotonic() - start, epoch)
            if is_enough:
                break
    except JobEnded as ended:
        if len(taken) < 2:
            raise ended.error from None
    return taken, epoch


def _is_enough(taken: Sequence[Round], steps: int, seconds: float, epoch: int | None) -> bool:
    """Whether the change clearly loses, or has been measured well enough to be judged."""
    is_late = seconds > _MOST_SECONDS
    if seconds < _FEWEST_SECONDS or len(taken) < (2 if is_late else _FEWEST_ROUNDS):
        return False
    pair = Pair.of(taken)
    margin = _CLEAR_ERRORS * pair.typical_error
    if pair.typical + margin < (_HOPELESS_BEFORE_EPOCH_END if epoch else SMALLEST_GAIN):
        return True
    is_clear = pair.typical - margin > SMALLEST_GAIN and pair.typical_error < _PRECISE_ERROR
    # Whole epochs hold their starts in the right proportion, and after several the remainder hardly matters.
    is_whole = not epoch or (steps >= epoch and (steps % epoch < taken[-1][1].steps or steps > 4 * epoch))
    return steps >= _LOSS_STEPS and is_whole and (is_clear or is_late)
