"""Have cuDNN time its algorithms for each shape of convolution, and keep the fastest."""

from __future__ import annotations

from typing import Iterator

import torch

from .hooks import at_first_pass
from .proposal import Change, Proposal, Surveyed


def install(_: bool) -> None:
    at_first_pass(lambda _: setattr(torch.backends.cudnn, "benchmark", True))


def propose(job: Surveyed) -> Iterator[Proposal]:
    facts = job.facts
    if (
        facts.device == "cuda"
        and facts.model
        and facts.model.has_conv2d
        and not facts.flags["cudnn.benchmark"]
    ):
        code = "torch.backends.cudnn.benchmark = True"
        edit = job.before_loop(code, "torch")
        change = Change(
            "cudnn_benchmark", True, f"Set {code} before the training loop.", [edit], "arithmetic"
        )
        yield Proposal(0.1 * job.model_share, [change])
