"""The memory that a run needs, and whether this host has it."""

from __future__ import annotations

from dataclasses import dataclass

from ipubench.config import Config
from ipubench.host.memory import SHARED_MEMORY, free_bytes, free_shared_bytes, size
from ipubench.planning.model_info import ModelInfo
from ipubench.planning.plan import samples_per_step
from ipubench.planning.prefetch import prefetch

# A weight, its gradient and Adam's two moments, all in FLOAT32.
_BYTES_PER_PARAMETER = 16
_STEP_KEYS = "ipu_options.gradient_accumulation, train_iterator.batch_size or train_iterator.num_workers"


@dataclass(frozen=True)
class Memory:
    """Estimated bytes for one instance. A part whose size is unknown counts as 0."""

    batch: int
    loader: int
    shared: int
    """The part of `loader` that must fit in /dev/shm."""
    model: int
    """Weights, gradients and optimizer state."""
    activations: int
    """Of one micro-batch."""

    def on_host(self, computes_on_host: bool) -> int:
        """An accelerator holds the activations itself."""
        return self.loader + self.model + (self.activations if computes_on_host else 0)


def estimate_memory(
    config: Config, loader: str, sample_bytes: int | None, model: ModelInfo, computes_on_host: bool
) -> Memory:
    batch = (sample_bytes or 0) * samples_per_step(config)
    ahead = prefetch(config.train_iterator, loader).batches
    bytes_per_value = 2 if config.trainer.dtype == "FLOAT16" and not computes_on_host else 4
    activations = model.activation_bytes(bytes_per_value) if model.activation_bytes else 0
    return Memory(
        batch=batch,
        loader=batch * (ahead + 2),
        shared=batch * (ahead + 1) if ahead and loader != "native" else 0,
        model=(model.parameters or 0) * _BYTES_PER_PARAMETER,
        activations=activations * config.train_iterator.batch_size,
    )


def shortfall(memory: Memory, model: ModelInfo, computes_on_host: bool, local_instances: int) -> str | None:
    """A sentence on what does not fit on this host and what to lower; None if the run fits."""
    needed, free = memory.on_host(computes_on_host) * local_instances, free_bytes()
    if needed > free:
        if memory.model * local_instances > free:
            fix = f"the weights and optimizer state alone take {size(memory.model)}, so use {model.size_keys}"
        elif 2 * memory.loader * local_instances > needed:
            fix = f"lower {_STEP_KEYS}"
        else:
            fix = f"lower train_iterator.batch_size, or use {model.size_keys}"
        return f"this run needs {_exact(needed)} of memory, but {_exact(free)} are free; {fix}"
    needed, free_shared = memory.shared * local_instances, free_shared_bytes()
    if free_shared is not None and needed > free_shared:
        return (
            f"this loader needs {_exact(needed)} of shared memory, but {_exact(free_shared)} are free in "
            f"{SHARED_MEMORY}; enlarge it (docker run --shm-size), set benchmark.loader to native, or lower "
            f"{_STEP_KEYS}"
        )
    return None


def _exact(count: int) -> str:
    return f"{count:,} bytes ({size(count)})"
