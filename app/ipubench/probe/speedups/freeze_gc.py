"""Keep Python's garbage collector from walking, again and again, all the objects that set-up has made."""

from __future__ import annotations

import gc
from typing import Iterator

from .hooks import at_first_pass
from .proposal import Change, Proposal, Surveyed

FIX = "Call gc.freeze() once, just before the training loop, and remove any gc.collect() from the loop."


def applies() -> str | None:
    return None if gc.get_freeze_count() > 100_000 else "the garbage collector"


def enable() -> None:
    gc.freeze()


def disable() -> None:
    gc.unfreeze()


def install(_: bool) -> None:
    at_first_pass(lambda _: enable())


def propose(job: Surveyed) -> Iterator[Proposal]:
    if job.suspicion("freeze_gc"):
        change = Change("freeze_gc", True, FIX, [job.before_loop("gc.freeze()", "gc")])
        yield Proposal(job.share("garbage_collection"), [change])
