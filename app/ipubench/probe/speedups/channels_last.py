"""Store convolutions' weights, and so their outputs, with the channels last, as the fastest kernels want."""

from __future__ import annotations

from typing import Iterator

import torch

from .hooks import at_first_pass
from .proposal import Change, Proposal, Surveyed


def install(_: bool) -> None:
    at_first_pass(lambda model: model.to(memory_format=torch.channels_last))  # type: ignore[call-overload]


def propose(job: Surveyed) -> Iterator[Proposal]:
    if (model := job.facts.model) and model.has_conv2d and not model.is_channels_last:
        code = "{}.to(memory_format=torch.channels_last)"
        instruction = f"Call {code.format('model')} when the model is made."
        change = Change("channels_last", True, instruction, [job.after_model(code, "torch")], "arithmetic")
        yield Proposal(0.35 * job.model_share, [change])
