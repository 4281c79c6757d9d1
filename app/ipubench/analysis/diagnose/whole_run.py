"""The causes that lie outside a script's steps, and each cause's share of the whole run."""

from __future__ import annotations

from typing import Iterator, Sequence

from ipubench.results.diagnosis import Cause
from ipubench.results.formatting import long_duration
from ipubench.results.whole_run import PART_NAMES, RunAccount

_LARGE_SHARE = {"validation": 0.2, "checkpoint": 0.1, "other": 0.1, "start_up": 0.1, "ending": 0.2}
"""Of the run. A part is a cause from this share."""
_MOSTLY = 2 / 3
_LONG_START_SECONDS = 3.0
"""In one function. Imports take about this long, and a run's length may be unknown."""
_FIXES = {
    "validation": "Compute metrics once, after the last batch; or validate less often, or on fewer samples.",
    "checkpoint": "Save less often or less, or write in the background.",
    "other": "Make it cheaper, or run it less often.",
    "start_up": "Compute it once, save the result, and load that at each start.",
    "ending": "Make it cheaper.",
}


def with_run_shares(causes: Sequence[Cause], account: RunAccount | None) -> list[Cause]:
    """The causes in the steps, and those outside them."""
    if account is None:
        return list(causes)
    steps = account.share("steps") or 1.0
    # The survey counts an epoch's start among the steps, and the account counts it between the epochs.
    with_starts = steps + (account.share("other") or 0.0)
    causes = [_in_run(cause, with_starts if cause.kind == "worker_restart" else steps) for cause in causes]
    restarts = sum(cause.cost_percent for cause in causes if cause.kind == "worker_restart") / 100
    outside = list(_causes(account, restarts))
    # The survey has seen what came between its own steps, as a cost of those.
    known = {cause.where.rpartition(":")[0] for cause in outside}
    return outside + [
        cause
        for cause in causes
        if not (cause.kind == "function" and cause.where.rpartition(":")[0] in known)
    ]


def _in_run(cause: Cause, share: float) -> Cause:
    return cause.model_copy(update={"run_percent": cause.share_percent and cause.share_percent * share})


def _causes(account: RunAccount, restarts: float) -> Iterator[Cause]:
    """`restarts` is the share of the run that has been named as workers starting anew."""
    for part, least in _LARGE_SHARE.items():
        functions = [each for each in account.functions if each.part == part]
        share, largest = account.share(part), next(iter(functions), None)
        if part == "start_up":
            largest = next(
                (each for each in functions if not each.where.startswith(("import ", "from "))), None
            )
            if not (largest and largest.is_users and largest.seconds > _LONG_START_SECONDS):
                continue
            share = account.share(part, largest.seconds)
        if part == "other" and share and restarts:
            if restarts > _MOSTLY * share:
                continue
            share -= restarts
        if (share or 0) < least and not (part == "start_up" and share is None):
            continue
        what = f"{PART_NAMES[part].capitalize()} takes {_duration(account, part)}"
        yield Cause(
            kind=part if part != "other" else "between_epochs",
            where=largest.where if largest else f"its {PART_NAMES[part]}",
            share_percent=None,
            run_percent=share and 100 * share,
            what=f"{what}, of which {long_duration(largest.seconds)} is there." if largest else f"{what}.",
            fix="Validate less often, or on fewer samples."
            if largest and largest.in_torch and part == "validation"
            else _FIXES[part],
        )


def _duration(account: RunAccount, part: str) -> str:
    if part not in account.per_step:
        return long_duration(
            (account.start_up_seconds if part == "start_up" else account.ending_seconds) or 0
        )
    every = "an epoch" if account.steps_per_epoch else f"in {account.cycle_steps:,} steps"
    return f"{long_duration(account.per_step[part] * (account.cycle_steps or 1))} {every}"
