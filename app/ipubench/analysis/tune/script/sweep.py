"""Try every combination of values for the `{NAME}`s in a script's command."""

from __future__ import annotations

import contextlib
import itertools
import shlex
from functools import partial

from ipubench.analysis.records import TrialRow, TuneOutcome, Tuning
from ipubench.analysis.tune.confirm import QUOTED_MARGIN, confirm
from ipubench.analysis.tune.script.losses import CHECKED
from ipubench.analysis.tune.script.request import ScriptRequest
from ipubench.analysis.tune.script.search import CONFIRM_SECONDS, ScriptSearch
from ipubench.analysis.tune.state import RESUME_NOTE
from ipubench.errors import RunError
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import OutOfTime, TrialError
from ipubench.probe.facts import Seeding
from ipubench.trials.runner import TrialRunner

_TOKENS_APART = 1.25
"""Batches of padded text differ in their tokens a sample by less than this, over a trial."""


def sweep(request: ScriptRequest) -> Tuning:
    """The first combination that runs is the one to beat."""
    combinations = [dict(zip(request.vary, values)) for values in itertools.product(*request.vary.values())]
    failed: list[TrialRow] = []
    for at, first in enumerate(combinations):
        with contextlib.closing(TrialRunner([request.script.seeded(CHECKED, words=first)])) as runner:
            try:
                search = ScriptSearch(request, runner, first)
            except OutOfTime:
                raise RunError("time ran out before the first trial ended; raise --max-seconds") from None
            except TrialError as error:
                failed.append(TrialRow(settings=first, status="failed", error=error.reason, seconds=0))
                request.on_row(failed[-1])
            else:
                return _sweep(request, runner, search, combinations[at + 1 :], failed)
    raise RunError(f"every trial failed; the first: {failed[0].error}")


def _sweep(
    request: ScriptRequest,
    runner: TrialRunner,
    search: ScriptSearch,
    others: list[dict[str, str]],
    failed: list[TrialRow],
) -> Tuning:
    script, is_finished = request.script, False

    def jobs(base: dict[str, str], other: dict[str, str], seeding: Seeding) -> list[Job]:
        return [script.seeded(seeding, words=words) for words in (base, other)]

    sources = (script.folder / word for word in script.command if word.endswith(".py"))
    search.resume([path.read_bytes() for path in sources if path.is_file()])
    with contextlib.suppress(OutOfTime):
        for words in others:
            search.attempt(words, partial(jobs, search.best.settings, words), None, words)
        is_finished = True
    first, best = search.rows[0], search.best
    notes = [*search.saved.notes, *([] if is_finished else [RESUME_NOTE])]
    outcome: TuneOutcome = "unchanged" if is_finished else "unconfirmed"
    confirmation = None
    if any(_is_another_job(row, first, search.is_seeded) for row in search.rows[1:]):
        outcome = "table"
    elif best is not first:
        request.log("confirming the pick against the first combination")
        base, pick = jobs(first.settings, best.settings, Seeding())
        outcome, confirmation, _ = confirm(
            request, runner, (base, pick), ("the script", "the pick"), CONFIRM_SECONDS, QUOTED_MARGIN
        )
        notes += confirmation.notes
        if not (best.gain and best.gain.effect):
            notes.append(
                "The pick's losses differ from the first combination's; check that it learns as well."
            )
    if is_finished:
        request.state.unlink(missing_ok=True)
    changes = best.settings if outcome == "faster" else {}
    return Tuning(
        outcome=outcome,
        best={} if outcome == "table" else changes or first.settings,
        changes=changes,
        confirmation=confirmation,
        trials=[*failed, *search.rows],
        scaling=[],
        notes=notes,
        command=shlex.join(script.command),
    )


def _is_another_job(row: TrialRow, first: TrialRow, is_seeded: bool) -> bool:
    """Another batch size is the same job. Other losses at one batch size mean another model, input or recipe."""
    if not (row.work and first.work and row.gain):
        return False
    tokens = sorted([row.work.tokens_per_sample or 1, first.work.tokens_per_sample or 1])
    if row.work.parameters != first.work.parameters or tokens[1] > _TOKENS_APART * tokens[0]:
        return True
    return is_seeded and not row.gain.effect and row.work.samples_per_step == first.work.samples_per_step
