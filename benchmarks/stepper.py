"""Conformer-medium on a backend, fed by the native loader, for the benchmarks of the training step."""

from __future__ import annotations

import math
import time

import torch

from ipubench import DataLoader, GenerateDataset, load_config
from ipubench.backends.batches import StepBatch
from ipubench.jobs.config.assembly import make_setup
from ipubench.planning.plan import samples_per_step
from ipubench.workloads.conformer.model import build_conformer
from ipubench.workloads.registry import select


class Stepper:
    def __init__(self, backend_type, changes, target_device=None):
        self.config = config = load_config({}, changes)
        torch.manual_seed(0)
        model = build_conformer(config, tuned=config.benchmark.path == "tuned")
        self.backend = backend_type(make_setup(model, config, select(config).model.info()))
        dataset = GenerateDataset(config.to_dict())
        self._samples = samples_per_step(config.train_iterator, config.ipu_options)
        self._loader = DataLoader(
            dataset,
            self._samples,
            sampler=[index % len(dataset) for index in range(100 * self._samples)],
            use_background_prefetcher=True,
            target_device=target_device,
        )
        self._batches = (StepBatch([batch], self._samples) for batch in self._loader)
        start = time.perf_counter()
        self.backend.compile(next(self._batches))
        self.compile_seconds = time.perf_counter() - start

    def rate(self, steps=1):
        """Samples a second, with the wait for data included."""
        start, applied = time.perf_counter(), 0
        for _ in range(steps):
            self.backend.step(next(self._batches))
            outcome = self.backend.finish()
            applied += outcome.applied
        seconds = time.perf_counter() - start
        if not (applied and math.isfinite(outcome.loss)):
            raise SystemExit(f"the step is invalid: {outcome}")
        return steps * self._samples / seconds

    def close(self):
        self._loader.close()
        self.backend.close()
