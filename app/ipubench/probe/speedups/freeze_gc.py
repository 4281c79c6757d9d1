"""Keep Python's garbage collector from walking, again and again, all the objects that set-up has made."""

from __future__ import annotations

import gc

FIX = "Call gc.freeze() once, just before the training loop, and remove any gc.collect() from the loop."


def applies() -> str | None:
    return None if gc.get_freeze_count() > 100_000 else "the garbage collector"


def enable() -> None:
    gc.freeze()


def disable() -> None:
    gc.unfreeze()
