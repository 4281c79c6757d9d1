"""What the tuned path does differently for tensors on a CPU."""

from __future__ import annotations

import math
from typing import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ipubench.workloads.conformer.model import front_end_cpu
from ipubench.workloads.conformer.model.plain import Plain, Positions
from ipubench.workloads.conformer.model.tuned import Tuned

# ReLU and Swish, and their slopes, are exactly zero at this input, so adding it drops a unit.
_DROPPED = -1e30


def dropout_mask(like: Tensor, rate: float, *, ones_are: str) -> Tensor:
    """Ones and zeros in the shape of `like`; the ones are the "kept" or the "dropped" elements.

    torch spends a Mersenne Twister draw on every element, and this spends one byte of a faster generator.
    Its seed comes from torch, so `torch.manual_seed` governs it.
    """
    count = like.numel()
    generator = np.random.Generator(np.random.SFC64(int(torch.randint(2**62, ()))))
    draws = generator.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
    level = int(rate * 256)
    marks_kept = ones_are == "kept"
    mask = (np.greater_equal if marks_kept else np.less)(draws, level, out=draws.view(np.bool_))
    # One byte gives the rate only to 1/256. The remainder is dropped at a Poisson-distributed number of uniform
    # positions, which keeps the elements independent.
    hits = generator.poisson(count * math.log((1 - level / 256) / (1 - rate)))
    mask[generator.integers(count, size=hits)] = not marks_kept
    return torch.from_numpy(draws).view(like.shape).to(like.dtype)


class TunedForCpu(Tuned):
    """A model is built before its device is known, so each method looks at where its input is."""

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not (_on_cpu(x) and rate):
            return super().dropout(x, rate)
        return x * dropout_mask(x, rate, ones_are="kept").div_(1 - rate)

    def add_branch(self, x: Tensor, branch: Tensor, rate: float, weight: float) -> Tensor:
        if not (_on_cpu(x) and rate):
            return super().add_branch(x, branch, rate, weight)
        return torch.addcmul(x, branch, dropout_mask(branch, rate, ones_are="kept").mul_(weight / (1 - rate)))

    def feed_forward(
        self,
        x: Tensor,
        expand: nn.Linear,
        activation: Callable[[Tensor], Tensor],
        rate: float,
        out: nn.Linear,
    ) -> Tensor:
        if not (_on_cpu(x) and rate):
            return super().feed_forward(x, expand, activation, rate, out)
        hidden = x.flatten(0, 1) @ expand.weight.t()
        hidden += expand.bias
        # Dropping units before the activation leaves the backward pass with no mask to keep or apply.
        hidden.add_(dropout_mask(hidden, rate, ones_are="dropped"), alpha=_DROPPED)
        return torch.add(out.bias, activation(hidden) @ out.weight.t(), alpha=1 / (1 - rate)).view_as(x)

    def subsample(self, features: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
        return (front_end_cpu.subsample if _on_cpu(features) else super().subsample)(features, first, second)

    def depthwise(self, x: Tensor, convolution: nn.Conv1d) -> Tensor:
        if not _on_cpu(x):
            return super().depthwise(x, convolution)
        # As an image one row high, with its channels last, x needs no copy and gets oneDNN's fast kernel.
        # The flat view gives the weight's gradient the strides that DistributedDataParallel expects.
        weight = convolution.weight.flatten().view(x.shape[2], 1, 1, -1)
        y = F.conv2d(
            x[:, None].permute(0, 3, 1, 2), weight, None, 1, (0, weight.shape[-1] // 2), 1, x.shape[2]
        )
        return y.permute(0, 2, 3, 1).squeeze(1)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, rate: float, positions: Positions | None
    ) -> Tensor:
        if not (_on_cpu(q) and rate):
            return super().attend(q, k, v, visible, rate, positions)
        # A CPU's fused kernel has no dropout, and torch's fallback would draw its own slow masks.
        return Plain.attend(self, q, k, v, visible, rate, positions)


def _on_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu"
