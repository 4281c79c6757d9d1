"""The front end's two convolutions as matrix products over blocks that fit in a CPU's cache.

The first convolution's output is the model's largest tensor, yet each value costs only ten products. So it
is never stored: each block is computed when wanted, already laid out as the second convolution's patches.
The features need no gradient, so the backward pass never has to fold overlapping patches together either.
"""

from __future__ import annotations

from typing import Any, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ipubench.probe.speedups import onednn_matmul

_BLOCK_VALUES_PER_THREAD = 1 << 20


def subsample(features: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
    """From (batch, time, bins) to (batch, time / 4, bins / 4, width)."""
    assert first.bias is not None
    # Under each output lie 3 x 3 positions of the first convolution, and under each of those 3 x 3 features.
    windows = features.unfold(1, 3, 2).unfold(2, 3, 2).unfold(1, 3, 2).unfold(2, 3, 2)
    patches = F.pad(windows.permute(0, 1, 2, 5, 6, 3, 4).reshape(-1, 9, 9), (0, 1), value=1.0)
    inner = torch.cat([first.weight.flatten(1), first.bias[:, None]], 1)
    outer = second.weight.permute(0, 2, 3, 1).flatten(1)
    y: Tensor = _TwoLayers.apply(patches, inner, outer, second.bias)  # type: ignore[no-untyped-call]
    return y.view(*windows.shape[:3], -1)


class _TwoLayers(torch.autograd.Function):
    """relu(relu(patches @ inner.T).flatten(1) @ outer.T + bias)."""

    @staticmethod
    def forward(ctx: Any, patches: Tensor, inner: Tensor, outer: Tensor, bias: Tensor) -> Tensor:
        y = patches.new_empty(len(patches), len(outer))
        # oneDNN's fused ReLU turns NaN into zero, which would hide bad features or weights from the loss.
        bias = bias + 0 * (patches.sum() + inner.sum())
        for rows, hidden in _blocks(patches, inner):
            torch.add(hidden @ outer.t(), bias, out=y[rows]).relu_()
        ctx.save_for_backward(patches, inner, outer, y)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        patches, inner, outer, y = ctx.saved_tensors
        relu_backward = torch.ops.aten.threshold_backward
        d_inner, d_outer = inner.new_zeros(inner.shape[::-1]), torch.zeros_like(outer)
        d_bias = outer.new_zeros(len(outer))
        for rows, hidden in _blocks(patches, inner):
            d_sum = relu_backward(d_y[rows], y[rows], 0)
            d_bias += d_sum.sum(0)
            _add_product(d_outer, d_sum.t(), hidden)
            relu_backward(d_sum @ outer, hidden, 0, grad_input=hidden)
            _add_product(d_inner, patches[rows].flatten(0, 1).t(), hidden.view(-1, len(inner)))
        return None, d_inner.t(), d_outer, d_bias


def _blocks(patches: Tensor, inner: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with the first layer's output for them."""
    size = max(1, _BLOCK_VALUES_PER_THREAD * torch.get_num_threads() // (9 * len(inner)))
    if onednn_matmul.is_enabled():  # it repacks the weights for every block
        size *= 2
    for start in range(0, len(patches), size):
        rows = slice(start, start + size)
        if onednn_matmul.is_enabled():
            yield (
                rows,
                onednn_matmul.linear(patches[rows].flatten(0, 1), inner, relu=True).view(-1, 9 * len(inner)),
            )
        else:
            yield rows, F.linear(patches[rows], inner).relu_().flatten(1)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b. The in-place kernel is always torch's default one."""
    if onednn_matmul.is_enabled():
        total += a @ b
    else:
        total.addmm_(a, b)
