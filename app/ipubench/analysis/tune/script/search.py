"""Try changes to a script one at a time, each against the best so far, and keep those that gain."""

from __future__ import annotations

import contextlib
import math
import re
import time
from dataclasses import replace
from typing import Any, Callable, Collection, Mapping, Sequence

from ipubench.analysis.records import Effect, Gain, TrialRow, Work
from ipubench.analysis.tune.script.losses import CHECKED, Rejected, Sides, TrainingCheck, difference
from ipubench.analysis.tune.script.match import SMALLEST_GAIN, Match, play
from ipubench.analysis.tune.script.request import ScriptRequest
from ipubench.analysis.tune.state import SavedSearch
from ipubench.analysis.verdict import percent
from ipubench.errors import InputError
from ipubench.host.machine import cpu_name
from ipubench.jobs.profile import started_alone
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import KEPT_LOSSES, JobEnded, OutOfTime, TrialError
from ipubench.probe.facts import Seeding
from ipubench.probe.speedups.proposal import Risk
from ipubench.trials.runner import TrialRunner

_DOUBTFUL_GAIN = math.log(1.06)
"""A gain under this is measured in a second pair, since each process has a speed offset of its own."""
_UNSEEDED = 1e-3
"""A GPU's unordered sums move a first loss by far less than this share, and other weights or data by more."""
_CONFIRM_SHARE, CONFIRM_SECONDS = 0.3, 120.0

Jobs = Callable[[Seeding], Sequence[Job]]
"""Gives two copies to compare, seeded that way."""


class ScriptSearch:
    """Making one measures the script against itself. It raises OutOfTime when the search's time is spent."""

    def __init__(self, request: ScriptRequest, runner: TrialRunner, words: Mapping[str, str]) -> None:
        """`words` fill the command of the script as it starts out."""
        self._request, self._runner, self._words = request, runner, words
        left = request.deadline - time.monotonic()
        self.deadline = request.deadline - min(left * _CONFIRM_SHARE, CONFIRM_SECONDS)
        start, job = time.monotonic(), request.script.seeded(CHECKED, words=words)
        self.first = play(runner, [job, job], self.deadline, is_timed=False, always_surveys=True)
        whole, (one, other) = self.first.pair.other, self.first.pair.observed
        self.is_seeded = bool(one.losses) and difference(one.losses, other.losses, 1) < _UNSEEDED
        self.check = TrainingCheck((one, other), self._losses_with)
        self.best = TrialRow(
            settings=dict(words),
            status="ok",
            samples_per_sec=whole.rate,
            loader_wait_fraction=whole.loader_seconds / whole.seconds if whole.loader_seconds else None,
            backend=self.first.pair.infos[1].backend,
            seconds=time.monotonic() - start,
            work=_work(self.first),
        )
        self.rows: list[TrialRow] = []

    def resume(self, sources: Sequence[bytes]) -> None:
        """Saved trials count only if the script's files, these `sources`, are as they were."""
        request = self._request
        described = request.script.command, request.vary, request.allows_lower_precision, cpu_name(), sources
        self.saved = SavedSearch(request.state, repr(described))
        if self.saved.rows and self.saved.still_holds(self.best):
            request.log(f"resuming after the {len(self.saved.rows)} trials in {request.state}")
            self.best = self.saved.rows[0]
        else:
            self.saved.add(self.best)
        self._add(self.best)

    def require_seeded(self) -> None:
        if not self.first.pair.observed[0].losses:
            raise InputError(
                "tune checks each change by the losses, and saw none: the script must call backward() on a "
                "tensor that holds one number"
            )
        if not self.is_seeded:
            raise InputError(
                "two copies of the script that were seeded alike gave different losses, so no change can be "
                "checked; replace any seed that it takes from the clock or the system by a fixed one"
            )

    def attempt(
        self,
        settings: dict[str, Any],
        jobs: Jobs,
        risks: Collection[Risk] | None,
        tried: dict[str, Any],
    ) -> tuple[TrialRow, Match | None]:
        """`jobs` gives the best so far and the candidate. Without `risks`, no change of the losses is rejected."""
        row, match, start = self.saved.find(settings), None, time.monotonic()
        if row is None:
            deadline = min(self.deadline, start + self._request.trial_seconds)
            outcome: dict[str, Any]
            try:
                match = self._measure(
                    jobs(CHECKED), deadline, covers_epoch=risks is None or "loading" in risks
                )
                outcome = self._outcome(match, risks, jobs)
            except OutOfTime:
                if time.monotonic() > self.deadline:
                    raise
                outcome = {
                    "status": "timeout",
                    "error": f"no result within {self._request.trial_seconds:g} s",
                }
            except TrialError as error:
                outcome = {"status": "failed", "error": _last_words(error.reason)}
            row = TrialRow(settings=settings, tried=tried, seconds=time.monotonic() - start, **outcome)
            self.saved.add(row)
        self._add(row)
        if row.gain and row.gain.is_kept:
            self.best = row
        return row, match

    def _add(self, row: TrialRow) -> None:
        self.rows.append(row)
        self._request.on_row(row)

    def _measure(self, jobs: Sequence[Job], deadline: float, covers_epoch: bool) -> Match:
        start, match = time.monotonic(), play(self._runner, jobs, deadline, covers_epoch)
        has_time = 2 * time.monotonic() - start < deadline
        if has_time and SMALLEST_GAIN / 2 < match.gain < _DOUBTFUL_GAIN + 2 * match.pair.typical_error:
            again = play(self._runner, jobs, deadline, covers_epoch)
            return replace(
                match, gain=(match.gain + again.gain) / 2, surveyed=match.surveyed or again.surveyed
            )
        return match

    def _outcome(self, match: Match, risks: Collection[Risk] | None, jobs: Jobs) -> dict[str, Any]:
        whole, is_kept, error = match.pair.other, match.gain > SMALLEST_GAIN, None
        effect: Effect | None = None
        # A change that gains nothing is not worth the further runs that a check may need.
        if is_kept or risks is None or "loading" in risks:
            try:
                effect = self._effect(match, risks, jobs)
            except Rejected as rejected:
                error = None if risks is None else str(rejected)
        if risks is not None and effect == "lower precision":
            is_kept &= self._request.allows_lower_precision
        return {
            "status": "rejected" if error else "ok",
            "error": error,
            "samples_per_sec": (self.best.samples_per_sec or 0.0) * math.exp(match.gain),
            "loader_wait_fraction": whole.loader_seconds / whole.seconds if whole.loader_seconds else None,
            "backend": match.pair.infos[1].backend,
            "work": _work(match),
            "gain": Gain(
                percent=percent(match.gain),
                effect=effect,
                is_kept=is_kept and not error,
                one_time_seconds=match.one_time_seconds or None,
                steps_to_repay=match.steps_to_repay,
            ),
        }

    def _effect(self, match: Match, risks: Collection[Risk] | None, jobs: Jobs) -> Effect:
        if risks is None:
            effect = self._effect_of_flags(match.pair.observed)
        else:
            effect = self.checked(match.pair.observed, risks, jobs)
        # In the trials, loading had random numbers of its own. In the script, workers draw other ones.
        moves_loading = "loading" in (risks or ()) or len({info.workers for info in match.pair.infos}) > 1
        return "random order" if moves_loading and effect != "lower precision" else effect

    def _effect_of_flags(self, sides: Sides) -> Effect:
        if not self.is_seeded:
            raise Rejected
        with contextlib.suppress(Rejected):
            return self.check.effect(sides, ["arithmetic"])
        return self.check.effect(sides, ["precision"])

    def checked(self, sides: Sides, risks: Collection[Risk], jobs: Jobs) -> Effect:
        def replay(seeding: Seeding) -> Sides:
            return play(self._runner, jobs(seeding), self._request.deadline, is_timed=False).pair.observed

        return self.check.effect(sides, risks, replay)

    def _losses_with(self, seeding: Seeding) -> Sequence[float]:
        job = self._request.script.seeded(seeding, words=self._words)
        with started_alone(job, self._request.deadline) as trial:
            with contextlib.suppress(JobEnded):
                trial.turn(max(KEPT_LOSSES - len(trial.observed().losses), 1), self._request.deadline)
            return trial.observed().losses


def _work(match: Match) -> Work:
    whole, observed = match.pair.other, match.pair.observed[1]
    return Work(
        samples_per_step=observed.largest_step,
        tokens_per_sample=whole.counts.get("padded_tokens", 0) * observed.ranks / whole.samples or None,
        parameters=observed.parameters,
        peak_memory_bytes=observed.peak_memory_bytes,
    )


def _last_words(reason: str) -> str:
    """The first line says when the script failed, and the last line of its output usually says why."""
    first, *output = reason.splitlines()
    errors = [line.strip(" |") for line in output if re.search("[Ee]rror|Exception", line)]
    return f"{first}: {errors[-1]}" if errors else first
