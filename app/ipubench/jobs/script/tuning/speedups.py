"""Try the speed-ups that a survey of a script suggests, and write those that were kept as a patch."""

from __future__ import annotations

import contextlib
import math
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Collection, Iterable, Iterator, Sequence, Tuple

from ipubench.errors import Failure, InputError, RunError
from ipubench.host.scratch import scratch_folder
from ipubench.jobs.profile import breakdown, started_alone, with_workers
from ipubench.jobs.protocol import Job
from ipubench.jobs.script.job import ScriptJob
from ipubench.jobs.script.tuning.losses import CHECKED, Rejected, difference
from ipubench.jobs.script.tuning.patch import Patcher
from ipubench.jobs.script.tuning.source import NoPlace
from ipubench.jobs.script.tuning.surveyed import as_surveyed, leads, proposals
from ipubench.jobs.script.tuning.to_the_end import (
    ENDING_SECONDS,
    ShortRun,
    check_resumed,
    compare,
    hazard_in,
    short_run,
)
from ipubench.jobs.script.tuning.tuner import ScriptTuner, moves_loading, work_of
from ipubench.jobs.trial import JobEnded, OutOfTime, TrialError
from ipubench.jobs.tuning import (
    SMALLEST_GAIN,
    Candidate,
    Checked,
    Measured,
    Options,
    Search,
    Settings,
    Sides,
    survey_turn,
)
from ipubench.probe.facts import Seeding
from ipubench.probe.speedups.proposal import Change, Proposal, Risk
from ipubench.results.formatting import duration
from ipubench.results.tuning import Conclusion, Effect, Instruction, TrialRow, TuneOutcome

_Copies = Callable[[Seeding], Tuple[Job, Job]]
"""Gives two copies of the script to compare, seeded that way."""
_SHORT_RUN_STEPS = 500
"""A run of unknown length is taken to have this many."""
_COMPILING_SECONDS = 20.0
"""Compiling seldom takes less, so it is not tried where the whole run could not repay that."""


@dataclass(frozen=True)
class _Kept:
    changes: Sequence[Change]
    gain_percent: float

    def instruction(self, reason: str) -> Instruction:
        text = " ".join(change.instruction for change in self.changes)
        return Instruction(text=text, gain_percent=self.gain_percent, reason=reason)


class SpeedupTuner(ScriptTuner):
    surveys = True

    def __init__(self, script: ScriptJob, options: Options) -> None:
        super().__init__(script, options)
        self._patcher = Patcher(script.folder, script.command)
        self._kept: list[_Kept] = []
        self._risks: set[Risk] = set()
        """Of the candidate that is being tried."""
        self._measured: Measured | None = None
        """Of that candidate; None if its row came from the saved state."""
        self._tried: list[Settings] = []
        self._advised: list[Instruction] = []
        """What gained, but may not become part of the pick."""
        self._obstacles: dict[str, str | None] = {}
        self._files = contextlib.ExitStack()
        self._plain: ShortRun | None = None

    def candidates(self, search: Search) -> Iterator[Candidate]:
        yield Candidate({})
        tried, fallback = self._tried, None
        while proposal := fallback or next(self._proposals(search.whole_runs), None):
            tried.append(_settings(proposal.changes))
            self._risks, self._measured = {change.risk for change in proposal.changes}, None
            self._obstacles[self.label(tried[-1])] = next(
                filter(None, (each.obstacle for each in proposal.changes)), None
            )
            covers_epoch = "loading" in self._risks
            yield Candidate(
                {**self._kept_settings(), **tried[-1]}, tried[-1], "epoch" if covers_epoch else None
            )
            row = search.rows[-1]
            fallback = self._second_try(proposal, row)
            if row.gain and row is search.pick():
                self._kept.append(_Kept(proposal.changes, row.gain.percent))
                self._survey_pick(self._measured, search)
            elif row.gain and super().is_kept(row) and (reason := self._why_only_advised(row)):
                self._advised.append(_Kept(proposal.changes, row.gain.percent).instruction(reason))
        tried.append({})

    def _second_try(self, proposal: Proposal, row: TrialRow) -> Proposal | None:
        if row.error:
            return proposal.fallback
        companions = [change for change in proposal.companions if change.name not in self._kept_settings()]
        if companions and row.gain and row.gain.percent < -self.options.threshold:
            return Proposal(proposal.saving, [*proposal.changes, *companions])
        return None

    def untried(self) -> Sequence[str]:
        """The last that was begun has no row."""
        if not (self._tried and self._tried[-1]):
            return ()
        later = (_settings(proposal.changes) for proposal in self._proposals(whole_runs=False))
        return list(dict.fromkeys(map(self.label, [self._tried[-1], *later])))

    def job(self, settings: Settings, seeding: Seeding = CHECKED) -> ScriptJob:
        return self.script.seeded(seeding, settings)

    def sources(self) -> list[bytes]:
        return [self._patcher.originals.get(self._main_file, b"")]

    def is_kept(self, row: TrialRow) -> bool:
        is_coarser = row.gain and row.gain.effect == "lower precision"
        is_allowed = self.options.allows_lower_precision or not is_coarser
        return super().is_kept(row) and is_allowed and not self._why_only_advised(row)

    def _why_only_advised(self, row: TrialRow) -> str | None:
        """Later trials must not build on such a change."""
        if obstacle := self._obstacles.get(self.label(row.tried)):
            return obstacle
        gain, steps = row.gain, self._plain.most_steps if self._plain else None
        if gain and gain.one_time_seconds and (gain.steps_to_repay or math.inf) > (steps or _SHORT_RUN_STEPS):
            length = f"the run has at most {steps:,}" if steps else "the run's length is unknown"
            return (
                f"it costs {duration(gain.one_time_seconds)} once, which {gain.steps_to_repay or 0:,} steps "
                f"repay, and {length}"
            )
        return None

    def failure(self, candidate: Candidate, error: TrialError) -> str:
        if not candidate.settings:
            raise error
        return super().failure(candidate, error)

    def check(self, candidate: Candidate, measured: Measured, search: Search) -> Checked:
        self._measured, work, changes_loading = measured, work_of(measured), "loading" in self._risks
        if measured.gain is None:
            self.learn_start(candidate, measured, search)
            return Checked(work)
        # A change that gains nothing is not worth the further runs that a check may need.
        if (measured.gain <= SMALLEST_GAIN and not changes_loading) or "training" in self._risks:
            return Checked(work)
        if "precision" in self._risks and not self.options.allows_lower_precision:
            return Checked(work, "lower precision")  # it is checked by the run that allows it

        def copies(seeding: Seeding) -> tuple[Job, Job]:
            return self.job(self._kept_settings(), seeding), self.job(candidate.settings, seeding)

        base, other = measured.observed
        try:
            effect = self._effect((base, other), self._risks, copies, search)
        except Rejected as rejected:
            return Checked(work, rejection=str(rejected))
        is_reordered = (changes_loading or moves_loading(measured)) and effect != "lower precision"
        return Checked(work, "random order" if is_reordered else effect)

    def learn_start(self, start: Candidate, measured: Measured, search: Search) -> None:
        super().learn_start(start, measured, search)
        if not measured.observed[0].losses:
            raise InputError(
                "tune checks each change by the losses, and saw none: the script must call backward() on a "
                "tensor that holds one number"
            )
        if not self.is_seeded:
            raise InputError(
                "two copies of the script that were seeded alike gave different losses, so no change can be "
                "checked; replace any seed that it takes from the clock or the system by a fixed one"
            )
        self._survey_pick(measured, search)
        job = as_surveyed(self._surveyed, self._info, search.whole_runs)
        self._main_file = Path(job.facts.stack[0].file if job.facts.stack else "")
        self.training.has_dropout = bool(job.facts.model and job.facts.model.draws_random_numbers)
        self._patcher.facts = self._facts = job.facts
        search.log("running the script to its end, in shortened epochs")
        self._states = self._files.enter_context(scratch_folder("states"))
        self._plain = short_run(self.script, self._states, "plain", "plain", search.deadline, ENDING_SECONDS)
        self.script = replace(self.script, run_steps=self._plain.steps)
        # Read the files now, while the lines that the probe reported still hold.
        for proposal in proposals(job):
            self._patcher.obstacle(proposal.changes)
        with contextlib.suppress(NoPlace):
            self._patcher.read(str(self._main_file))

    def conclude(self, search: Search) -> Conclusion:
        in_patch: list[_Kept] = []
        instructions = list(self._advised)
        for kept in self._kept:
            if obstacle := self._hazard(kept) or self._patcher.obstacle(_changes([*in_patch, kept])):
                instructions.append(kept.instruction(obstacle))
            else:
                in_patch.append(kept)
        with self._files:
            outcome, effect = self._confirm_what_holds(in_patch, instructions, search)
        if outcome == "unconfirmed":
            instructions += (kept.instruction("time ran out before it was confirmed") for kept in in_patch)
        if edited := self._patcher.edited_since():
            raise RunError(
                f"{os.path.relpath(edited[0])} was edited while it was being tuned; run tune again"
            )
        # One trial cannot tell a gain under the threshold from noise.
        instructions = [each for each in instructions if each.gain_percent >= self.options.threshold]
        changes, notes = _changes(in_patch) if outcome == "faster" else [], []
        if files := self._patcher.files(changes):
            self.patch = self._patcher.patch(files)
        if changes and not (self._plain and self._plain.has_ended):
            notes.append(
                "The script's end could not be reached in shortened epochs, so it was checked in the source."
            )
            if self._plain and self._plain.obstacle:
                notes.append(f"This is what stopped the unpatched script: {self._plain.obstacle}")
        turn, has_workers = self._surveyed, bool(self._info.workers)
        step = breakdown([turn])
        if has_workers:
            step = with_workers(
                step, self.job(self._kept_settings()), turn.samples / turn.steps, search.final_deadline
            )
        return Conclusion(
            outcome=outcome,
            best=self._kept_settings(),
            changes=_settings(changes),
            notes=notes if changes or instructions else ["There is no patch, so nothing was written."],
            command=shlex.join(self.script.command),
            picked_command=shlex.join(self._patcher.in_own_terms(changes)[0]) if changes else None,
            patch=self.patch.decode(errors="replace") if self.patch else None,
            effect=effect,
            instructions=instructions,
            leads=leads(turn, step, has_workers),
        )

    def _confirm_what_holds(
        self, in_patch: list[_Kept], instructions: list[Instruction], search: Search
    ) -> tuple[TuneOutcome, Effect | None]:
        """A change that breaks the run is written another way if there is one, or else moves to `instructions`."""
        while in_patch:
            try:
                return self._confirm_patch(_changes(in_patch), search)
            except OutOfTime:
                return "unconfirmed", None
            except (TrialError, Rejected) as error:
                reason, at = f"as a patch, {Failure.of(error).summary}", self._first_failing(in_patch, search)
            own = {change.name for change in in_patch[at].changes if change.own} - self._patcher.declined
            before = self._patcher.in_own_terms(_changes(in_patch))
            self._patcher.declined |= own
            if self._patcher.in_own_terms(_changes(in_patch)) == before or self._patcher.obstacle(
                _changes(in_patch)
            ):
                instructions.append(in_patch.pop(at).instruction(reason))
        return "unchanged", None

    def _hazard(self, kept: _Kept) -> str | None:
        """Where the end cannot be reached, only the source can show that a change does not break it."""
        for change in kept.changes if not (self._plain and self._plain.has_ended) else ():
            if hazard_in(self._facts.source_files, change.own and change.own.hazard):
                self._patcher.declined.add(change.name)
            if line := hazard_in(self._facts.source_files, change.hazard):
                return f"it may break what {line} does, which a shortened run did not reach"
        return None

    def _kept_settings(self) -> Settings:
        return _settings(_changes(self._kept))

    def _survey_pick(self, measured: Measured | None, search: Search) -> None:
        if measured and measured.surveyed:
            self._surveyed, self._info = measured.surveyed, measured.infos[-1]
            return
        with started_alone(self.job(self._kept_settings()), search.deadline) as trial:
            try:
                self._surveyed, self._info = survey_turn(trial, search.deadline), trial.info
            except JobEnded as ended:
                raise ended.error from None

    def _proposals(self, whole_runs: bool) -> Iterator[Proposal]:
        """What helps depends on what has been kept, so the list is made anew each time."""
        job, steps = (
            as_surveyed(self._surveyed, self._info, whole_runs),
            self._plain and self._plain.most_steps,
        )
        for proposal in proposals(job):
            settings = _settings(proposal.changes)
            is_new = settings not in self._tried and not settings.items() <= self._kept_settings().items()
            most_saved = proposal.saving * job.step_seconds * (steps or math.inf)
            if is_new and not (proposal.is_slow_to_start and most_saved < _COMPILING_SECONDS):
                yield proposal

    def _effect(self, sides: Sides, risks: Collection[Risk], copies: _Copies, search: Search) -> Effect:
        return self.training.effect(sides, risks, lambda seeding: search.observe(copies(seeding)))

    def _first_failing(self, kept: Sequence[_Kept], search: Search) -> int:
        """The position of the change with which the patch begins to fail. Together, they all do."""
        with contextlib.suppress(OutOfTime):
            for at in range(len(kept) - 1):
                try:
                    with scratch_folder("patch") as scratch:
                        self._check_patch(_changes(kept[: at + 1]), scratch, search)
                except (TrialError, Rejected):
                    return at
        return len(kept) - 1

    def _check_patch(
        self, changes: Sequence[Change], scratch: Path, search: Search
    ) -> tuple[_Copies, Effect]:
        """The script and its patched copy, and what the patch does to the losses."""
        files, main = self._patcher.files(changes), self._main_file
        # Python looks for a script's modules beside the file that a link leads to, so the main file is copied too.
        unchanged = {main: self._patcher.originals[main]} if main in self._patcher.originals else {}
        script = replace(self.script, command=self._patcher.in_own_terms(changes)[0])
        patched, check_origin = script.patched({**unchanged, **files}, scratch)

        def copies(seeding: Seeding) -> tuple[Job, Job]:
            return self.script.seeded(seeding), patched.seeded(seeding)

        search.log("checking the patched copy")
        observed = search.observe(copies(CHECKED))
        check_origin()
        effect = self._effect(observed, {change.risk for change in changes}, copies, search)
        assert self._plain
        search.log("running it to its end, and resuming each side from the other's checkpoint")
        deadline = search.final_deadline
        run = short_run(
            patched,
            self._states,
            "patched",
            "plain",
            deadline,
            math.inf if self._plain.has_ended else ENDING_SECONDS,
        )
        compare(self._plain, run, effect, self.training.is_repeatable)
        # State with the same layout as the script's own needs no proof that it loads.
        if run.resumed and self._plain.resumed and run.resumed.layout != self._plain.resumed.layout:
            back = short_run(self.script, self._states, "back", "patched", deadline, 0)
            check_resumed(back, "the patched script's", effect)
        return copies, effect

    def _confirm_patch(self, changes: Sequence[Change], search: Search) -> tuple[TuneOutcome, Effect | None]:
        with scratch_folder("patch") as scratch:
            copies, effect = self._check_patch(changes, scratch, search)
            outcome, observed = search.confirm(copies(Seeding()), "the patched copy")
        if outcome != "faster":
            return outcome, None
        # The check gave loading its own random numbers. These pairs show what the script itself draws.
        is_reordered = any(change.reorders_later for change in changes) or (
            not self.training.are_close(observed)
            if effect == "rounding"
            else difference(observed[0].losses, observed[1].losses) > 0
        )
        return outcome, "random order" if is_reordered and effect != "lower precision" else effect


def _changes(kept: Iterable[_Kept]) -> list[Change]:
    return [change for each in kept for change in each.changes]


def _settings(changes: Iterable[Change]) -> Settings:
    return {change.name: change.value for change in changes}
