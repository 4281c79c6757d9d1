"""Prove a patch beyond its first steps: resuming, validation, saving and the script's end, in shortened epochs."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping, Sequence

from ipubench.jobs.script.job import ScriptJob
from ipubench.jobs.script.run import ScriptRun
from ipubench.jobs.script.tuning.losses import WITHOUT_DROPOUT, Rejected, difference
from ipubench.jobs.script.whole_run.rehearsal import Rehearsal
from ipubench.probe.messages import Resumed
from ipubench.results.tuning import Effect

_STEPS_BEFORE_RESUMING = 4
ENDING_SECONDS = 40.0
_FAR_UPDATE = 0.3
"""Rounding moves an update by a few per cent, and bfloat16 by more. Mismatched state moves it by about 100%."""
_FAR_LOSSES = 0.25


@dataclass(frozen=True)
class ShortRun:
    has_ended: bool
    obstacle: str | None
    """What kept it from going on, if not the time."""
    steps: int | None
    """Of the real run."""
    most_steps: int | None
    """The same, or else what its loops allow."""
    losses: Sequence[float]
    fingerprints: Sequence[int]
    saved: Mapping[str, int]
    resumed: Resumed | None


def short_run(
    job: ScriptJob, folder: Path, name: str, resumes: str, deadline: float, ending_seconds: float
) -> ShortRun:
    """It saves its state in `folder` under `name`, and takes one step from the state that is called `resumes`.

    It goes on to its end if that takes less than `ending_seconds`.
    """
    rules = job.files and job.files._replace(shared=[*job.files.shared, str(folder)])
    run = ScriptRun(replace(job.seeded(WITHOUT_DROPOUT), files=rules, is_alone=True), is_paired=True)
    with contextlib.closing(run.process):
        run.process.start()
        run.first_step(deadline)
        run.warmed_up_at = 2
        run.advance(_STEPS_BEFORE_RESUMING - 1, deadline)
        run.read()
        answers = [] if run.predicts else run.take_aside(1, deadline, f"resume {name} {resumes} {folder}")[1]
        if ending_seconds:
            Rehearsal(run, deadline).run_to_end(ending_seconds)
    ledger, account = run.ledger, run.ledger.account()
    resumed = answers[0].resumed if answers else None
    return ShortRun(
        run.has_ended and not ledger.obstacle,
        ledger.obstacle,
        account.steps if account else None,
        ledger.most_steps,
        run.losses,
        run.fingerprints,
        run.saved,
        resumed,
    )


def check_resumed(run: ShortRun, whose: str, effect: Effect) -> None:
    most = _FAR_UPDATE * (2 if effect == "lower precision" else 1)
    if run.resumed and not run.resumed.distance < most:
        raise Rejected(f"after resuming {whose} checkpoint, the update is off by {run.resumed.distance:.0%}")


def compare(plain: ShortRun, patched: ShortRun, effect: Effect, is_repeatable: bool) -> None:
    """Raises Rejected unless both loaded, computed and saved the same."""
    check_resumed(patched, "the unpatched script's", effect)
    if not patched.has_ended and (plain.has_ended or (patched.obstacle and not plain.obstacle)):
        raise Rejected(patched.obstacle or "it does not reach its end")
    for number, (batch, changed) in enumerate(zip(plain.fingerprints, patched.fingerprints), 1):
        if batch != changed:
            raise Rejected(f"a later epoch loads other data (batch {number} of the shortened run)")
    # The step after resuming began from the same weights on both sides.
    losses = [
        [*run.losses[:_STEPS_BEFORE_RESUMING], *run.losses[_STEPS_BEFORE_RESUMING + 1 :]]
        for run in (plain, patched)
    ]
    apart = difference(losses[0], losses[1], len(losses[0])) if all(losses) else 0
    if apart > (0 if effect == "identical" and is_repeatable else _FAR_LOSSES):
        raise Rejected(f"the losses of later epochs differ by {100 * apart:.2g}%")
    for name in plain.saved.keys() & patched.saved.keys():
        if plain.saved[name] != patched.saved[name]:
            raise Rejected("its checkpoints hold tensors of other names, shapes or types")


def hazard_in(files: Sequence[str], pattern: str | None) -> str | None:
    """The first line of these files that matches."""
    for file in files if pattern else ():
        for number, text in enumerate(linecache.getlines(file), 1):
            if re.search(pattern or "", text.partition("#")[0]):
                return f"{os.path.relpath(file)}:{number}"
    return None
