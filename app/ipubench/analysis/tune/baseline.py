"""Measure each setting in turns with the best one so far, so that the machine's drift affects both alike."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any, Mapping, Sequence

from ipubench.analysis.records import TrialRow
from ipubench.analysis.tune.latency import measure_latency
from ipubench.analysis.tune.search import INSTANCES, Settings
from ipubench.errors import InputError
from ipubench.jobs.config.job import ConfigJob
from ipubench.jobs.trial import OutOfTime, Trial, TrialError, Turn, total
from ipubench.trials.coverage import is_covered, steps_to_cover, with_untimed_stalls
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import Pair, Round, rounds, steps_for

_SECONDS = 3.0
_COVERING_SECONDS = 15.0
"""A trial goes on to the end of the configured run, or of an epoch, if it can get there in about this time."""
_TURN_SECONDS = 0.5
_DROP_SECONDS = 0.4
_DROP_RATIO = math.log(1.25)
_REAL_STALLS = math.log(1.05)
"""Stalls that change a rate by less than this usually come from the machine, so they are ignored."""


def with_settings(job: ConfigJob, settings: Mapping[str, Any]) -> ConfigJob:
    keys = {key: value for key, value in settings.items() if key != INSTANCES}
    return replace(job.with_settings(keys), instances=settings.get(INSTANCES, job.instances))


@dataclass
class Baseline:
    """The best setting so far. Its process stays alive, to take turns with each new setting."""

    job: ConfigJob
    runner: TrialRunner
    tie: float
    """The share by which a setting must be faster to become the best."""
    trial_seconds: float
    deadline: float
    max_latency: float | None
    _best: TrialRow | None = None
    _trial: Trial | None = None
    _held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def measure(self, settings: Settings, must_be_valid: bool) -> TrialRow:
        """A setting that fails is a row too, unless it is bad input and `must_be_valid`.

        Raises OutOfTime when the whole search's time is spent.
        """
        if self._best and not self._trial and not self.runner.whole_runs:
            (self._trial,) = self._held.enter_context(self._open(self._best.settings, self.deadline))
        start = time.monotonic()
        deadline = min(self.deadline, start + self.trial_seconds)
        with contextlib.ExitStack() as stack:
            trial = None
            outcome: dict[str, Any]
            try:
                (trial,) = stack.enter_context(self._open(settings, deadline))
                rate, steps, is_dropped = self._rate(trial, deadline)
                outcome = {
                    "status": "dropped" if is_dropped else "ok",
                    "samples_per_sec": rate,
                    "loader_wait_fraction": steps.loader_seconds / steps.seconds,
                    "latency_percentiles": measure_latency(trial, steps, self.max_latency, deadline),
                    "backend": trial.info.backend,
                    "matmul_library": trial.info.matmul_library,
                }
            except OutOfTime:
                if deadline == self.deadline:
                    raise
                outcome = {"status": "timeout", "error": f"no result within {self.trial_seconds:g} s"}
            except TrialError as error:
                if must_be_valid and isinstance(error, InputError):
                    raise InputError(error.reason) from error
                outcome = {"status": "failed", "error": error.reason}
            row = TrialRow(settings=settings, seconds=time.monotonic() - start, **outcome)
            if trial and not row.samples_per_sec:
                self.close()  # the baseline may have been cut off in the middle of its own turn
            if self.consider(row) and not self.runner.whole_runs:
                self._trial, self._held = trial, stack.pop_all()
        return row

    def consider(self, row: TrialRow) -> bool:
        """Make this row the baseline if it is clearly the best so far."""
        to_beat = (self._best.samples_per_sec or 0.0) * (1 + self.tie) if self._best else 0.0
        if (row.samples_per_sec or 0.0) <= to_beat:
            return False
        self.close()
        self._best = row
        return True

    def reset(self) -> None:
        self.close()
        self._best = None

    def close(self) -> None:
        self._held.close()
        self._trial = None

    def _open(
        self, settings: Settings, deadline: float
    ) -> contextlib.AbstractContextManager[Sequence[Trial]]:
        return self.runner.open([with_settings(self.job, settings)], deadline)

    def _rate(self, trial: Trial, deadline: float) -> tuple[float, Turn, bool]:
        """The trial's rate, the total of its turns, and whether it was dropped early."""
        if self.runner.whole_runs:
            self.close()  # the run may need the whole device
            own = trial.turn(1, deadline)
            return own.rate, own, False
        if not (self._best and self._best.samples_per_sec and self._trial):
            own = _alone(trial, deadline)
            return own.rate, own, False
        # Under a latency limit, a setting that is far slower than the best may still be the pick.
        taken, is_dropped = _in_turns(self._trial, trial, deadline, may_drop=not self.max_latency)
        pair = Pair.of(taken)
        change = pair.overall if abs(pair.stalls) > _REAL_STALLS else pair.typical
        return self._best.samples_per_sec * math.exp(change), pair.other, is_dropped


def _covering_steps(trial: Trial, step_seconds: float, deadline: float) -> int:
    """The steps that cover the trial's run or whole epochs of it; 0 if there is no time for either."""
    seconds = min(_COVERING_SECONDS, (deadline - time.monotonic()) / 4)
    steps = steps_to_cover(trial.info, seconds / step_seconds)
    return steps if is_covered(trial.info, steps) else 0


def _alone(trial: Trial, deadline: float) -> Turn:
    turns: list[Turn] = []
    wanted = _covering_steps(trial, 2 * trial.step_seconds, deadline)
    while not turns or total(turns).steps < wanted or total(turns).seconds < _SECONDS / 2:
        turns.append(trial.turn(steps_for([trial], _TURN_SECONDS), deadline))
    return total(with_untimed_stalls(turns))


def _in_turns(best: Trial, trial: Trial, deadline: float, may_drop: bool) -> tuple[list[Round], bool]:
    """The rounds, and whether the trial was dropped early for being far behind in every one."""
    taken: list[Round] = []
    start, steps, is_behind = time.monotonic(), 0, may_drop
    wanted = _covering_steps(trial, best.step_seconds + trial.step_seconds, deadline)
    for base, other in rounds(best, trial, True, deadline):
        taken.append((base, other))
        steps, seconds = steps + other.steps, time.monotonic() - start
        is_behind = is_behind and math.log(other.rate / base.rate) < -_DROP_RATIO
        is_covered_enough = steps >= wanted or seconds > 2 * _COVERING_SECONDS
        is_done = seconds > _DROP_SECONDS if is_behind else seconds > _SECONDS and is_covered_enough
        if is_done and len(taken) % 2 == 0:
            break
    return taken, is_behind
