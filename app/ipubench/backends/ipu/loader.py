"""PopTorch's own loader."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch.utils.data import IterableDataset

from ipubench.backends.ipu.sdk import import_poptorch
from ipubench.config import Config
from ipubench.errors import RunError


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
    if not config.workload.dataset:
        # Without this argument PopTorch warns that every worker will repeat a stream. Ours share theirs out.
        arguments["worker_init_fn"] = None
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


@contextlib.contextmanager
def async_failures_explained() -> Iterator[None]:
    """The Async loader's process prints its own error, and passes on only that it failed."""
    try:
        yield
    except Exception as error:
        if not any(words in str(error) for words in ("worker thread failed to start", "in the data fetcher")):
            raise
        raise RunError(
            "PopTorch's Async loader failed. It takes only flat tensors of fixed shapes, and hides a sample's "
            "error; try --train_iterator.async_mode false or --benchmark.loader native"
        ) from error
