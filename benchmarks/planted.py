"""A workload of known speed: each sample waits SAMPLE_MS, and each micro-batch FORWARD_MS."""

from __future__ import annotations

import os
import time
from typing import Any

import torch


class Data(torch.utils.data.Dataset):
    def __init__(self, config: dict[str, Any]) -> None:
        self.seconds = float(os.environ["SAMPLE_MS"]) / 1000

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.seconds:
            time.sleep(self.seconds)
        return torch.full((64,), index / len(self))


class Model(torch.nn.Linear):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(64, 1)
        self.seconds = float(os.environ["FORWARD_MS"]) / 1000

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        time.sleep(self.seconds)
        return super().forward(values).square().mean()


def flags(sample_ms: float, forward_ms: float) -> list[str]:
    """Sets the delays for the processes to come, and returns the overrides that choose this workload."""
    os.environ.update(SAMPLE_MS=str(sample_ms), FORWARD_MS=str(forward_ms))
    names = "--workload.dataset=benchmarks.planted:Data", "--workload.model=benchmarks.planted:Model"
    return [*names, "--train_iterator.batch_size=8", "--ipu_options.gradient_accumulation=2"]
