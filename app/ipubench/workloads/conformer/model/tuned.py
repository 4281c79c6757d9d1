"""The tuned path: the same mathematics as the plain one, rearranged for the kernels of CPUs and GPUs."""

from __future__ import annotations

import math
from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ipubench.workloads.conformer.model.plain import MASKED, Plain, Positions

# A GPU's fastest kernels want the inner size of a product to be a multiple of this.
_ALIGNMENT = 8


class Tuned(Plain):
    def add_branch(self, x: Tensor, branch: Tensor, rate: float, weight: float) -> Tensor:
        return torch.add(x, self.dropout(branch, rate), alpha=weight)

    def subsample(self, features: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
        # With one input channel, the first convolution is a product of 3 x 3 patches and its weights.
        # That leaves the channels last, which is how the second one and the linear after it want them.
        # The bias is one more weight, which multiplies a column of ones.
        patches = features.unfold(1, 3, 2).unfold(2, 3, 2).flatten(3)
        weight = torch.cat([first.weight.flatten(1), first.bias[:, None]], 1)  # type: ignore[index]
        padded = 2 * _ALIGNMENT
        x = F.linear(F.pad(patches, (0, padded - 9), value=1.0), F.pad(weight, (0, padded - 10))).relu_()
        return F.relu(second(x.permute(0, 3, 1, 2)), inplace=True).permute(0, 2, 3, 1)

    def keys_and_values(self, memory: Tensor, project: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        shared = project(memory)
        return shared, shared

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, rate: float, positions: Positions | None
    ) -> Tensor:
        if positions is None:
            return F.scaled_dot_product_attention(q, k, v, visible, rate)
        # With no relative shift, (q + a)·k + (q + b)·p = (q + a)·(k + p) + (b - a)·p.
        table, a, b = (term.to(q.dtype) for term in positions)
        bias = ((b - a) * table).sum(-1, keepdim=True).to(q.dtype)
        # The fastest kernels take neither a mask nor a learned bias. Both are one number for each key, so
        # they go in an extra column of the keys, which multiplies a column of ones in the queries.
        size = q.shape[-1]
        extra = _ALIGNMENT - size % _ALIGNMENT
        bias = torch.where(visible.transpose(2, 3), bias, MASKED * math.sqrt(size))
        # The kernel divides by the square root of the widened size, and torch 2.0 has no `scale` argument.
        q = F.pad(q + a, (0, extra), value=1.0) * math.sqrt((size + extra) / size)
        k = torch.cat([k + table, F.pad(bias, (0, extra - 1))], -1)
        return F.scaled_dot_product_attention(q, k, F.pad(v, (0, extra)), None, rate)[..., :size]

    def smoothed_cross_entropy(self, logits: Tensor, labels: Tensor, on: float, off: float) -> Tensor:
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        return (off - on) * log_probs.gather(-1, labels[..., None]).squeeze(-1) - off * log_probs.sum(-1)

    def ctc(self, logits: Tensor, frames: Tensor, labels: Tensor, label_count: Tensor) -> Tensor:
        # An alignment visits only blank and the sample's own labels, so CTC runs on those columns alone.
        classes = F.pad(labels, (1, 0))
        columns = classes[:, None].expand(-1, logits.shape[1], -1)
        log_probs = logits.log_softmax(-1, dtype=torch.float32).gather(-1, columns)
        # A label that recurs must keep one column, since CTC treats equal neighbours specially.
        first_column = (labels[:, :, None] == classes[:, None]).int().argmax(-1)
        # torch's CTC gradient assumes normalised rows. Every alignment takes one value from each frame,
        # so normalising shifts the loss by a sum that is subtracted again below.
        counted = torch.arange(logits.shape[1], device=logits.device) < frames[:, None]
        shift = (log_probs.logsumexp(-1) * counted).sum()
        return super().ctc(log_probs, frames, first_column, label_count) - shift
