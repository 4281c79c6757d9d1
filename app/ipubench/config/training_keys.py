"""The config sections that describe how any model is trained. The defaults are Graphcore's."""

from __future__ import annotations

from typing import Optional

from typing_extensions import Annotated

from ipubench.config.fields import (
    Count,
    Dtype,
    Follows,
    Positive,
    Section,
    Seed,
)


class Trainer(Section):
    dtype: Annotated[Dtype, Follows("train_dataset.dtype")] = "FLOAT16"
    """Type to compute in; follows `train_dataset.dtype`. A CPU always computes in FLOAT32."""
    num_epochs: Count = 1
    """Length of the run, warm-up included, when `benchmark.steps` is null."""
    log_every_n_step: Count = 1
    """Steps between progress lines, where the output is not a terminal."""
    random_seed: Annotated[Seed, Follows("train_dataset.random_seed")] = 1234
    """Seed of the weights and of dropout; follows `train_dataset.random_seed`."""


class Optimizer(Section):
    lr: Positive = 0.002
    """Adam's peak learning rate."""
    loss_scaling: Positive = 1024.0
    """Factor on the loss that keeps small gradients representable. An update that overflows is skipped."""
    max_grad_norm: Optional[Positive] = 5.0
    """Limit on the gradient's norm; null for none."""


class Scheduler(Section):
    warmup_steps: Count = 25000
    """Steps over which the learning rate rises; after them it falls with the square root of the step."""
