"""What a workload tells the planner and the backends about its model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable


@dataclass(frozen=True)
class ModelInfo:
    """The defaults describe a model about which nothing is known."""

    parameters: int | None = None
    frozen_parameters: int = 0
    flops_per_sample: int | None = None
    """Of the forward pass, and in training of the backward pass too."""
    activation_bytes: Callable[[int], int] | None = None
    """An estimate of one sample's activation memory, given the bytes in one value."""
    modules: tuple[str, ...] = ()
    """The dotted names of its modules. It may leave out all that a module holds, but not a part of that."""
    size_keys: str = "a smaller model"
    """What to change when the weights do not fit in memory; it completes "use ..."."""
    joinable: bool = False
    """Micro-batches may be joined into one pass: the loss is a mean over samples, with no batch statistics."""
    rows_per_sample: int = 1
    """Rows that one sample adds to the model's matrix products, such as its sequence length."""
    uses_every_parameter: bool = False
    """Every trainable parameter gets a gradient in every pass, so DistributedDataParallel need not check."""
    has_tuned_path: bool = False
    """It is ipubench's own, so with `benchmark.path: tuned` a backend may choose its matrix library."""

    @property
    def trainable_parameters(self) -> int | None:
        return None if self.parameters is None else self.parameters - self.frozen_parameters
