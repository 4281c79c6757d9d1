"""The memory of an IPU, and the least that a parameter takes of it."""

from __future__ import annotations

from dataclasses import dataclass

from ipubench.config.run_keys import IpuOptions
from ipubench.config.training_keys import Optimizer
from ipubench.host.memory import size
from ipubench.planning.model_info import ModelInfo
from ipubench.results.formatting import counted

# A GC200 or a Bow IPU has 1,472 tiles of 624 KiB.
IPU_BYTES = 1472 * 624 * 1024
# PopTorch keeps Adam's moments and SGD's velocity in FLOAT32, whatever the model's type.
_STATE_VALUE_BYTES = 4


@dataclass(frozen=True)
class ParameterBytes:
    """Bytes on the chip for one parameter. A frozen one takes only `weight`."""

    weight: int
    accumulator: int
    optimizer_state: float

    @classmethod
    def of(cls, options: IpuOptions, dtype: str, optimizer: Optimizer | None) -> ParameterBytes:
        """`optimizer` is None in inference."""
        weight = 2 if dtype == "FLOAT16" else 4
        if optimizer is None:
            return cls(weight, 0, 0)
        state = 0 if options.optimizer_state_offchip else _STATE_VALUE_BYTES * optimizer.state_values
        shards = options.num_replicas if options.replicated_tensor_sharding else 1
        return cls(weight, weight if options.gradient_accumulation > 1 else 0, state / shards)

    def total(self, parameters: int, trained: int) -> int:
        return int(parameters * self.weight + trained * (self.accumulator + self.optimizer_state))


def parameter_shortfall(each: ParameterBytes, model: ModelInfo, ipus: int) -> str | None:
    """A clause on why the parameters alone are too much for so many IPUs, wherever the cuts are."""
    parameters = model.parameters or 0
    needed = each.total(parameters, parameters - model.frozen_parameters)
    if needed <= ipus * IPU_BYTES:
        return None
    return (
        f"its {parameters:,} parameters need at least {size(needed)} on the chip, against {size(ipus * IPU_BYTES)} "
        f"in {counted(ipus, 'IPU')}"
    )


def memory_is_enforced(options: IpuOptions) -> bool:
    """The IPU Model runs a program that is too large, and profiling compiles one to show where the memory goes."""
    return not (options.use_ipu_model or options.enable_profiling)
