"""The executor that CPUs and GPUs share."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

import torch

from ipubench.backends.batches import StepBatch, to_device
from ipubench.backends.eager.inference import InferenceStep
from ipubench.backends.eager.model_runner import StepOptions
from ipubench.backends.eager.training import TrainingStep
from ipubench.backends.protocol import DeviceFacts, Setup, StepOutcome
from ipubench.errors import RunError
from ipubench.probe.memory.limits import is_out_of_memory

_DTYPE_NAMES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}


class EagerExecutor:
    """All of the `Executor` protocol but `matmul_peak` and `close`."""

    def __init__(self, setup: Setup, options: StepOptions) -> None:
        self._setup = setup
        self._options = options
        with self._memory_errors():
            self._task = (TrainingStep if setup.benchmark.trains else InferenceStep)(setup, options)

    def compile(self, batch: StepBatch) -> None:
        with self._memory_errors():
            self._task.compile(batch)

    def make_resident(self, batch: StepBatch) -> StepBatch:
        with self._memory_errors():
            return batch.map_parts(lambda part: to_device(part, self._options.device, copy=True))

    def step(self, batch: StepBatch) -> None:
        with self._memory_errors():
            self._task.step(batch)

    def finish(self) -> StepOutcome:
        return self._task.finish()

    def facts(self) -> DeviceFacts:
        options, benchmark, notes = self._options, self._setup.benchmark, self._options.notes
        if (replicas := self._setup.ipu_options.num_replicas) > 1:
            notes += (f"The {replicas} replicas of an instance ran in turn on one device.",)
        if benchmark.channels_last and not self._task.channels_last:
            notes += ("benchmark.channels_last had no effect, because the model has no 2-D convolution.",)
        return DeviceFacts(
            name=options.device_name,
            compute_dtype=_DTYPE_NAMES[options.compute_dtype],
            path=benchmark.path,
            micro_batches_per_pass=options.micro_batches_per_pass,
            notes=notes,
        )

    @contextmanager
    def _memory_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            joined, size = self._options.micro_batches_per_pass, self._setup.batch_size
            advice = (
                f"lower benchmark.micro_batches_per_pass from {joined}"
                if joined > 1
                else f"lower train_iterator.batch_size from {size}, or use a smaller model"
            )
            raise RunError(f"out of memory on {self._options.device_name}; {advice}") from error
