"""What the tuned path does differently for tensors on a CPU."""

from __future__ import annotations

import math
from typing import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ipubench.model.plain import MASKED, Positions
from ipubench.model.tuned import Tuned, fold_positions

_LEVELS = 2**16


def keep_mask(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """Ones and zeros in the shape of `like`, and the factor that makes up for the zeros.

    torch spends a Mersenne Twister draw on every element. This spends 16 bits of a faster generator, so
    the rate is met to 1 in 65,536. The seed comes from torch, so `torch.manual_seed` governs it.
    """
    count = like.numel()
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4))
    draws = torch.from_numpy(words.view(np.int16)[:count]).view(like.shape)
    mask = torch.ge(draws, dropped - _LEVELS // 2, out=like.new_empty(like.shape))
    return mask, _LEVELS / (_LEVELS - dropped)


class TunedForCpu(Tuned):
    """A model is built before its device is known, so each method looks at where its input is."""

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not (x.is_cpu and rate):
            return super().dropout(x, rate)
        mask, factor = keep_mask(x, rate)
        return x * mask.mul_(factor)

    def add_branch(self, x: Tensor, branch: Tensor, rate: float, weight: float) -> Tensor:
        if not (x.is_cpu and rate):
            return super().add_branch(x, branch, rate, weight)
        mask, factor = keep_mask(branch, rate)
        return torch.addcmul(x, branch, mask, value=weight * factor)

    def feed_forward(
        self,
        x: Tensor,
        expand: nn.Linear,
        activation: Callable[[Tensor], Tensor],
        rate: float,
        out: nn.Linear,
    ) -> Tensor:
        if not (x.is_cpu and rate):
            return super().feed_forward(x, expand, activation, rate, out)
        hidden = activation(expand(x))
        mask, factor = keep_mask(hidden, rate)
        y = torch.addmm(out.bias, (hidden * mask).flatten(0, 1), out.weight.t(), alpha=factor)
        return y.view_as(x)

    def depthwise(self, x: Tensor, convolution: nn.Conv1d) -> Tensor:
        if not x.is_cpu:
            return super().depthwise(x, convolution)
        weight = convolution.weight[:, :, None]
        y = F.conv2d(
            x[:, None].permute(0, 3, 1, 2), weight, None, 1, (0, weight.shape[-1] // 2), 1, x.shape[2]
        )
        return y.permute(0, 2, 3, 1).squeeze(1)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, rate: float, positions: Positions | None
    ) -> Tensor:
        if not q.is_cpu:
            return super().attend(q, k, v, visible, rate, positions)
        scale = 1 / math.sqrt(q.shape[-1])
        offset = torch.where(visible, 0.0, MASKED).to(q.dtype)
        if positions is not None:
            q, k, bias = fold_positions(q, k, positions)
            offset = offset + bias.transpose(2, 3) * scale
        scores = ((q * scale) @ k.transpose(2, 3)).add_(offset)
        return self.dropout(scores.softmax(-1), rate) @ v
