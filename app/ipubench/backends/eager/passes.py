"""How an update's micro-batches are grouped into forward and backward passes."""

from __future__ import annotations

import math
from typing import Iterator

from ipubench.config import Config
from ipubench.workloads.conformer import costs

# Gradients, a pass's own gradients before they are added, and Adam's two moments, all in FLOAT32.
_STATE_BYTES_PER_PARAMETER = 16


def micro_batches_per_pass(
    config: Config, *, free_bytes: int, bytes_per_value: int, enough_samples: int | None = None
) -> int:
    """How many micro-batches to join. A pass is not grown beyond `enough_samples`."""
    in_update = config.ipu_options.gradient_accumulation * config.ipu_options.num_replicas
    if config.benchmark.micro_batches_per_pass is not None:
        return min(config.benchmark.micro_batches_per_pass, in_update)
    if config.workload.model is not None or config.benchmark.path == "plain":
        return 1
    spare = free_bytes - _STATE_BYTES_PER_PARAMETER * costs.parameters(config)
    # Runs are compared with each other, so a small change in free memory must seldom change the choice:
    # the budget is rounded down to a power of two.
    budget = 2 ** int(math.log2(max(1, 0.9 * spare)))
    fitting = budget // costs.activation_bytes_per_sample(config, bytes_per_value)
    samples = fitting if enough_samples is None else min(fitting, enough_samples)
    most = max(1, samples // config.train_iterator.batch_size)
    # Equal passes have one shape, which kernels and compilers then prepare for once.
    return next(count for count in range(min(most, in_update), 0, -1) if in_update % count == 0)


def spans(start: int, stop: int, micro_batch: int, joined: int) -> Iterator[tuple[int, int]]:
    """The rows of each pass. A short last micro-batch is never joined to whole ones."""
    whole = stop - (stop - start) % micro_batch
    for first in range(start, whole, micro_batch * joined):
        yield first, min(first + micro_batch * joined, whole)
    if whole < stop:
        yield whole, stop
