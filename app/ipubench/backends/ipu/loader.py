"""Build `poptorch.DataLoader` from `train_iterator`, and explain its failures."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Callable, Iterator

from torch.utils.data import IterableDataset

from ipubench.backends.batches import concatenate
from ipubench.backends.ipu.sdk import import_poptorch
from ipubench.config.data_keys import TrainIterator
from ipubench.errors import RunError

_ASYNC_FAILED = (
    "PopTorch's Async loader failed. Its batches must be flat sequences or dicts of tensors, always of the "
    "same shapes; try --train_iterator.async_mode false or --benchmark.loader native"
)


@contextlib.contextmanager
def open_poptorch_loader(
    dataset: Any, iterator: TrainIterator, options: Any, timeout: float, splits_itself: bool
) -> Iterator[Any]:
    """`options` are PopTorch's."""
    try:
        loader = _poptorch_loader(dataset, iterator, options, timeout, splits_itself)
        try:
            yield loader
        finally:
            loader.terminate()
            # That stops only the Async process. In Sync mode, torch's workers stop with their iterator.
            loader._iterator = None
    except Exception as error:
        # The Async loader's process prints the cause, and reports only that it failed.
        if not any(words in str(error) for words in ("worker thread failed to start", "in the data fetcher")):
            raise
        raise RunError(_ASYNC_FAILED) from error


def _poptorch_loader(
    dataset: Any, iterator: TrainIterator, options: Any, timeout: float, splits_itself: bool
) -> Any:
    """Return a loader whose batches are whole steps. It shards a map-style dataset among instances itself.

    In Async mode, each `iter()` call in mid-epoch restarts the epoch, and a batch is valid only until the
    next one is requested.
    """
    poptorch = import_poptorch()
    arguments: dict[str, Any] = {"mode": poptorch.DataLoaderMode.Sync}
    if iterator.async_mode:
        # These must be enums: given a string, PopTorch silently falls back to Sync and to spawn.
        strategy = getattr(poptorch.SharingStrategy, iterator.async_options.sharing_strategy)
        async_options = {**iterator.async_options.model_dump(), "sharing_strategy": strategy}
        arguments = {"mode": poptorch.DataLoaderMode.Async, "async_options": async_options}
    if iterator.num_workers:
        arguments["timeout"] = timeout
    if splits_itself:
        # Silences PopTorch's warning that each worker repeats an IterableDataset: ours shard by worker.
        arguments["worker_init_fn"] = None
    if getattr(dataset, "collate_fn", None):
        arguments["collate_fn"] = partial(_collate_step, dataset.collate_fn, iterator.batch_size)
    try:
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
    except (ConnectionError, FileNotFoundError) as error:
        if not iterator.async_mode:
            raise
        # The Async process died on its first batch while this one was still connecting to its shared memory.
        raise RunError(_ASYNC_FAILED) from error


def _collate_step(collate: Callable[[Any], Any], micro_batch: int, samples: Any) -> Any:
    """PopTorch hands over a whole step's samples, and cuts the result into micro-batches along dimension 0."""
    if not isinstance(samples, list):  # the dataset's __getitems__ has made a batch of its own
        return collate(samples)
    return concatenate(
        [collate(samples[at : at + micro_batch]) for at in range(0, len(samples), micro_batch)]
    )
