"""Try a job's candidates one at a time, each against the pick so far, and save their rows as they end."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from ipubench.analysis.records import Comparison
from ipubench.analysis.tune.confirm import CONFIRM_SECONDS, confirm
from ipubench.analysis.tune.measure import Measurer
from ipubench.analysis.tune.state import SavedSearch
from ipubench.analysis.verdict import percent
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import OutOfTime, TrialError
from ipubench.jobs.tuning import Candidate, Measured, Sides, Tuner
from ipubench.results.tuning import Gain, TrialRow, TuneOutcome
from ipubench.trials.runner import TrialRunner

_CONFIRM_SHARE, _MOST_CONFIRM_SHARE = 1 / 3, 0.5
_CONFIRM_OVER_START = 4
"""Checking a patch runs what the first trial did, and confirming it takes several more pairs."""


@dataclass(frozen=True)
class Request:
    tuner: Tuner
    deadline: float
    state: Path
    """Holds the trials so far, for an interrupted search to resume from."""
    on_row: Callable[[TrialRow], None]
    log: Callable[[str], None]


class CandidateSearch:
    """The `Search` of jobs/tuning.py."""

    def __init__(self, request: Request, runner: TrialRunner, saved: SavedSearch) -> None:
        self._request, self._tuner, self._runner, self._saved = request, request.tuner, runner, saved
        self._measurer = Measurer(runner, request.tuner)
        self.rows: list[TrialRow] = []
        self.confirmation: Comparison | None = None
        self.log, self.final_deadline = request.log, request.deadline
        self._budget = request.deadline - time.monotonic()
        reserve = min(self._budget * _CONFIRM_SHARE, CONFIRM_SECONDS)
        self.deadline = request.deadline - reserve

    @property
    def whole_runs(self) -> bool:
        return self._runner.whole_runs

    def run(self) -> bool:
        """Returns whether the search ended in time."""
        with contextlib.suppress(OutOfTime):
            for candidate in self._tuner.candidates(self):
                self.rows.append(self._saved_or_new(candidate))
                self._request.on_row(self.rows[-1])
                self._reserve_for_confirming()
            return True
        return False

    def pick(self, *more: TrialRow) -> TrialRow | None:
        return self._tuner.pick(list(filter(self._tuner.options.meets_latency, [*self.rows, *more])))

    def check_latency_again(self) -> None:
        """The best of many candidates may have met the limit by luck, so it must do so again in a fresh process."""
        with contextlib.suppress(OutOfTime):
            while self._tuner.options.max_latency and (pick := self.pick()):
                self.log("checking the pick's latency again")
                again = self._try(Candidate(pick.settings, covers="run"), None, self.final_deadline)
                if self._tuner.options.meets_latency(again):
                    break
                failed = pick.model_copy(update={"latency_percentiles": again.latency_percentiles})
                self.rows[self.rows.index(pick)] = failed

    def observe(self, jobs: tuple[Job, Job]) -> Sides:
        base, other = self._measurer.untimed(jobs, self.final_deadline).observed
        return base, other

    def confirm(
        self, jobs: tuple[Job, Job], label: str, is_cheaper: bool = False
    ) -> tuple[TuneOutcome, Sides]:
        start, threshold = self._tuner.label({}), self._tuner.options.threshold
        self.log(f"confirming {label} against {start}")
        outcome, self.confirmation, observed = confirm(
            self._runner, jobs, (start, label), threshold, is_cheaper, self.final_deadline, self.log
        )
        return outcome, observed

    def _reserve_for_confirming(self) -> None:
        """A job that is slow to start needs more than the usual share."""
        if self._tuner.compares_losses and len(self.rows) == 1:
            needed = min(_CONFIRM_OVER_START * self.rows[0].seconds, _MOST_CONFIRM_SHARE * self._budget)
            self.deadline = min(self.deadline, self.final_deadline - needed)

    def _saved_or_new(self, candidate: Candidate) -> TrialRow:
        # Under a latency limit that no row meets yet, the fastest row serves for comparison.
        base = self.pick() or self._tuner.pick(self.rows)
        row = self._saved.find(candidate.settings) if base else None
        row = row or self._try(candidate, base, self.deadline)
        if not self.rows:
            self._saved.identify(self._tuner.identity())
        if not base:
            # The start is always measured again, to see whether the saved rates still hold.
            self._saved.check(row)
            if row.samples_per_sec and self._saved.find(candidate.settings):
                self.log(f"resuming after the {len(self._saved.rows)} trials in {self._request.state}")
        if saved := self._saved.find(candidate.settings):
            return saved.model_copy(update={"label": self._label(candidate)})
        self._saved.add(row)
        return row

    def _try(self, candidate: Candidate, base: TrialRow | None, last_deadline: float) -> TrialRow:
        """A candidate that fails or hangs is a row too. Raises OutOfTime at `last_deadline`."""
        start, seconds = time.monotonic(), self._tuner.options.trial_seconds
        # Nothing can be checked without the losses of the start, so it may take longer than a candidate.
        is_needed = self._tuner.compares_losses and not base
        deadline = last_deadline if is_needed else min(last_deadline, start + seconds)
        fields: dict[str, Any]
        try:
            fields = self._row_fields(candidate, base, self._measurer.measure(candidate, base, deadline))
        except OutOfTime:
            if deadline == last_deadline or time.monotonic() > last_deadline:
                raise
            fields = {"status": "timeout", "error": f"no result within {seconds:g} s"}
        except TrialError as error:
            fields = {"status": "failed", "error": self._tuner.failure(candidate, error)}
        row = TrialRow(
            settings=candidate.settings,
            tried=candidate.tried,
            label=self._label(candidate),
            seconds=time.monotonic() - start,
            **fields,
        )
        if row.gain and self.pick(row) is row:
            return row.model_copy(update={"gain": row.gain.model_copy(update={"is_kept": True})})
        return row

    def _row_fields(self, candidate: Candidate, base: TrialRow | None, measured: Measured) -> dict[str, Any]:
        checked, turn, info = self._tuner.check(candidate, measured, self), measured.turn, measured.infos[-1]
        rate, gain = turn.rate, None
        if base and base.samples_per_sec and measured.gain is not None:
            rate = base.samples_per_sec * math.exp(measured.gain)
            once = measured.one_time_seconds
            saved_per_step = turn.samples / turn.steps * (1 / base.samples_per_sec - 1 / rate)
            gain = Gain(
                percent=percent(measured.gain),
                effect=checked.effect,
                is_kept=False,
                one_time_seconds=once or None,
                steps_to_repay=math.ceil(once / saved_per_step) if once and saved_per_step > 0 else None,
            )
        return {
            "status": "rejected" if checked.rejection else "dropped" if measured.is_dropped else "ok",
            "error": checked.rejection,
            "samples_per_sec": rate,
            "loader_wait_fraction": turn.loader_seconds / turn.seconds if turn.loader_seconds else None,
            "latency_percentiles": measured.latency_percentiles,
            "backend": info.backend,
            "matmul_library": info.matmul_library,
            "work": checked.work,
            "gain": gain,
        }

    def _label(self, candidate: Candidate) -> str:
        return self._tuner.label(candidate.tried or candidate.settings)
