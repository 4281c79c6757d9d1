"""How far ahead of the training step a loader works."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ipubench.config.data_keys import TrainIterator

# torch's default `prefetch_factor`, which PopTorch's loader keeps.
_TORCH_PREFETCH_FACTOR = 2

LOADER_ALONE_IN_PROCESS = {
    "benchmark.mode": "loader",
    "train_iterator.num_workers": 0,
    "train_iterator.async_mode": False,
}
"""The settings under which a profiler in the main thread sees all that the loader does."""


@dataclass(frozen=True)
class Prefetch:
    factor: int
    """Batches ahead for each worker, or for the one background thread."""
    batches: int
    """Batches ahead in all."""
    across_epochs: bool


def prefetch(iterator: TrainIterator, loader: str) -> Prefetch:
    workers, options = iterator.num_workers, iterator.async_options
    wanted = options.buffer_size if iterator.async_mode else 0
    across_epochs = (
        bool(wanted) and options.load_indefinitely and (iterator.persistent_workers or not workers)
    )
    if loader == "poptorch":
        return Prefetch(_TORCH_PREFETCH_FACTOR, workers * _TORCH_PREFETCH_FACTOR + wanted, across_epochs)
    if not workers:
        ahead = wanted if loader == "native" else 0
        return Prefetch(ahead, ahead, across_epochs)
    factor = max(1, math.ceil(wanted / workers))
    return Prefetch(factor, factor * workers, across_epochs)
