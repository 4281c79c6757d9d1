"""What one rank reports of a measurement."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Iterable, Mapping, Optional, Sequence, Tuple

Counts = Mapping[str, float]
PHASES = ("loader_wait", "forward", "backward", "optimizer", "device", "other")


@dataclass(frozen=True)
class GeneratedBatch:
    """The generation for one batch of prompts."""

    prompts: int
    token_seconds: Tuple[float, ...]
    """The wait for each new token. The first one's starts at the batch's hand-over, and includes the prefill."""
    cache_bytes: Optional[int]


@dataclass(frozen=True)
class Step:
    samples: int
    seconds: float
    """From the end of the step before, so that steps add up to the wall time."""
    loader_seconds: float
    loss: Optional[float]  # pydantic evaluates this annotation, also on Python 3.8
    applied: int
    skipped: int
    peer_seconds: Optional[float]
    """None where the wait for other instances cannot be told from the backward pass."""
    latencies: Tuple[float, ...] = ()
    generated: Tuple[GeneratedBatch, ...] = ()
    work: Tuple[float, ...] = ()
    """In one of several ranks, the seconds of loading, forward and backward, without the waits for others."""


@dataclass(frozen=True)
class RankRecord:
    """Consecutive steps of one rank, of a config or of a script."""

    host: str
    steps: Sequence[Step]
    counts: Counts = field(default_factory=dict)
    """Named metrics that add up over steps and over ranks, such as tokens."""
    peak_memory_bytes: int = 0
    phases: Counts = field(default_factory=dict)
    """The seconds in each phase, where phases were timed."""
    validation_seconds: Optional[float] = None

    @property
    def seconds(self) -> float:
        return math.fsum(step.seconds for step in self.steps)


def total_phases(parts: Iterable[Counts]) -> dict[str, float]:
    seconds: Counter[str] = Counter()
    for part in parts:
        seconds.update(part)
    return dict(seconds)


def mean_phases(seconds: Counts, steps: int) -> dict[str, float]:
    """In the order of a step, without those that were never seen. An epoch's start counts as loader wait."""
    merged = total_phases([seconds, {"loader_wait": seconds.get("epoch_start", 0.0)}])
    return {name: merged[name] / steps for name in PHASES if merged.get(name)}
