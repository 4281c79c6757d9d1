"""Building the configured loader over one instance's shard of a dataset."""

from __future__ import annotations

import contextlib
import itertools
import resource
import warnings
from dataclasses import dataclass
from typing import Any, Iterable, Iterator

import torch
from torch.utils.data import IterableDataset

from ipubench.backends.registry import provider_of
from ipubench.config import Config
from ipubench.jobs.config.preflight import Preflight
from ipubench.jobs.config.worker_errors import recording_errors
from ipubench.launch.rank import RankInfo
from ipubench.loader import DataLoader
from ipubench.planning.plan import samples_per_step
from ipubench.planning.prefetch import prefetch
from ipubench.workloads.protocol import OpenDataset


@contextlib.contextmanager
def open_loader(
    run: Preflight, data: OpenDataset, rank: RankInfo, batch_size: int
) -> Iterator[Iterable[Any]]:
    """A backend's own loader ignores `batch_size`, and makes whole steps."""
    config, dataset = run.config, data.dataset
    if isinstance(dataset, IterableDataset) and rank.world_size > 1 and not data.splits_itself:
        dataset = _StreamShard(dataset, rank)
    with contextlib.ExitStack() as stack:
        # Graphcore's configs ask for 16 workers on any host. `diagnose` says when they exceed the cores.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "This DataLoader will create")
        if run.loader == "native":
            device = run.backend.loader_device(config.benchmark, rank) if run.backend else None
            native = _native_loader(config, dataset, rank, batch_size, device)
            yield stack.enter_context(contextlib.closing(native))
            return
        dataset = stack.enter_context(recording_errors(dataset, run.workload.user_modules))
        if run.loader == "torch":
            _allow_many_open_files()
            loader = torch.utils.data.DataLoader(
                dataset, **_loader_arguments(config, dataset, rank, batch_size, "torch")
            )
            # torch's loader stops its workers when their iterator is dropped.
            stack.callback(setattr, loader, "_iterator", None)
            yield loader
        else:
            opened = provider_of(run.loader).open_loader(
                dataset,
                config.train_iterator,
                config.ipu_options,
                rank,
                timeout=config.benchmark.timeout_seconds,
                splits_itself=data.splits_itself,
            )
            yield stack.enter_context(opened)


def _allow_many_open_files() -> None:
    """Each tensor from one of torch's workers holds a file open, and a step may have thousands of micro-batches."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # macOS reports no hard limit, but has one.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class _StreamShard(IterableDataset[Any]):
    """Shards an IterableDataset: of N instances, each takes every Nth sample."""

    def __init__(self, stream: IterableDataset[Any], rank: RankInfo) -> None:
        self.stream, self._rank = stream, rank

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.stream, self._rank.index, None, self._rank.world_size)

    def __getattr__(self, name: str) -> Any:
        if name == "stream" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.stream, name)


@dataclass(frozen=True)
class _ShardSampler:
    """One instance's indices. With every Nth index, a weight update sees the same samples for any N."""

    indices: range
    endless: bool
    """Run on into the next epoch, so that the loader prefetches across the boundary."""

    def __iter__(self) -> Iterator[int]:
        epochs = itertools.repeat(self.indices) if self.endless else [self.indices]
        return itertools.chain.from_iterable(epochs)


def _native_loader(
    config: Config, dataset: Any, rank: RankInfo, batch_size: int, device: torch.device | None
) -> DataLoader[Any]:
    iterator = config.train_iterator
    return DataLoader(
        dataset,
        **_loader_arguments(config, dataset, rank, batch_size, "native"),
        seed=config.train_dataset.random_seed + rank.index,
        worker_mode=iterator.worker_mode,
        use_background_prefetcher=bool(prefetch(iterator, "native").batches and not iterator.num_workers),
        target_device=device,
    )


def _loader_arguments(
    config: Config, dataset: Any, rank: RankInfo, batch_size: int, loader: str
) -> dict[str, Any]:
    """The keyword arguments that torch's loader and the native one share."""
    iterator, step = config.train_iterator, samples_per_step(config.train_iterator, config.ipu_options)
    ahead = prefetch(iterator, loader)
    arguments = {
        "batch_size": batch_size,
        "drop_last": True,
        "num_workers": iterator.num_workers,
        "collate_fn": getattr(dataset, "collate_fn", None),
    }
    if not isinstance(dataset, IterableDataset):
        used = len(dataset) - len(dataset) % (step * rank.world_size)
        arguments["sampler"] = _ShardSampler(range(rank.index, used, rank.world_size), ahead.across_epochs)
    if ahead.batches:
        arguments.update(
            prefetch_factor=ahead.factor * step // batch_size, timeout=config.benchmark.timeout_seconds
        )
    if iterator.num_workers:
        arguments["persistent_workers"] = iterator.persistent_workers
    return arguments
