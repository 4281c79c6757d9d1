"""Measures each setting in turns with the best so far, which stays alive, so that drift affects both alike."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace
from typing import Any, Mapping

from ipubench.analysis.records import TrialRow
from ipubench.analysis.tune.search import INSTANCES, Settings
from ipubench.errors import InputError
from ipubench.trials.client import OutOfTime, TrialError, TrialSpec, Turn, total
from ipubench.trials.pairs import Pair, Trial, TrialRunner, rounds, steps_for

_SECONDS = 3.0
_CLEAR_RATIO = math.log(1.25)


def with_settings(spec: TrialSpec, settings: Mapping[str, Any]) -> TrialSpec:
    keys = {key: value for key, value in settings.items() if key != INSTANCES}
    return replace(
        spec, overrides={**spec.overrides, **keys}, instances=settings.get(INSTANCES, spec.instances)
    )


class Baseline:
    def __init__(
        self, spec: TrialSpec, runner: TrialRunner, tie: float, trial_seconds: float, deadline: float
    ) -> None:
        self._spec, self._runner, self._tie = spec, runner, tie
        self._trial_seconds, self._deadline = trial_seconds, deadline
        self._best: TrialRow | None = None
        self._trial: Trial | None = None
        self._held = contextlib.ExitStack()

    def measure(self, settings: Settings, must_be_valid: bool) -> TrialRow:
        """A setting that fails is a row too, unless it is bad input and `must_be_valid`.

        Raises OutOfTime when the whole search's time is spent.
        """
        if self._best and not self._trial and not self._runner.whole_runs:
            (self._trial,) = self._held.enter_context(self._open(self._best.settings, self._deadline))
        start = time.monotonic()
        deadline = min(self._deadline, start + self._trial_seconds)
        found: dict[str, Any]
        with contextlib.ExitStack() as stack:
            trial = None
            try:
                (trial,) = stack.enter_context(self._open(settings, deadline))
                found = self._rate(trial, deadline)
            except OutOfTime:
                if deadline == self._deadline:
                    raise
                found = {"status": "timeout", "error": f"no result within {self._trial_seconds:g} s"}
            except TrialError as error:
                if must_be_valid and isinstance(error, InputError):
                    raise InputError(error.reason) from error
                found = {"status": "failed", "error": error.reason}
            row = TrialRow(settings=settings, seconds=time.monotonic() - start, **found)
            if trial and not row.samples_per_sec:
                self.close()  # the baseline may have been cut off in the middle of its own turn
            if self.consider(row) and not self._runner.whole_runs:
                self._trial, self._held = trial, stack.pop_all()
        return row

    def consider(self, row: TrialRow) -> bool:
        """Make this row the baseline if it is clearly the best so far."""
        to_beat = (self._best.samples_per_sec or 0.0) * (1 + self._tie) if self._best else 0.0
        if (row.samples_per_sec or 0.0) <= to_beat:
            return False
        self.close()
        self._best = row
        return True

    def close(self) -> None:
        self._held.close()
        self._trial = None

    def _open(self, settings: Settings, deadline: float) -> contextlib.AbstractContextManager[Any]:
        return self._runner.open([with_settings(self._spec, settings)], deadline)

    def _rate(self, trial: Trial, deadline: float) -> dict[str, Any]:
        status = "ok"
        if self._runner.whole_runs:
            self.close()  # the run may need the whole device
        if not (self._best and self._best.samples_per_sec and self._trial):
            count = 1 if self._runner.whole_runs else 3
            own = total([trial.turn(steps_for([trial], _SECONDS / 6), deadline) for _ in range(count)])
            rate = own.rate
        else:
            taken: list[tuple[Turn, Turn]] = []
            end = time.monotonic() + _SECONDS
            for turns in rounds(self._trial, trial, True, deadline):
                taken.append(turns)
                ratios = [math.log(other.rate / base.rate) for base, other in taken]
                status = "dropped" if max(ratios) < -_CLEAR_RATIO else "ok"
                if len(taken) % 2 == 0 and (status == "dropped" or time.monotonic() > end):
                    break
            pair = Pair.of(taken)
            own, rate = pair.other, self._best.samples_per_sec * math.exp(pair.typical)
        return {
            "status": status,
            "samples_per_sec": rate,
            "loader_wait_fraction": own.loader_seconds / own.seconds,
            "backend": trial.backend,
        }
