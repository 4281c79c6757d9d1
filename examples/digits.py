"""A workload that is not speech: a small convolutional network learns to read seven-segment digits.

Each image is drawn, shifted, blurred and made noisy when it is asked for, as a real pipeline would decode and
augment it. Run it from the repository root: ipubench train --config examples/digits.yaml
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import nn

SIZE = 48
# Top, left, bottom and right of each segment, and the segments that light up for each digit.
SEGMENTS = [(8, 14, 12, 34), (8, 30, 26, 34), (22, 30, 40, 34), (36, 14, 40, 34)]
SEGMENTS += [(22, 14, 40, 18), (8, 14, 26, 18), (22, 14, 26, 34)]
DIGITS = ["012345", "12", "01346", "01236", "1256", "02356", "023456", "012", "0123456", "012356"]


class Digits(torch.utils.data.Dataset):
    def __init__(self, config: dict[str, Any]) -> None:
        self.seed = config["train_dataset"]["random_seed"]

    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        random = np.random.default_rng([self.seed, index])
        digit = int(random.integers(10))
        image = np.zeros((SIZE, SIZE), np.float32)
        for segment in DIGITS[digit]:
            top, left, bottom, right = SEGMENTS[int(segment)]
            image[top:bottom, left:right] = 1
        image = ndimage.rotate(image, random.uniform(-15, 15), reshape=False)
        image = ndimage.gaussian_filter(ndimage.shift(image, random.uniform(-3, 3, 2)), 1)
        image += 0.1 * random.standard_normal(image.shape, np.float32)
        return torch.from_numpy(image)[None], digit


class Reader(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        channels = config["workload"]["params"].get("channels", 8)
        self.layers = nn.Sequential(
            nn.Conv2d(1, channels, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(2 * channels * (SIZE // 4) ** 2, 10),
        )

    def forward(self, image: torch.Tensor, digit: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(image), digit)
