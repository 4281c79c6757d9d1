"""Batch arithmetic: the size of a step, and the number of steps in an epoch and in the run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from ipubench.config import Config
from ipubench.errors import InputError


@dataclass(frozen=True)
class Plan:
    instances: int
    samples_per_step: int
    """In one instance."""
    global_batch_size: int
    """Samples behind one weight update, in the whole job."""
    updates_per_step: int
    dataset_length: Optional[int]
    """None for a stream of unknown length."""
    steps_per_epoch: Optional[int]
    warmup_steps: int
    steps: int
    """Measured steps."""


def samples_per_step(config: Config) -> int:
    options = config.ipu_options
    per_update = config.train_iterator.batch_size * options.gradient_accumulation * options.num_replicas
    return per_update * options.device_iterations


def synthetic_length(config: Config, instances: int) -> int:
    """Graphcore's formula: two steps for each worker."""
    return samples_per_step(config) * max(config.train_iterator.num_workers, 1) * 2 * instances


def make_plan(config: Config, instances: int, dataset_length: int | None) -> Plan:
    step, benchmark = samples_per_step(config), config.benchmark
    steps_per_epoch = None if dataset_length is None else max(1, dataset_length // (step * instances))
    steps, warmup = benchmark.steps, benchmark.warmup_steps
    if steps is None:
        if steps_per_epoch is None:
            raise InputError(
                "the dataset has no len(), so the number of steps in an epoch is unknown; set benchmark.steps"
            )
        total = steps_per_epoch * config.trainer.num_epochs
        # With the default warm-up, at least one step is always measured.
        steps = max(total - warmup, int("benchmark.warmup_steps" not in config.given()))
        if steps < 1:
            raise InputError(
                f"benchmark.warmup_steps is {warmup}, but the run has only {total} steps, so "
                "nothing would be measured; lower the warm-up, raise trainer.num_epochs or set benchmark.steps"
            )
    updates = config.ipu_options.device_iterations
    return Plan(
        instances=instances,
        samples_per_step=step,
        global_batch_size=step // updates * instances,
        updates_per_step=updates if benchmark.trains else 0,
        dataset_length=dataset_length,
        steps_per_epoch=steps_per_epoch,
        warmup_steps=warmup,
        steps=steps,
    )
