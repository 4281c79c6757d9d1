"""The memory of an IPU, and the least that a parameter takes of it."""

from __future__ import annotations

from dataclasses import dataclass

from ipubench.config import Config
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
    def of(cls, config: Config) -> ParameterBytes:
        options, weight = config.ipu_options, 2 if config.trainer.dtype == "FLOAT16" else 4
        if not config.benchmark.trains:
            return cls(weight, 0, 0)
        state = 0 if options.optimizer_state_offchip else _STATE_VALUE_BYTES * config.optimizer.state_values
        shards = options.num_replicas if options.replicated_tensor_sharding else 1
        return cls(weight, weight if options.gradient_accumulation > 1 else 0, state / shards)

    def total(self, parameters: int, trained: int) -> int:
        return int(parameters * self.weight + trained * (self.accumulator + self.optimizer_state))


def parameter_shortfall(config: Config, model: ModelInfo, ipus: int) -> str | None:
    """A clause on why the parameters alone are too much for so many IPUs, wherever the cuts are."""
    parameters = model.parameters or 0
    needed = ParameterBytes.of(config).total(parameters, parameters - model.frozen_parameters)
    if needed <= ipus * IPU_BYTES:
        return None
    return (
        f"its {parameters:,} parameters need at least {size(needed)} on the chip, against {size(ipus * IPU_BYTES)} "
        f"in {counted(ipus, 'IPU')}"
    )


def memory_is_enforced(config: Config) -> bool:
    """The IPU Model runs a program that is too large, and profiling compiles one to show where the memory goes."""
    return not (config.ipu_options.use_ipu_model or config.ipu_options.enable_profiling)
