"""Running a backend for a few steps, and a model of the kind that users bring."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

import torch
from torch import nn

from ipubench.backends.batches import StepBatch, tensors_in
from ipubench.backends.eager.cpu import CpuExecutor
from ipubench.jobs.config.assembly import make_setup
from ipubench.workloads.registry import select
from tests.workloads.conformer.model.tiny import seeded_model

OWN_MODEL = {"workload.model": "mine:model"}


def setup_for(model, config, **rank):
    workload = select(config)
    return replace(make_setup(model, config, workload.model.info(), workload.data.dtype), **rank)


def as_step(batch):
    """A batch with its samples along dimension 0, as one step."""
    return batch if isinstance(batch, StepBatch) else StepBatch([batch], len(tensors_in(batch)[0]))


def rows(batch, start, stop):
    return as_step(batch).rows(start, stop)


def train(config, batches, model=None, backend=CpuExecutor, **rank):
    """The outcome of each step, the model, and the backend's facts."""
    model = seeded_model(config) if model is None else model
    batches, outcomes = [*map(as_step, batches)], []
    with closing(backend(setup_for(model, config, **rank))) as device:
        device.compile(batches[0])
        for batch in batches:
            device.step(batch)
            outcomes.append(device.finish())
        return outcomes, model, device.facts()


def losses(outcomes):
    return [outcome.loss for outcome in outcomes]


class Regression(nn.Module):
    """With batch statistics, and frozen, unused and sparse parameters. It keeps what it was called with."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.norm = nn.BatchNorm1d(3)
        self.out = nn.Linear(3, 1)
        self.offset = nn.Embedding(2, 1, sparse=sparse)
        self.unused = nn.Linear(1, 1)
        self.calls = []

    def forward(self, x, extra=None):
        self.calls.append((x, extra))
        return (self.out(self.norm(self.frozen(x))) + self.offset((x[:, 0] > 0).long()) - 1).square().mean()


def points(count):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(1))
