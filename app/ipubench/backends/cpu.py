"""Training on the host's own processor, always in FLOAT32."""

from __future__ import annotations

import platform
import re
from pathlib import Path

import psutil
import torch

from ipubench.backends import allocator, matmul, passes
from ipubench.backends.eager import EagerBackend, Method
from ipubench.backends.protocol import Setup

_FASTEST_BYTES_PER_THREAD = 1 << 30


class CpuBackend(EagerBackend):
    def __init__(self, setup: Setup) -> None:
        config = setup.config
        self._tuned = config.benchmark.path == "tuned"
        joined = passes.micro_batches_per_pass(
            config,
            free_bytes=psutil.virtual_memory().available // setup.local_instances,
            bytes_per_value=4,
            fastest_bytes=_FASTEST_BYTES_PER_THREAD * torch.get_num_threads(),
        )
        notes: tuple[str, ...] = ()
        if config.train_dataset.dtype == "FLOAT16":
            notes = ("Data stays FLOAT16, but the CPU computes in FLOAT32.",)
        elif config.trainer.dtype == "FLOAT16":
            notes = ("trainer.dtype is FLOAT16, but the CPU computes in FLOAT32.",)
        # Adam has had a fused CPU kernel since torch 2.4.
        fused = self._tuned and torch.__version__ >= "2.4"
        method = Method(torch.device("cpu"), _processor(), joined, fused_optimizer=fused, notes=notes)
        super().__init__(setup, method)
        if self._tuned:
            allocator.keep_freed_memory()

    def matmul_flops(self) -> float:
        return matmul.best_rate(
            self._method.device, torch.float32, (512, 1024, 2048, 4096), lambda: None, 0.12
        )

    def close(self) -> None:
        if self._tuned:
            allocator.release_freed_memory()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
