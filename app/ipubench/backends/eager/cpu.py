"""Training on the host's own processor, always in FLOAT32."""

from __future__ import annotations

import torch

from ipubench.backends.eager import allocator, matmul, passes
from ipubench.backends.eager.executor import EagerExecutor, Method
from ipubench.backends.protocol import Setup
from ipubench.host import memory as capacity
from ipubench.host.machine import cpu_name
from ipubench.workloads.conformer import costs

# Rows of the encoder's matrix products at which a longer pass stops being faster.
_ENOUGH_FRAMES_PER_THREAD = 1280


class CpuExecutor(EagerExecutor):
    def __init__(self, setup: Setup) -> None:
        config = setup.config
        self._tuned = config.benchmark.path == "tuned"
        enough_frames = _ENOUGH_FRAMES_PER_THREAD * max(2, torch.get_num_threads())
        joined = passes.micro_batches_per_pass(
            config,
            free_bytes=capacity.free_bytes() // setup.local_instances,
            bytes_per_value=4,
            enough_samples=enough_frames // max(1, costs.subsampled(config.encoder.max_len)),
        )
        notes: tuple[str, ...] = ()
        if config.train_dataset.dtype == "FLOAT16" and not config.workload.dataset:
            notes = ("Data stays FLOAT16, but the CPU computes in FLOAT32.",)
        elif config.trainer.dtype == "FLOAT16":
            notes = ("trainer.dtype is FLOAT16, but the CPU computes in FLOAT32.",)
        # Adam has had a fused CPU kernel since torch 2.4.
        fused = self._tuned and torch.__version__ >= "2.4"
        method = Method(torch.device("cpu"), cpu_name(), joined, fused_optimizer=fused, notes=notes)
        super().__init__(setup, method)
        if self._tuned:
            allocator.keep_freed_memory()

    def matmul_flops(self) -> float:
        return matmul.best_rate(self._method.device, torch.float32, (512, 1024, 2048, 4096), seconds=0.12)

    def close(self) -> None:
        if self._tuned:
            allocator.release_freed_memory()
