"""Training on the host's own processor, always in FLOAT32."""

from __future__ import annotations

import torch

from ipubench.backends.eager import matmul, passes
from ipubench.backends.eager.executor import EagerExecutor, StepOptions
from ipubench.backends.protocol import Setup
from ipubench.host.machine import cpu_name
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
        # Adam has had a fused CPU kernel since torch 2.4.
        fused = setup.config.benchmark.path == "tuned" and torch.__version__ >= "2.4"
        options = StepOptions(
            torch.device("cpu"), cpu_name(), joined, fused_optimizer=fused, notes=_notes(setup)
        )
        super().__init__(setup, options)

    def matmul_flops(self) -> float:
        return matmul.best_rate(self._options.device, torch.float32, (512, 1024, 2048, 4096), seconds=0.12)

    def close(self) -> None:
        pass


def _notes(setup: Setup) -> tuple[str, ...]:
    """Only a FLOAT16 that the user chose is worth a note."""
    given = setup.config.given()
    if setup.data_dtype == "FLOAT16" and "train_dataset.dtype" in given:
        return ("Data stays FLOAT16, but the CPU computes in FLOAT32.",)
    chosen = [key for key in ("trainer.dtype", "train_dataset.dtype") if given.get(key) == "FLOAT16"]
    if chosen and setup.config.trainer.dtype == "FLOAT16":
        return (f"{chosen[0]} is FLOAT16, but the CPU computes in FLOAT32.",)
    return ()
