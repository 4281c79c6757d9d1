"""The plain path: the model's costly operations, written as they are defined.

It uses only what PopTorch supports, with static shapes. The tuned paths override these methods, and must
give the same values and gradients. Activations are (batch, time, width) and heads (batch, head, time, size).
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Low enough to vanish in a softmax, and far from FLOAT16's limit.
MASKED = -1000.0


class Positions(NamedTuple):
    """The terms of relative attention, whose score is (q + content_bias)·k + (q + position_bias)·table."""

    table: Tensor
    content_bias: Tensor
    position_bias: Tensor


class Plain:
    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate) if rate else x

    def add_branch(self, x: Tensor, branch: Tensor, rate: float, weight: float) -> Tensor:
        """x + weight * dropout(branch)."""
        branch = self.dropout(branch, rate)
        return x + (branch if weight == 1 else weight * branch)

    def feed_forward(
        self,
        x: Tensor,
        expand: nn.Linear,
        activation: Callable[[Tensor], Tensor],
        rate: float,
        out: nn.Linear,
    ) -> Tensor:
        y: Tensor = out(self.dropout(activation(expand(x)), rate))
        return y

    def subsample(self, features: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
        """From (batch, time, bins) to (batch, time / 4, bins / 4, width)."""
        return F.relu(second(F.relu(first(features.unsqueeze(1))))).permute(0, 2, 3, 1)

    def depthwise(self, x: Tensor, convolution: nn.Conv1d) -> Tensor:
        y: Tensor = convolution(x.transpose(1, 2))
        return y.transpose(1, 2)

    def keys_and_values(self, memory: Tensor, project: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Graphcore's model applies its one projection twice, and so does this baseline."""
        return project(memory), project(memory)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, rate: float, positions: Positions | None
    ) -> Tensor:
        """`visible` broadcasts to (batch, head, query, key); with `positions` it is (batch, 1, 1, key)."""
        # Scaling the queries rather than the scores keeps FLOAT16 products in range.
        scale = 1 / math.sqrt(q.shape[-1])
        if positions is None:
            scores = (q * scale) @ k.transpose(2, 3)
        else:
            scores = ((q + positions.content_bias) * scale) @ k.transpose(2, 3)
            scores = scores + ((q + positions.position_bias) * scale) @ positions.table.transpose(2, 3)
        hidden = torch.logical_not(visible)
        weights = scores.masked_fill(hidden, MASKED).softmax(-1).masked_fill(hidden, 0.0)
        return self.dropout(weights, rate) @ v

    def smoothed_cross_entropy(self, logits: Tensor, labels: Tensor, on: float, off: float) -> Tensor:
        """For each position, against a target of `on` at the label and `off` elsewhere. In FLOAT32."""
        target = F.one_hot(labels, logits.shape[-1]).float() * (on - off) + off
        return -(target * logits.float().log_softmax(-1)).sum(-1)

    def ctc(self, logits: Tensor, frames: Tensor, labels: Tensor, label_count: Tensor) -> Tensor:
        """Summed over the batch, in FLOAT32."""
        log_probs = logits.float().log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(log_probs, labels, frames, label_count, reduction="sum")
