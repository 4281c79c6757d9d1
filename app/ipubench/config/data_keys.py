"""The config sections that describe how any dataset is loaded."""

from __future__ import annotations

from typing import Literal

from pydantic import Field
from typing_extensions import Annotated

from ipubench.config.fields import (
    Count,
    Dtype,
    Natural,
    NonNegative,
    Section,
    Seed,
)

# Each worker is a process with open pipes, and 1,024 is the usual limit on a process's open files.
_MOST_WORKERS = 1024


class Dataset(Section):
    dtype: Dtype = "FLOAT16"
    """Type of the floating-point fields in the built-in datasets."""
    random_seed: Seed = 1234
    """Seed of synthetic samples, shuffling and augmentation."""


class AsyncOptions(Section):
    buffer_size: Count = 3
    """Batches loaded ahead in async mode."""
    early_preload: bool = False
    """PopTorch's loader only: fill the buffer before the first step."""
    load_indefinitely: bool = True
    """In async mode, load the next epoch ahead."""
    miss_sleep_time_in_ms: NonNegative = 0.1
    """PopTorch's loader only: the producer's sleep when the buffer is full."""
    sharing_strategy: Literal["SharedMemory", "FileSystem", "Fork", "ForkServer"] = "ForkServer"
    """PopTorch's loader only: how its process starts and receives the dataset."""


class Iterator(Section):
    batch_size: Count = 4
    """Samples in a micro-batch."""
    num_workers: Annotated[Natural, Field(le=_MOST_WORKERS)] = 2
    """Loader workers in each instance; 0 loads in-process."""
    async_mode: bool = True
    """Load ahead of the training step."""
    persistent_workers: bool = True
    """Keep the workers from one epoch to the next."""
    async_options: AsyncOptions = AsyncOptions()


class TrainIterator(Iterator):
    worker_mode: Literal["auto", "thread", "process"] = "auto"
    """Native loader only. `auto` is processes, unless the dataset has `thread_safe = True`."""
