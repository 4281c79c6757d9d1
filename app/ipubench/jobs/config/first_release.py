"""What a gate must work out for itself when a side is ipubench's first release.

That release's trials answer with none of the fields that trial_protocol.py marks as added, and never profile.
"""

from __future__ import annotations

from dataclasses import replace

from ipubench.config import flatten
from ipubench.jobs.trial import TrialInfo

_WAKE_SECONDS = 0.005
"""More than it usually takes to wake a process and to read its answer."""


def completed(info: TrialInfo, known: TrialInfo) -> TrialInfo:
    return info if info.run_steps else replace(known, backend=info.backend, config=info.config)


def run_steps(seen: TrialInfo, whole_run: TrialInfo) -> int:
    """The length of the configured run. Every release's result gives the length of an epoch."""
    config = flatten(seen.config)
    epochs = config["trainer.num_epochs"] * (whole_run.steps_per_epoch or 0)
    return int(seen.run_steps or config["benchmark.steps"] or epochs)


def untimed_seconds(unexplained_seconds: float, step_seconds: float) -> float:
    """Such a trial takes two untimed steps if it discards prefetched batches, and otherwise none."""
    return unexplained_seconds if unexplained_seconds > step_seconds + _WAKE_SECONDS else 0.0
