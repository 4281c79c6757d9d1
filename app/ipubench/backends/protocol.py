"""What the runner needs from a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ipubench.config import Config


@dataclass(frozen=True)
class Setup:
    """Everything that a backend is built from."""

    model: torch.nn.Module
    """In FLOAT32 on the host, with the same starting weights in every instance."""
    config: Config
    """With the launcher's replica count in `ipu_options.num_replicas`."""
    instances: int = 1
    """Above 1 on a CPU or GPU, torch.distributed's default group is up, on gloo."""
    local_index: int = 0
    local_instances: int = 1


@dataclass(frozen=True)
class StepOutcome:
    """What one step did."""

    loss: float | None
    """The mean over this instance's micro-batches; None where the device returns none."""
    applied: int
    """Weight updates made."""
    skipped: int
    """Weight updates left out because the gradient overflowed."""
    peer_wait: float = 0.0
    """Seconds spent exchanging gradients, which includes waiting for slower instances."""


@dataclass(frozen=True)
class DeviceFacts:
    """What really ran, for the result."""

    name: str
    compute_dtype: str
    """FLOAT32, FLOAT16 or BFLOAT16."""
    path: str
    """tuned or plain."""
    micro_batches_per_pass: int = 1
    peak_memory_bytes: int | None = None
    """On the device, where it has memory of its own."""
    notes: tuple[str, ...] = ()
    """Sentences for the reader, such as that replicas ran in turn."""


class Executor(Protocol):
    """Owns the whole host step, because PopTorch compiles forward, backward and update into one call.

    A batch is what the loader yields: a tensor, or a sequence or mapping of fields, each with the step's
    samples along dimension 0. The model is called with those fields, by position or by name.
    """

    def compile(self, batch: Any) -> None:
        """Do the one-off work for batches like this one, without changing the weights."""

    def make_resident(self, batch: Any) -> Any:
        """A copy of the batch that outlives the loader, as near to the device as it can be."""

    def step(self, batch: Any) -> None:
        """Start `device_iterations` updates. The device may still be working when this returns."""

    def finish(self) -> StepOutcome:
        """Wait until the device has done the last step."""

    def matmul_flops(self) -> float | None:
        """Measure the device's rate on large matrix products, in FLOP/s, in well under a second."""

    def facts(self) -> DeviceFacts: ...

    def close(self) -> None: ...
