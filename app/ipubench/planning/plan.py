"""Every number that follows from a config, worked out without running it and without torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Optional

from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.workloads.conformer import costs

_TORCH_PREFETCH = 2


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


@dataclass(frozen=True)
class Prefetch:
    """How a loader works ahead of the training step."""

    factor: int
    """Batches ahead for each worker, or for the one background thread."""
    batches: int
    """Batches ahead in all."""
    across_epochs: bool


@dataclass(frozen=True)
class Memory:
    """Estimated bytes for one instance. The user's own dataset or model counts as 0: its size is unknown."""

    batch: int
    loader: int
    shared: int
    """The part of `loader` that must fit in /dev/shm."""
    model: int
    """Weights, gradients and Adam's state."""
    activations: int
    """Of one micro-batch."""


def samples_per_step(config: Config) -> int:
    options = config.ipu_options
    per_update = config.train_iterator.batch_size * options.gradient_accumulation * options.num_replicas
    return per_update * options.device_iterations


def synthetic_length(config: Config, instances: int) -> int:
    return samples_per_step(config) * max(config.train_iterator.num_workers, 1) * 2 * instances


def make_plan(config: Config, instances: int, dataset_length: int | None) -> Plan:
    _check_lengths(config)
    step, benchmark = samples_per_step(config), config.benchmark
    steps_per_epoch = None if dataset_length is None else max(1, dataset_length // (step * instances))
    steps, warmup = benchmark.steps, benchmark.warmup_steps
    if steps is None:
        if steps_per_epoch is None:
            raise InputError("the dataset has no length, so an epoch has none either; set benchmark.steps")
        total = steps_per_epoch * config.trainer.num_epochs
        # Only a warm-up that was asked for can be too long; the default one makes room for itself.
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
        updates_per_step=updates,
        dataset_length=dataset_length,
        steps_per_epoch=steps_per_epoch,
        warmup_steps=warmup,
        steps=steps,
    )


def loader_name(config: Config, backend: str | None) -> str:
    asked = config.benchmark.loader
    return asked if asked != "auto" else "poptorch" if backend == "ipu" else "native"


def prefetch(config: Config, loader: str) -> Prefetch:
    iterator = config.train_iterator
    workers, options = iterator.num_workers, iterator.async_options
    wanted = options.buffer_size if iterator.async_mode else 0
    across_epochs = (
        bool(wanted) and options.load_indefinitely and (iterator.persistent_workers or not workers)
    )
    if loader == "poptorch":
        return Prefetch(_TORCH_PREFETCH, workers * _TORCH_PREFETCH + wanted, across_epochs)
    if not workers:
        ahead = wanted if loader == "native" else 0
        return Prefetch(ahead, ahead, across_epochs)
    factor = max(1, math.ceil(wanted / workers))
    return Prefetch(factor, factor * workers, across_epochs)


def memory(config: Config, backend: str | None, loader: str) -> Memory:
    """`backend` is None where there is no model."""
    encoder = config.encoder
    features = encoder.max_len * encoder.input_size * (2 if config.train_dataset.dtype == "FLOAT16" else 4)
    sample = 0 if config.workload.dataset else features + 8 * (2 * config.decoder.max_len + 3)
    batch = sample * samples_per_step(config)
    ahead = prefetch(config, loader).batches
    model = activations = 0
    if backend and not config.workload.model:
        half = backend != "cpu" and config.trainer.dtype == "FLOAT16"
        model = costs.parameters(config) * 4 * 4
        activations = (
            costs.activation_bytes_per_sample(config, 2 if half else 4) * config.train_iterator.batch_size
        )
    shared = batch * (ahead + 1) if ahead and loader != "native" else 0
    return Memory(batch, batch * (ahead + 2), shared, model, activations)


def _check_lengths(config: Config) -> None:
    if config.workload.model or config.benchmark.mode == "loader":
        return
    for key in ("encoder.max_len", "encoder.input_size"):
        if costs.subsampled(config.value(key)) < 1:
            raise InputError(f"{key} is {config.value(key)}, but the front end's convolutions need 7 or more")
    data = config.train_dataset
    if data.use_generated_data and not data.varied and not config.workload.dataset:
        # CTC leaves eos out, and needs a blank between equal labels.
        frames, needed = costs.subsampled(config.encoder.max_len), 2 * (config.decoder.max_len - 1) - 1
        if frames < needed:
            raise InputError(
                f"encoder.max_len is {config.encoder.max_len}, which leaves {frames} frames after subsampling, "
                f"but CTC needs {needed} to align the equal labels of decoder.max_len {config.decoder.max_len}; "
                f"raise encoder.max_len to {4 * needed + 3} or lower decoder.max_len"
            )
