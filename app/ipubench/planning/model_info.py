"""What a workload tells the planner and the backends about its model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable


@dataclass(frozen=True)
class ModelInfo:
    """The defaults describe a model about which nothing is known."""

    parameters: int | None = None
    flops_per_sample: int | None = None
    """Of the forward and backward pass."""
    activation_bytes: Callable[[int], int] | None = None
    """An upper estimate of one sample's activation memory, given the bytes in one value."""
    size_keys: str = "a smaller model"
    """What to change when the weights do not fit in memory; it completes "use ..."."""
    joinable: bool = False
    """Micro-batches may be joined into one pass: the loss is a mean over samples, with no batch statistics."""
    rows_per_sample: int = 1
    """Rows that one sample adds to the model's matrix products, such as its sequence length."""
    uses_every_parameter: bool = False
    """Every trainable parameter gets a gradient in every pass, so DistributedDataParallel need not check."""
