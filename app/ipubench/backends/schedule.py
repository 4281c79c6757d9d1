"""The learning rate: a linear warm-up, then an inverse square root decay."""

from __future__ import annotations

from math import sqrt

from ipubench.config.training_keys import Optimizer, Scheduler


def learning_rate(optimizer: Optimizer, scheduler: Scheduler, step: int) -> float:
    """The rate for every update of a step, counted from 0."""
    # Graphcore's schedule has already advanced twice when its first step runs.
    progress = (step + 2) / scheduler.warmup_steps
    return optimizer.lr * min(progress, 1 / sqrt(progress))
