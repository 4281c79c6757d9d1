"""The job in the repository that `benchmarks.regressions` makes. It is both a config's workload and a script.

Each of the benchmark's commits changes one of the constants below. All but the last are seconds of extra work.
"""

from __future__ import annotations

import time

import torch
from torch import nn

LAYER = 0
SLEEP = 0
TRANSFORM = 0
COLLATE = 0
EPOCH = 0
OPTIMIZER = "SGD"

BATCH, STEPS_IN_EPOCH, WIDTH = 64, 40, 768


def normalise(signal):
    end = time.perf_counter() + TRANSFORM / BATCH
    while time.perf_counter() < end:
        pass
    return signal - signal.mean()


def rebuild_index():
    end = time.perf_counter() + EPOCH * STEPS_IN_EPOCH
    while time.perf_counter() < end:
        pass


def log_metrics():
    if SLEEP:
        time.sleep(SLEEP)


class Signals(torch.utils.data.Dataset):
    def __init__(self, config=None):
        self.signals = torch.randn(STEPS_IN_EPOCH * BATCH, WIDTH)

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        if index == 0:
            rebuild_index()
        return normalise(self.signals[index]), index % 10

    def collate_fn(self, samples):
        end = time.perf_counter() + COLLATE
        while time.perf_counter() < end:
            pass
        return torch.utils.data.default_collate(samples)


class Mixer(nn.Module):
    def forward(self, values):
        end = time.perf_counter() + LAYER
        while time.perf_counter() < end:
            values.detach()[:2].sort()
        return nn.functional.gelu(values)


class Classifier(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        layers = [
            nn.Linear(WIDTH, WIDTH),
            nn.GELU(),
            nn.Linear(WIDTH, WIDTH),
            Mixer(),
            nn.Linear(WIDTH, WIDTH),
        ]
        self.layers = nn.Sequential(*layers, nn.GELU(), nn.Linear(WIDTH, 10))

    def forward(self, signals, labels):
        log_metrics()
        return nn.functional.cross_entropy(self.layers(signals), labels)


def train(epochs):
    signals, model = Signals(), Classifier()
    optimizer = getattr(torch.optim, OPTIMIZER)(model.parameters(), 1e-3)
    for _ in range(epochs):
        for batch in torch.utils.data.DataLoader(signals, BATCH, collate_fn=signals.collate_fn):
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    train(1000)
