"""What the probe records of a step, and how that splits into phases. This does not import torch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Sequence

LOADER_KINDS = ("iter", "batch", "exhausted")


@dataclass
class Span:
    """One call in the training loop. Only an optimizer's span holds others, when it runs a closure."""

    kind: str
    """One of LOADER_KINDS, `forward`, `backward`, `optimizer`, or `device` for a PopTorch training model."""
    start: Any
    end: Any = None
    """Both are seconds, or CUDA events until the timeline has resolved them."""
    dataset: int = 0
    epoch: int = 0
    """Tells one iteration over a loader from all others."""
    samples: int | None = None
    """None if the batch's size cannot be known."""
    trained: bool = False
    """Whether a backward pass reached this forward pass's output."""
    evaluating: bool = False
    """Whether a module that is being trained ran in eval mode."""
    skipped: Any = False
    loss: Any = None


def phase_seconds(spans: Sequence[Span]) -> dict[str, float]:
    """The time in each kind of span. What lies between a forward pass and the backward pass is the loss."""
    seconds: dict[str, float] = defaultdict(float)
    optimizer_end = float("-inf")
    for span, following in zip(spans, [*spans[1:], None]):
        goes_on = span.kind == "forward" and following and following.kind in ("forward", "backward")
        length = (following.start if following and goes_on else span.end) - span.start
        seconds[span.kind] += length
        if span.start < optimizer_end:
            seconds["optimizer"] -= length
        elif span.kind == "optimizer":
            optimizer_end = span.end
    return dict(seconds)
