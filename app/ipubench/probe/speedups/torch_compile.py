"""Compile the model in place, so that the names in its checkpoints stay the same."""

from __future__ import annotations

from typing import Iterator

from .hooks import at_first_pass
from .proposal import Change, Proposal, Surveyed


def install(_: bool) -> None:
    at_first_pass(lambda model: model.compile())


def propose(job: Surveyed) -> Iterator[Proposal]:
    facts = job.facts
    # Module.compile came with torch 2.2.
    if facts.model and facts.torch_version >= (2, 2) and "torch.compile" not in job.survey.in_use:
        edit = job.after_model("{}.compile()")
        if facts.framework == "transformers":
            edit = job.framework_argument("torch_compile", "True")
        change = Change(
            "torch_compile", True, "Call model.compile() when the model is made.", [edit], "arithmetic"
        )
        yield Proposal(0.2 * job.model_share, [change], is_slow_to_start=True)
