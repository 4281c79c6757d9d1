"""Let a GPU round the inputs of FLOAT32 matrix products to TF32, which its tensor cores can multiply."""

from __future__ import annotations

from typing import Iterator

import torch

from .proposal import Change, Proposal, Surveyed


def install(_: bool) -> None:
    torch.set_float32_matmul_precision("high")


def propose(job: Surveyed) -> Iterator[Proposal]:
    if job.facts.device == "cuda" and job.is_float32 and not job.facts.flags["tf32"]:
        code = 'torch.set_float32_matmul_precision("high")'
        change = Change(
            "tf32", True, f"Call {code} after the imports.", [job.after_imports(code)], "precision"
        )
        yield Proposal(0.35 * job.model_share, [change])
