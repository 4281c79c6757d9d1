"""When a run is invalid, and its rate therefore means nothing."""

from __future__ import annotations

import math
from typing import Sequence

from ipubench.results.rank import Step


def why_invalid(steps: Sequence[Step], fewest_updates: int = 1) -> str | None:
    """Fewer steps than `fewest_updates` may all overflow, as they do while a loss scale is being lowered."""
    for step in steps:
        if step.loss is not None and not math.isfinite(step.loss):
            return f"invalid run: the loss became {step.loss}"
    skipped = sum(step.skipped for step in steps)
    if skipped and len(steps) >= fewest_updates and not any(step.applied for step in steps):
        return f"invalid run: all {skipped} weight updates overflowed and were skipped"
    return None
