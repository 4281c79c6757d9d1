"""Check a config's model for IPUs, on any machine: build it without weights, draw a micro-batch, and trace it."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, Sequence

from ipubench.backends.batches import tensors_in
from ipubench.backends.ipu.check.checker import Checker
from ipubench.backends.ipu.check.meta_model import build_without_weights
from ipubench.backends.ipu.check.record import Check, Problem
from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.jobs.config.arguments import argument_adapter
from ipubench.jobs.config.assembly import seed_everything
from ipubench.jobs.config.inspection import micro_batches
from ipubench.jobs.config.preflight import reported
from ipubench.launch.rank import RankInfo
from ipubench.workloads.registry import select

# Padding to each batch's longest sample nearly always shows within this many.
_COMPARED_MICRO_BATCHES = 8


def check(config: Config, rank: RankInfo, ipus: int | None) -> Check:
    workload = select(config)
    with reported(workload):
        workload.model.check(workload.data)
        seed_everything(config.train_dataset.random_seed)
        count = 1 if workload.data.fixed_shapes else _COMPARED_MICRO_BATCHES
        drawn = list(
            itertools.islice(micro_batches(workload.data, rank, config.train_iterator.batch_size), count)
        )
        if not drawn:
            raise InputError(f"{workload.data.label} has too few samples; lower train_iterator.batch_size")
        model = build_without_weights(lambda: workload.model.build(workload.data, eager=False))
        micro_batch = argument_adapter(workload, model, drawn[0])(drawn[0])
        checker = Checker(model, workload.model.label, config, rank)
    return checker.check(micro_batch, ipus, list(_shape_problems(drawn, workload.data.label)))


def _shape_problems(drawn: Sequence[Any], dataset: str) -> Iterator[Problem]:
    first, *others = ([list(tensor.shape) for tensor in tensors_in(batch)] for batch in drawn)
    if other := next((shapes for shapes in others if shapes != first), None):
        what = f"An IPU needs micro-batches of one shape, but two have fields of {first} and {other}."
        yield Problem(what=what, where=dataset, fix="Pad every sample to a fixed length.")
