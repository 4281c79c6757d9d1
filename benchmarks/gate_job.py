"""The job in the repository that `benchmarks.gate` makes: a small classifier of generated signals.

Each of the benchmark's commits raises one of the four counts below. The extra work is real arithmetic, so a
busy machine slows it as it slows the rest.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

IN_A_LAYER = 0
IN_THE_DATASET = 0
AT_EPOCH_START = 0
IN_A_RARE_STALL = 0

STALL_EVERY = 300
_WIDTH = 512
_SCRATCH = torch.rand(4096)


def extra_work(count: int) -> None:
    for _ in range(count):
        _SCRATCH.cumsum(0)


class Signals(torch.utils.data.Dataset):
    def __init__(self, config: dict[str, Any]) -> None:
        self.batch_size = config["train_iterator"]["batch_size"]
        self.signals = torch.randn(100 * self.batch_size, _WIDTH)

    def __len__(self) -> int:
        return len(self.signals)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if index == 0:
            extra_work(AT_EPOCH_START)
        if index % self.batch_size == 0:
            extra_work(IN_THE_DATASET)
        signal = self.signals[index]
        return signal - signal.mean(), index % 10


class Classifier(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        blocks = [layer for _ in range(3) for layer in (nn.Linear(_WIDTH, _WIDTH), nn.GELU())]
        self.layers = nn.Sequential(*blocks, nn.Linear(_WIDTH, 10))
        self.steps = 0

    def forward(self, signals: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.steps += 1
        extra_work(IN_A_LAYER)
        if self.steps % STALL_EVERY == 0:
            extra_work(IN_A_RARE_STALL)
        return nn.functional.cross_entropy(self.layers(signals), labels)
