"""What the tuned path does differently for tensors on a CPU."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ipubench.probe.speedups import onednn_matmul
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
        rows = x.flatten(0, 1)
        # Dropping units before the activation leaves the backward pass with no mask to keep or apply.
        dropped = dropout_mask(
            x.new_empty(()).expand(len(rows), expand.out_features), rate, ones_are="dropped"
        )
        if onednn_matmul.is_enabled() and activation is F.silu:
            y = _SwishLayers.apply(rows, expand.weight, expand.bias, out.weight, dropped)  # type: ignore[no-untyped-call]
        else:
            hidden = (rows @ expand.weight.t()).add_(expand.bias).add_(dropped, alpha=_DROPPED)
            y = activation(hidden) @ out.weight.t()
        return torch.add(out.bias, y, alpha=1 / (1 - rate)).view_as(x)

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


class _SwishLayers(torch.autograd.Function):
    """swish(x @ inner.T + bias + _DROPPED * dropped) @ outer.T, in place. It overwrites `dropped`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inner: Tensor, bias: Tensor, outer: Tensor, dropped: Tensor) -> Tensor:
        hidden = F.linear(x, inner, bias).add_(dropped, alpha=_DROPPED)
        activated: Tensor = torch.ops.aten.silu(hidden, out=dropped)
        ctx.save_for_backward(x, inner, outer, hidden, activated)
        return activated @ outer.t()

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None]:
        x, inner, outer, hidden, activated = ctx.saved_tensors
        d_outer, d_hidden = d_y.t() @ activated, d_y @ outer
        torch.ops.aten.silu_backward(d_hidden, hidden, grad_input=d_hidden)
        return d_hidden @ inner, d_hidden.t() @ x, d_hidden.sum(0), d_outer, None


def _on_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu"
