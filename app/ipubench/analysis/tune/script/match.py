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
"""A match runs through an epoch only if that takes each side less than this."""
_FEWEST_ROUNDS = 8
_SECONDS = 1.0, 8.0
_CLEAR_ERRORS = 3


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
            seconds = time.monotonic() - start
            has_losses = steps >= KEPT_LOSSES - 5  # the warm-up gives the others
            if not is_timed or math.isinf(base.step_seconds):
                if has_losses and (not is_timed or len(taken) == 2):
                    break
                continue
            pair, has_rounds = Pair.of(taken), len(taken) >= (_FEWEST_ROUNDS if seconds < _SECONDS[1] else 2)
            margin = _CLEAR_ERRORS * pair.typical_error
            if (
                has_rounds
                and pair.typical + margin < (-0.1 if epoch else SMALLEST_GAIN)
                and seconds > _SECONDS[0]
            ):
                break
            is_clear = (
                pair.typical - margin > SMALLEST_GAIN and pair.typical_error < 0.02 and seconds > _SECONDS[0]
            )
            # Whole epochs hold their starts in the right proportion.
            is_whole = not epoch or (steps >= epoch and (steps % epoch < turns[1].steps or steps > 4 * epoch))
            if has_rounds and has_losses and is_whole and (is_clear or seconds > _SECONDS[1]):
                break
    except JobEnded as ended:
        if len(taken) < 2:
            raise ended.error from None
    return taken, epoch
