"""The Conformer for inference: its encoder, and greedy CTC decoding."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ipubench.workloads.conformer.model.conformer import Conformer, encode


class GreedyRecogniser(nn.Module):
    mean: Tensor
    inverse_deviation: Tensor

    def __init__(self, trained: Conformer) -> None:
        super().__init__()
        self.register_buffer("mean", trained.mean)
        self.register_buffer("inverse_deviation", trained.inverse_deviation)
        self.encoder, self.ctc_head = trained.encoder, trained.ctc_head

    def forward(self, key: Any, features: Tensor, feature_length: Tensor, *targets: Tensor) -> Tensor:
        """Each frame's token, or blank for a repeat or padding. The shape is static; the transcript is the rest."""
        memory, _, visible = encode(self, features, feature_length)
        best: Tensor = self.ctc_head(memory).argmax(-1)
        is_new = torch.logical_and(best != F.pad(best[:, :-1], (1, 0)), visible[:, 0, 0])
        return torch.where(is_new, best, torch.zeros_like(best))
