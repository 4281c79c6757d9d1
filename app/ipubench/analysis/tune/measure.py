"""Measure one candidate in turns with the pick so far, so that the machine's drift affects both alike."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, replace
from statistics import median
from typing import Sequence

from ipubench.analysis.agreement import shown_in_turns
from ipubench.analysis.tune.latency import measure_latency
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import KEPT_LOSSES, JobEnded, Trial, TrialError
from ipubench.jobs.tuning import EPOCH_SECONDS, SMALLEST_GAIN, Candidate, Measured, Tuner, survey_turn
from ipubench.results.tuning import TrialRow
from ipubench.trials.coverage import is_covered, steps_to_cover
from ipubench.trials.free_plan import FreePlan
from ipubench.trials.loop import Rounds, run_freely, same_seconds, same_steps, take_turns
from ipubench.trials.runner import TrialRunner

_FEWEST_ROUNDS, _FEWEST_SECONDS = 8, 1.0
_CLEAR_ERRORS, _PRECISE_ERROR = 3, 0.02
_DOUBTFUL_GAIN = math.log(1.06)
"""A gain under this is measured in a second pair, since each process has a speed offset of its own."""
_HOPELESS_BEFORE_THE_END = -0.1
"""A change may gain only at an epoch's start, so it is given up before that only if it loses this much."""
_DROP_SECONDS, _DROP_RATIO = 0.4, 1.25
_ALONE_TURN_SECONDS = 0.5
_LOSS_STEPS = KEPT_LOSSES - 5
"""The warm-up gives the other losses."""


@dataclass(frozen=True)
class Measurer:
    runner: TrialRunner
    tuner: Tuner

    @property
    def _measures_pairs(self) -> bool:
        """A whole run may have to compile, so that of the pick is repeated only if its losses are needed."""
        return self.tuner.compares_losses or not self.runner.whole_runs

    def measure(self, candidate: Candidate, base: TrialRow | None, deadline: float) -> Measured:
        return self.runner.with_fallback(lambda: self._measure(candidate, base, deadline), deadline)

    def _measure(self, candidate: Candidate, base: TrialRow | None, deadline: float) -> Measured:
        start, job = time.monotonic(), self.tuner.job(candidate.settings)
        if base is None and self.tuner.compares_losses:
            return self.untimed([job, job], deadline, self.tuner.surveys)
        measured = self._timed(candidate, base, deadline)
        if measured.gain is None or not self._measures_pairs or 2 * time.monotonic() - start > deadline:
            return measured
        if SMALLEST_GAIN / 2 < measured.gain < _DOUBTFUL_GAIN + 2 * measured.gain_error:
            again = self._timed(candidate, base, deadline)
            assert again.gain is not None
            surveyed = measured.surveyed or again.surveyed
            return replace(measured, gain=(measured.gain + again.gain) / 2, surveyed=surveyed)
        return measured

    def untimed(self, jobs: Sequence[Job], deadline: float, surveys: bool = False) -> Measured:
        """Just enough steps to compare the losses."""
        with self.runner.open(jobs, deadline) as trials:
            rounds = take_turns(trials, deadline, same_steps(), _has_losses, fewest_rounds=2)
            measured = _measured(rounds)
            return _with_survey(measured, trials[-1], deadline) if surveys else measured

    def _timed(self, candidate: Candidate, base: TrialRow | None, deadline: float) -> Measured:
        jobs = [self.tuner.job(row.settings) for row in (base, candidate) if row]
        with self.runner.open(jobs, deadline) as trials:
            if base and self._measures_pairs:
                measured = self._in_turns(candidate, trials, deadline)
            else:
                measured = self._alone(candidate, trials[-1], deadline)
                if base and base.samples_per_sec:
                    measured = replace(measured, gain=math.log(measured.turn.rate / base.samples_per_sec))
            if self.tuner.surveys and (measured.gain or 0) > SMALLEST_GAIN:
                measured = _with_survey(measured, trials[-1], deadline)
            latency = measure_latency(trials[-1], measured.turn, self.tuner.options.max_latency, deadline)
        return replace(measured, latency_percentiles=latency)

    def _alone(self, candidate: Candidate, trial: Trial, deadline: float) -> Measured:
        to_cover = _steps_to_cover(candidate, [trial, trial], deadline)

        def is_enough(rounds: Rounds) -> bool:
            is_long_enough = (
                rounds.sides[0].steps >= to_cover and rounds.seconds > self.tuner.most_seconds / 2
            )
            return is_long_enough or self.runner.whole_runs

        return _measured(take_turns([trial], deadline, same_seconds(_ALONE_TURN_SECONDS), is_enough))

    def _in_turns(self, candidate: Candidate, trials: Sequence[Trial], deadline: float) -> Measured:
        to_cover = _steps_to_cover(candidate, trials, deadline)
        rounds = take_turns(
            trials,
            deadline,
            same_steps(),
            lambda rounds: self._is_dropped(rounds) or self._is_enough(candidate, rounds, to_cover),
            fewest_rounds=2,
        )
        pair, measured = rounds.pair(), _measured(rounds)
        # Stalls count where the trial ran far enough to meet the job's own. Small ones are usually the machine's.
        has_met_stalls = candidate.covers == "run" or 0 < to_cover <= pair.other.steps
        gain = pair.overall if has_met_stalls and abs(pair.stalls) > SMALLEST_GAIN else pair.typical
        before, after = (
            observed.warmup_seconds + turn.seconds
            for observed, turn in zip(measured.observed, (pair.base, pair.other))
        )
        # What its faster steps have saved so far would otherwise hide that much of the cost.
        saved = -math.expm1(-gain) * rounds.count * median(turn.seconds for turn in rounds.sides[0].turns)
        excess = after + max(saved, 0) - before * max(math.exp(-gain), 1)
        is_one_time = measured.observed[1].warmup_seconds and excess > max(1.0, before / 4)
        if not (rounds.job_ended or self.runner.whole_runs):
            gain += _unseen_gain(trials, gain, deadline)
        return replace(
            measured,
            gain=gain,
            gain_error=pair.typical_error,
            is_dropped=self._is_dropped(rounds),
            one_time_seconds=excess if is_one_time else 0.0,
        )

    def _is_dropped(self, rounds: Rounds) -> bool:
        """Under a latency limit, a candidate that is far slower than the best may still be the pick."""
        if self.tuner.compares_losses or self.tuner.options.max_latency or rounds.seconds < _DROP_SECONDS:
            return False
        return rounds.is_balanced and all(
            base.rate > _DROP_RATIO * other.rate for base, other in rounds.paired
        )

    def _is_enough(self, candidate: Candidate, rounds: Rounds, to_cover: int) -> bool:
        """Whether the candidate clearly loses, or has been measured well enough to be judged."""
        has_losses = _has_losses(rounds) or not self.tuner.compares_losses
        if self.runner.whole_runs:
            return has_losses and rounds.count >= 2
        is_late = rounds.seconds > self.tuner.most_seconds
        if rounds.seconds < _FEWEST_SECONDS or rounds.count < (2 if is_late else _FEWEST_ROUNDS):
            return False
        pair, side = rounds.pair(), rounds.sides[1]
        margin = _CLEAR_ERRORS * pair.typical_error
        if pair.typical + margin < (_HOPELESS_BEFORE_THE_END if to_cover else self.tuner.smallest_gain):
            return True
        is_clear = pair.typical - margin > SMALLEST_GAIN and pair.typical_error < _PRECISE_ERROR
        if not to_cover:
            has_covered = True
        elif candidate.covers == "run":
            has_covered = side.steps >= to_cover or rounds.seconds > 2 * EPOCH_SECONDS
        else:
            # Whole epochs hold their starts in the right proportion, and after four the rest hardly matters.
            epochs, rest = divmod(side.steps, to_cover)
            has_covered = epochs >= 4 or (epochs >= 1 and rest < side.turns[-1].steps)
        return has_losses and has_covered and (is_clear or is_late)


def _steps_to_cover(candidate: Candidate, trials: Sequence[Trial], deadline: float) -> int:
    """The steps of the run or the epoch that the candidate should cover; 0 if there is no time for that."""
    step_seconds = [trial.step_seconds for trial in trials]
    if candidate.covers == "run":
        seconds = min(EPOCH_SECONDS, (deadline - time.monotonic()) / 4)
        steps = steps_to_cover(trials[-1].info, seconds / sum(step_seconds))
        return steps if is_covered(trials[-1].info, steps) else 0
    epoch = trials[0].info.steps_per_epoch if candidate.covers else None
    return epoch if epoch and epoch * min(step_seconds) <= 2 * EPOCH_SECONDS else 0


def _unseen_gain(trials: Sequence[Trial], in_turns: float, deadline: float) -> float:
    """A script's own thread goes on reading while it is frozen, so only a free run shows the wait for it."""
    if any(trial.info.works_in_background and not trial.info.workers for trial in trials):
        steps, untimed = FreePlan().steps(trials, deadline - time.monotonic())
        try:
            blocked = run_freely(trials, deadline, steps, untimed, last_goes_first=False).blocked_change
        except TrialError as error:
            if not isinstance(error.__cause__, JobEnded):
                raise
        else:
            unseen = blocked - shown_in_turns(blocked, in_turns)
            return unseen if abs(unseen) > _DOUBTFUL_GAIN else 0.0
    return 0.0


def _has_losses(rounds: Rounds) -> bool:
    return rounds.sides[1].steps >= _LOSS_STEPS


def _measured(rounds: Rounds) -> Measured:
    side, trials = rounds.sides[-1], [side.trial for side in rounds.sides]
    # A whole run's latencies are percentiles, which cannot be summed with another's.
    turn = side.total if side.turns[1:] else side.turns[0]
    return Measured(turn, [trial.info for trial in trials], [trial.observed() for trial in trials])


def _with_survey(measured: Measured, trial: Trial, deadline: float) -> Measured:
    """It stays as it is if the trial is not alive between turns, or its job ends."""
    with contextlib.suppress(JobEnded):
        if trial.pid:
            return replace(measured, surveyed=survey_turn(trial, deadline))
    return measured
