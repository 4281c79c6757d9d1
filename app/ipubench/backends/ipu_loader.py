"""PopTorch's own loader."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset

from ipubench.backends.ipu_sdk import import_poptorch
from ipubench.config import Config


def poptorch_loader(config: Config, dataset: Any, options: Any) -> Any:
    """It makes whole steps from the micro-batch size, and splits a map-style dataset among instances itself."""
    poptorch, iterator = import_poptorch(), config.train_iterator
    arguments: dict[str, Any] = {"mode": poptorch.DataLoaderMode.Sync}
    if iterator.async_mode:
        # PopTorch does not check these for strings: it silently takes Sync, and spawn.
        strategy = getattr(poptorch.SharingStrategy, iterator.async_options.sharing_strategy)
        async_options = {**iterator.async_options.model_dump(), "sharing_strategy": strategy}
        arguments = {"mode": poptorch.DataLoaderMode.Async, "async_options": async_options}
    if iterator.num_workers:
        arguments["timeout"] = config.benchmark.timeout_seconds
    if hasattr(dataset, "collate_fn"):
        arguments["collate_fn"] = dataset.collate_fn
    return poptorch.DataLoader(
        options,
        dataset,
        batch_size=iterator.batch_size,
        num_workers=iterator.num_workers,
        drop_last=True,
        persistent_workers=iterator.persistent_workers and iterator.num_workers > 0,
        auto_distributed_partitioning=not isinstance(dataset, IterableDataset),
        **arguments,
    )
