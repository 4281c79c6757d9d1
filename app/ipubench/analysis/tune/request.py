"""What any tuning is asked to do, of a config or of a script."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from ipubench.analysis.records import TrialRow


@dataclass(frozen=True)
class Request:
    vary: Mapping[str, Sequence[Any]]
    allows_lower_precision: bool
    threshold: float
    trial_seconds: float
    deadline: float
    state: Path
    """Holds the trials so far, for an interrupted search to resume from."""
    on_row: Callable[[TrialRow], None]
    log: Callable[[str], None]
