"""The host's own processor. It computes in FLOAT32, or on request under bfloat16 autocast."""

from __future__ import annotations

import torch

from ipubench.backends.eager import matmul, passes
from ipubench.backends.eager.executor import EagerExecutor
from ipubench.backends.eager.model_runner import StepOptions
from ipubench.backends.protocol import Setup
from ipubench.host.machine import cpu_name, has_bfloat16
from ipubench.host.memory import free_bytes

# Matrix products with more rows than this for each thread were measured to be no faster.
_ENOUGH_ROWS_PER_THREAD = 1280


class CpuExecutor(EagerExecutor):
    def __init__(self, setup: Setup) -> None:
        enough_rows = _ENOUGH_ROWS_PER_THREAD * max(2, torch.get_num_threads())
        joined = passes.micro_batches_per_pass(
            setup,
            free_bytes=free_bytes() // setup.local_instances,
            bytes_per_value=4,
            enough_samples=enough_rows // max(1, setup.model_info.rows_per_sample),
        )
        benchmark = setup.config.benchmark
        options = StepOptions(
            torch.device("cpu"),
            cpu_name(),
            joined,
            compute_dtype=torch.bfloat16 if benchmark.bfloat16 else torch.float32,
            # Adam has had a fused CPU kernel since torch 2.4.
            fused_optimizer=benchmark.path == "tuned" and torch.__version__ >= "2.4",
            compile_mode="default" if benchmark.compile else None,
            notes=() if benchmark.bfloat16 else _notes(setup),
        )
        super().__init__(setup, options)

    def matmul_flops(self) -> float:
        # An emulated type's rate is no peak to compare with.
        dtype = self._options.compute_dtype if has_bfloat16() else torch.float32
        return matmul.best_rate(self._options.device, dtype, (512, 1024, 2048, 4096), seconds=0.12)

    def close(self) -> None:
        pass


def _notes(setup: Setup) -> tuple[str, ...]:
    """Only a FLOAT16 that the user chose is worth a note."""
    given = setup.config.given()
    if setup.data_dtype == "FLOAT16" and "train_dataset.dtype" in given:
        return ("Data stays FLOAT16, but the CPU computes in FLOAT32.",)
    if given.get("trainer.dtype") == "FLOAT16":
        return ("trainer.dtype is FLOAT16, but the CPU computes in FLOAT32.",)
    return ()
