"""What one rank reports of a measurement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional, Tuple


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
