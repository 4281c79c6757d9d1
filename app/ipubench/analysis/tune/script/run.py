"""Search a script's speed-ups, write those that were kept as a patch, and measure the patched copy."""

from __future__ import annotations

import contextlib
import os
import shlex
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Sequence

from ipubench.analysis.records import Comparison, Effect, Instruction, TrialRow, TuneOutcome, Tuning
from ipubench.analysis.tune.confirm import QUOTED_MARGIN, confirm
from ipubench.analysis.tune.script.losses import CHECKED, Rejected, difference
from ipubench.analysis.tune.script.match import Match, play, survey
from ipubench.analysis.tune.script.patch import Patcher
from ipubench.analysis.tune.script.request import ScriptRequest
from ipubench.analysis.tune.script.search import CONFIRM_SECONDS, Jobs, ScriptSearch
from ipubench.analysis.tune.script.source import NoPlace
from ipubench.analysis.tune.script.surveyed import as_surveyed, leads, proposals
from ipubench.analysis.tune.state import RESUME_NOTE
from ipubench.errors import RunError
from ipubench.host.scratch import scratch_folder
from ipubench.jobs.profile import breakdown, started_alone, with_workers
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import JobEnded, OutOfTime, TrialError, TrialInfo, Turn
from ipubench.probe.facts import Seeding
from ipubench.probe.speedups.proposal import Change, Proposal
from ipubench.trials.runner import TrialRunner


@dataclass(frozen=True)
class _Kept:
    changes: Sequence[Change]
    row: TrialRow

    def instruction(self, reason: str) -> Instruction:
        assert self.row.gain
        text = " ".join(change.instruction for change in self.changes)
        return Instruction(text=text, gain_percent=self.row.gain.percent, reason=reason)


@dataclass
class _Proof:
    """What became of the changes that were kept."""

    outcome: TuneOutcome = "unchanged"
    in_patch: list[_Kept] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    patch: bytes | None = None
    confirmation: Comparison | None = None
    effect: Effect | None = None


class _Tuner:
    def __init__(self, request: ScriptRequest, runner: TrialRunner) -> None:
        self._request, self._runner = request, runner
        self._patcher = Patcher(request.script.folder, request.script.command)
        self._search = ScriptSearch(request, runner, {})
        self._search.require_seeded()
        self._kept: list[_Kept] = []
        self._turn, self._info = self._surveyed(self._search.first)
        job = as_surveyed(self._turn, self._info, self._runner.whole_runs)
        self._main_file = job.facts.stack[0].file if job.facts.stack else ""
        self._search.check.has_dropout = bool(job.facts.model and job.facts.model.draws_random_numbers)
        # Read the files now, while the lines that the probe reported still hold.
        for proposal in proposals(job):
            self._patcher.obstacle(proposal.changes)
        with contextlib.suppress(NoPlace):
            self._patcher.read(self._main_file)
        self._search.resume([self._patcher.originals.get(Path(self._main_file), b"")])

    def run(self) -> tuple[Tuning, bytes | None]:
        request, is_finished = self._request, False
        with contextlib.suppress(OutOfTime):
            self._climb()
            is_finished = True
        step = breakdown([self._turn])
        if self._info.workers:
            step = with_workers(step, self._job({}), self._turn.samples / self._turn.steps, request.deadline)
        proof = self._prove()
        notes = [*self._search.saved.notes, *(proof.confirmation.notes if proof.confirmation else ())]
        if is_finished:
            request.state.unlink(missing_ok=True)
        else:
            notes.append(RESUME_NOTE)
        changes = _settings(proof.in_patch) if proof.patch else {}
        tuning = Tuning(
            outcome="unconfirmed" if proof.outcome == "unchanged" and not is_finished else proof.outcome,
            best=_settings(self._kept),
            changes=changes,
            confirmation=proof.confirmation,
            trials=self._search.rows,
            scaling=[],
            notes=notes,
            command=shlex.join(request.script.command),
            patch=proof.patch.decode(errors="replace") if proof.patch else None,
            effect=proof.effect,
            instructions=proof.instructions,
            leads=leads(self._turn, step, bool(self._info.workers)),
        )
        return tuning, proof.patch

    def _job(self, settings: dict[str, Any], seeding: Seeding = CHECKED) -> Job:
        return self._request.script.seeded(seeding, {**_settings(self._kept), **settings})

    def _best_and(self, settings: dict[str, Any], seeding: Seeding) -> list[Job]:
        return [self._job({}, seeding), self._job(settings, seeding)]

    def _surveyed(self, match: Match | None) -> tuple[Turn, TrialInfo]:
        """Of the best so far."""
        if match and match.surveyed:
            return match.surveyed, match.pair.infos[1]
        with started_alone(self._job({}), self._search.deadline) as trial:
            try:
                return survey(trial, self._search.deadline), trial.info
            except JobEnded as ended:
                raise ended.error from None

    def _climb(self) -> None:
        tried: list[dict[str, Any]] = []
        fallback = None
        while proposal := fallback or self._next(tried):
            settings = {change.name: change.value for change in proposal.changes}
            tried.append(settings)
            jobs, risks = partial(self._best_and, settings), {change.risk for change in proposal.changes}
            row, match = self._search.attempt({**_settings(self._kept), **settings}, jobs, risks, settings)
            fallback = proposal.fallback if row.error else None
            if row is self._search.best:
                self._kept.append(_Kept(proposal.changes, row))
                self._turn, self._info = self._surveyed(match)

    def _next(self, tried: Sequence[dict[str, Any]]) -> Proposal | None:
        """What helps depends on what has been kept, so the list is made anew each time."""
        kept = _settings(self._kept)
        for proposal in proposals(as_surveyed(self._turn, self._info, self._runner.whole_runs)):
            settings = {change.name: change.value for change in proposal.changes}
            if settings not in tried and not settings.items() <= kept.items():
                return proposal
        return None

    def _prove(self) -> _Proof:
        proof = _Proof()
        for kept in self._kept:
            if obstacle := self._patcher.obstacle(_changes([*proof.in_patch, kept])):
                proof.instructions.append(kept.instruction(obstacle))
            else:
                proof.in_patch.append(kept)
        while proof.in_patch:
            try:
                with scratch_folder("patch") as scratch:
                    self._measure_patch(proof, scratch)
                break
            except (TrialError, Rejected) as error:
                reason = str(getattr(error, "reason", error)).splitlines()[0]
                culprit = proof.in_patch.pop(self._first_failing(proof.in_patch))
                proof.instructions.append(culprit.instruction(f"as a patch, {reason}"))
            except OutOfTime:
                proof.outcome = "unconfirmed"
                break
        if edited := self._patcher.edited_since():
            raise RunError(
                f"{os.path.relpath(edited[0])} was edited while it was being tuned; run tune again"
            )
        return proof

    def _first_failing(self, kept: Sequence[_Kept]) -> int:
        """The position of the change with which the patch begins to fail. Together, they all do."""
        with contextlib.suppress(OutOfTime):
            for at in range(len(kept) - 1):
                try:
                    with scratch_folder("patch") as scratch:
                        self._check_patch(_changes(kept[: at + 1]), scratch)
                except (TrialError, Rejected):
                    return at
        return len(kept) - 1

    def _check_patch(self, changes: Sequence[Change], scratch: Path) -> tuple[Jobs, Effect]:
        """The script and its patched copy, and what the patch does to the losses."""
        request = self._request
        files, main = self._patcher.files(changes), Path(self._main_file)
        # Python looks for a script's modules beside the file that a link leads to, so the main file is copied too.
        unchanged = {main: self._patcher.originals[main]} if main in self._patcher.originals else {}
        patched, check_origin = request.script.patched({**unchanged, **files}, scratch)

        def jobs(seeding: Seeding) -> list[Job]:
            return [script.seeded(seeding) for script in (request.script, patched)]

        request.log("checking the patched copy")
        checked = play(self._runner, jobs(CHECKED), request.deadline, is_timed=False)
        check_origin()
        return jobs, self._search.checked(checked.pair.observed, {change.risk for change in changes}, jobs)

    def _measure_patch(self, proof: _Proof, scratch: Path) -> None:
        request, changes = self._request, _changes(proof.in_patch)
        jobs, effect = self._check_patch(changes, scratch)
        request.log("measuring the patched copy against the script")
        base, other = jobs(Seeding())
        proof.outcome, proof.confirmation, observed = confirm(
            request,
            self._runner,
            (base, other),
            ("the script", "the patched copy"),
            CONFIRM_SECONDS,
            QUOTED_MARGIN,
        )
        if proof.outcome == "faster":
            # The check gave loading its own random numbers. These pairs show what the script itself draws.
            is_reordered = any(change.reorders_later for change in changes) or (
                not self._search.check.are_close(observed)
                if effect == "rounding"
                else difference(observed[0].losses, observed[1].losses) > 0
            )
            proof.patch = self._patcher.patch(self._patcher.files(changes))
            proof.effect = "random order" if is_reordered and effect != "lower precision" else effect


def tune_script(request: ScriptRequest) -> tuple[Tuning, bytes | None]:
    """The record, and the patch if there is one."""
    with contextlib.closing(TrialRunner([request.script.seeded(CHECKED)])) as runner:
        try:
            tuner = _Tuner(request, runner)
        except OutOfTime:
            raise RunError("time ran out before the first trial ended; raise --max-seconds") from None
        return tuner.run()


def _changes(kept: Sequence[_Kept]) -> list[Change]:
    return [change for each in kept for change in each.changes]


def _settings(kept: Sequence[_Kept]) -> dict[str, Any]:
    return {change.name: change.value for change in _changes(kept)}
