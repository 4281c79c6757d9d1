"""The memory that a run needs, and whether this host has it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from ipubench.config.data_keys import TrainIterator
from ipubench.config.training_keys import Optimizer
from ipubench.host.memory import SHARED_MEMORY, free_bytes, free_shared_bytes, size
from ipubench.planning.model_info import ModelInfo
from ipubench.planning.prefetch import prefetch

_LIBRARY_BYTES, _TEMPORARIES = 2**29, 1.5
"""What Python and torch take, and the peak over the activations that are kept; both as seen on a CPU."""
_STEP_KEYS = "ipu_options.gradient_accumulation, train_iterator.batch_size or train_iterator.num_workers"


@dataclass(frozen=True)
class Memory:
    """Estimated bytes for one instance. None is unknown."""

    batch: Optional[int]
    loader: Optional[int]
    shared: Optional[int]
    """The part of `loader` that must fit in /dev/shm."""
    model: Optional[int]
    """Weights, and in training their gradients and the optimizer's state."""
    activations: Optional[int]
    """Of one micro-batch."""
    weights: Optional[int]
    """The part of `model` that is built on the host before it moves to an accelerator."""

    def model_on_host(self, computes_on_host: bool) -> int:
        return (self.model if computes_on_host else self.weights) or 0

    def on_host(self, computes_on_host: bool) -> int:
        """The sum of the known parts. An accelerator holds the activations itself."""
        activations = self.activations if computes_on_host else 0
        return (self.loader or 0) + self.model_on_host(computes_on_host) + (activations or 0)


def estimate_memory(
    iterator: TrainIterator,
    loader: str,
    step_bytes: int | None,
    model: ModelInfo | None,
    optimizer: Optimizer | None,
    bytes_per_value: int,
) -> Memory:
    """`model` is None where the loader is measured alone, and `optimizer` in inference."""
    ahead = prefetch(iterator, loader).batches
    activations = model.activation_bytes(bytes_per_value) if model and model.activation_bytes else None
    return Memory(
        batch=step_bytes,
        loader=_times(step_bytes, ahead + 2),
        shared=_times(step_bytes, ahead + 1) if ahead and loader != "native" else 0,
        model=_model_bytes(model, optimizer) if model else 0,
        activations=_times(activations, iterator.batch_size) if model else 0,
        weights=_model_bytes(model, None) if model else 0,
    )


def _model_bytes(model: ModelInfo, optimizer: Optimizer | None) -> int | None:
    """Everything is counted in FLOAT32."""
    if model.parameters is None:
        return None
    values_per_trained = 1 + optimizer.state_values if optimizer else 0
    return 4 * (model.parameters + (model.parameters - model.frozen_parameters) * values_per_trained)


def _times(amount: int | None, count: int) -> int | None:
    return None if amount is None else amount * count


def largest_batch(memory: Memory, batch_size: int, limit: int, computes_on_host: bool) -> int | None:
    """For one instance with that many bytes: the host's, or else its device's. None if a part is unknown."""
    if not memory.activations or memory.model is None:
        return None
    per_batch = _TEMPORARIES * memory.activations + ((memory.loader or 0) if computes_on_host else 0)
    return max(int((limit - _LIBRARY_BYTES - memory.model) * batch_size / per_batch), 0)


def shortfall(memory: Memory, model: ModelInfo, computes_on_host: bool, local_instances: int) -> str | None:
    """A sentence on what does not fit on this host and what to lower; None if the run fits."""
    needed, free = memory.on_host(computes_on_host) * local_instances, free_bytes()
    if needed > free:
        if (model_bytes := memory.model_on_host(computes_on_host)) * local_instances > free:
            fix = f"the model alone takes {size(model_bytes)}, so use {model.size_keys}"
        elif 2 * (memory.loader or 0) * local_instances > needed:
            fix = f"lower {_STEP_KEYS}"
        else:
            fix = f"lower train_iterator.batch_size, or use {model.size_keys}"
        return f"this run needs {_exact(needed)} of memory, but {_exact(free)} are free; {fix}"
    needed, free_shared = (memory.shared or 0) * local_instances, free_shared_bytes()
    if free_shared is not None and needed > free_shared:
        return (
            f"this loader needs {_exact(needed)} of shared memory, but {_exact(free_shared)} are free in "
            f"{SHARED_MEMORY}; enlarge it (docker run --shm-size), set benchmark.loader to native, or lower "
            f"{_STEP_KEYS}"
        )
    return None


def _exact(count: int) -> str:
    return f"{count:,} bytes ({size(count)})"
