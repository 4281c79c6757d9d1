"""Run every nn.Conv2d with the channels last in memory, as the fastest kernels want.

To keep the gain in your own training, copy this file next to your script and write, after the imports:

    import channels_last
    channels_last.enable()

Only the activations change their layout. The weights keep theirs, and so do checkpoints and the optimizer's state.
Converting the weights too would break safetensors, and a fused optimizer that resumes an older checkpoint.
"""

import torch


def enable() -> None:
    torch.nn.Conv2d.forward = forward  # type: ignore[method-assign]


def forward(self, input: torch.Tensor) -> torch.Tensor:  # type: ignore[no-untyped-def]
    if input.dim() == 4:
        input = input.contiguous(memory_format=torch.channels_last)
    return self._conv_forward(input, self.weight, self.bias)  # type: ignore[no-any-return]


# The rest is for `ipubench tune`, which leaves it out of the copy in a patch.

from dataclasses import replace  # noqa: E402
from typing import Any  # noqa: E402

CONFIG_KEY = "benchmark.channels_last"


def propose(job: Any) -> Any:
    from . import keep_freed_memory
    from .proposal import OwnSetting

    if not ((model := job.facts.model) and model.has_conv2d and not model.is_channels_last):
        return []
    # A script's own setting converts the weights.
    own = OwnSetting(
        ("channels_last",), "false", True, r"safetensors\.torch\.save|save_file|parameters_to_vector"
    )
    found = job.copy_of(
        __file__, 0.35 * job.model_share, "arithmetic", own=None if "fused=True" in job.survey.in_use else own
    )
    # On a CPU it allocates other buffers, whose page faults can cost more than its kernels save.
    fewer_faults = keep_freed_memory.propose(job) if job.facts.device == "cpu" else []
    companions = [change for proposal in fewer_faults for change in proposal.changes]
    return [replace(proposal, companions=companions) for proposal in found]


def propose_settings(job: Any) -> Any:
    return job.for_model(CONFIG_KEY)
