"""The config sections that describe how any model is trained. The defaults are Graphcore's."""

from __future__ import annotations

from typing import Literal, Optional

from typing_extensions import Annotated

from ipubench.config.fields import (
    Count,
    DropRate,
    Dtype,
    Follows,
    NonNegative,
    Positive,
    Section,
    Seed,
)


class Trainer(Section):
    dtype: Annotated[Dtype, Follows("train_dataset.dtype")] = "FLOAT16"
    """Type to compute in; follows `train_dataset.dtype`. A CPU ignores it."""
    num_epochs: Count = 1
    """Length of the run, warm-up included, when `benchmark.steps` is null."""
    log_every_n_step: Count = 1
    """Steps between progress lines, where the output is not a terminal."""
    random_seed: Annotated[Seed, Follows("train_dataset.random_seed")] = 1234
    """Seed of the weights and of dropout; follows `train_dataset.random_seed`."""


class Optimizer(Section):
    name: Literal["adam", "adamw", "sgd"] = "adam"
    """The optimizer."""
    lr: Positive = 0.002
    """The peak learning rate."""
    weight_decay: Optional[NonNegative] = None
    """Null is torch's default: 0.01 for `adamw`, and otherwise 0."""
    momentum: DropRate = 0.0
    """For `sgd` only."""
    loss_scaling: Positive = 1024.0
    """Factor on the loss that keeps small gradients representable. An update that overflows is skipped."""
    max_grad_norm: Optional[Positive] = 5.0
    """Limit on the gradient's norm; null for none."""

    @property
    def decay(self) -> float:
        if self.weight_decay is not None:
            return self.weight_decay
        return 0.01 if self.name == "adamw" else 0.0

    @property
    def state_values(self) -> int:
        """The values that the optimizer keeps for each parameter."""
        return int(self.momentum > 0) if self.name == "sgd" else 2


class Scheduler(Section):
    warmup_steps: Count = 25000
    """Steps over which the learning rate rises; after them it falls with the square root of the step."""
