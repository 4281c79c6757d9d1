"""A builder that configures a DataLoader through chained calls."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterable

import torch

from ipubench.loader.config import DEFAULT_PREFETCH
from ipubench.loader.loader import DataLoader


class DataLoaderBuilder:
    """Starts at batch 1, one worker, prefetch 2 and collation on. `build` checks the settings."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._settings: dict[str, Any] = {"num_workers": 1, "prefetch_factor": DEFAULT_PREFETCH}
        self._gpu_direct = False

    def batch_size(self, batch_size: int) -> DataLoaderBuilder:
        return self._set(batch_size=batch_size)

    def num_workers(self, num_workers: int) -> DataLoaderBuilder:
        return self._set(num_workers=num_workers)

    def prefetch_factor(self, prefetch_factor: int) -> DataLoaderBuilder:
        return self._set(prefetch_factor=prefetch_factor)

    def drop_last(self, drop_last: bool = True) -> DataLoaderBuilder:
        return self._set(drop_last=drop_last)

    def timeout(self, timeout: float) -> DataLoaderBuilder:
        return self._set(timeout=timeout)

    def collate_batches(self, collate_batches: bool = True) -> DataLoaderBuilder:
        return self._set(collate_batches=collate_batches)

    def pin_memory(self, pin_memory: bool = True) -> DataLoaderBuilder:
        return self._set(pin_memory=pin_memory)

    def target_device(self, target_device: str | int | torch.device | None) -> DataLoaderBuilder:
        return self._set(target_device=target_device)

    def gpu_direct(self, gpu_direct: bool = True) -> DataLoaderBuilder:
        """Copy to a CUDA `target_device` straight from the loader's buffers, without pinning them first."""
        self._gpu_direct = bool(gpu_direct)
        return self

    def build(self, sampler: Iterable[Any] | None = None) -> DataLoader[Any]:
        loader: DataLoader[Any] = DataLoader(self._dataset, sampler=sampler, **self._settings)
        if self._gpu_direct:
            loader._configure(dataclasses.replace(loader.config, gpu_direct=True))
        return loader

    def _set(self, **settings: Any) -> DataLoaderBuilder:
        self._settings.update(settings)
        return self
