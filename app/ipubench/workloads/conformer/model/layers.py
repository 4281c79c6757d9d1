"""The layers of the encoder and the decoder. `path` is the plain or tuned implementation of their operations."""

from __future__ import annotations

from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ipubench.workloads.conformer.model.plain import Plain, Positions


def sinusoids(length: int, width: int) -> Tensor:
    """The (1, length, width) position table, with sines in even columns and cosines in odd ones."""
    column = torch.arange(width)
    angles = torch.arange(length)[:, None] * 10000.0 ** -((column - column % 2) / width)
    return torch.where(column % 2 == 0, angles.sin(), angles.cos())[None]


class WithDropout(nn.Module):
    """A layer whose dropout `rate` is 0 in eval mode."""

    def __init__(self, path: Plain, rate: float) -> None:
        super().__init__()
        self.path = path
        self.training_rate = rate

    @property
    def rate(self) -> float:
        return self.training_rate if self.training else 0.0


class Residual(WithDropout):
    """x + weight * dropout(layer(x)), with a norm before the layer or after the sum."""

    def __init__(
        self, path: Plain, layer: nn.Module, width: int, rate: float, norm_first: bool, weight: float = 1.0
    ) -> None:
        super().__init__(path, rate)
        self.layer = layer
        self.norm = nn.LayerNorm(width)
        self.norm_first = norm_first
        self.weight = weight

    def forward(self, x: Tensor, *context: Tensor | None) -> Tensor:
        branch = self.layer(self.norm(x) if self.norm_first else x, *context)
        x = self.path.add_branch(x, branch, self.rate, self.weight)
        return x if self.norm_first else self.norm(x)


class FeedForward(WithDropout):
    def __init__(
        self, path: Plain, width: int, units: int, activation: Callable[[Tensor], Tensor], rate: float
    ) -> None:
        super().__init__(path, rate)
        self.expand = nn.Linear(width, units)
        self.activation = activation
        self.out = nn.Linear(units, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.path.feed_forward(x, self.expand, self.activation, self.rate, self.out)


class Convolution(nn.Module):
    """Pointwise, gate, depthwise, norm, Swish, pointwise. As in Graphcore's model, padding is not masked."""

    def __init__(self, path: Plain, width: int, kernel: int) -> None:
        super().__init__()
        self.path = path
        self.expand = nn.Linear(width, 2 * width, bias=False)
        self.depthwise = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.path.depthwise(F.glu(self.expand(x), -1), self.depthwise)
        y: Tensor = self.out(F.silu(self.norm(x)))
        return y


class Attention(WithDropout):
    """Multi-head attention in which keys and values share one projection."""

    def __init__(self, path: Plain, width: int, heads: int, rate: float, concat_after: bool) -> None:
        super().__init__(path, rate)
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.concat = nn.Linear(2 * width, width) if concat_after else None

    def forward(self, x: Tensor, visible: Tensor, memory: Tensor | None = None) -> Tensor:
        """Attend to `memory`, or without it to `x` itself. `visible` is the attention mask."""
        return self._attend(x, x if memory is None else memory, visible, None)

    def _attend(self, x: Tensor, memory: Tensor, visible: Tensor, positions: Positions | None) -> Tensor:
        q = self._split(self.query(x))
        k, v = self.path.keys_and_values(memory, lambda source: self._split(self.key_value(source)))
        heads = self.path.attend(q, k, v, visible, self.rate, positions)
        y: Tensor = self.out(heads.transpose(1, 2).reshape(x.shape))
        return y if self.concat is None else self.concat(torch.cat([x, y], -1))

    def _split(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], x.shape[1], self.heads, -1).transpose(1, 2)


class RelativeAttention(Attention):
    """Self-attention with a learned term for the key's position, and no relative shift."""

    def __init__(self, path: Plain, width: int, heads: int, rate: float, concat_after: bool) -> None:
        super().__init__(path, width, heads, rate, concat_after)
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, width // heads)))
        self.position_bias = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, width // heads)))

    def forward(self, x: Tensor, visible: Tensor, table: Tensor) -> Tensor:  # type: ignore[override]
        biases = self.content_bias.unsqueeze(1), self.position_bias.unsqueeze(1)
        return self._attend(x, x, visible, Positions(self._split(self.position(table)), *biases))
