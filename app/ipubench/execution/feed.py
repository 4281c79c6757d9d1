"""One instance's share of a dataset, as an endless stream of whole steps."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Callable, Generator, Iterable, Iterator

import torch
from torch.utils.data import IterableDataset

from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo
from ipubench.loader import DataLoader
from ipubench.planning.plan import prefetch, samples_per_step


@dataclass(frozen=True)
class Feed:
    loader: Iterable[Any]
    close: Callable[[], None]

    def batches(self) -> Generator[Any, None, None]:
        """Epoch after epoch, so that every instance can take the same number of steps."""
        while True:
            empty = True
            # One iter() call per epoch: a second call restarts the worker of PopTorch's Async loader.
            for batch in self.loader:
                empty = False
                yield batch
            if empty:
                raise InputError(
                    "the dataset ran out before it filled one step; lower train_iterator.batch_size, "
                    "train_iterator.num_workers or ipu_options.gradient_accumulation"
                )


class StreamShare(IterableDataset[Any]):
    """One instance's turns of a stream that knows nothing of instances."""

    def __init__(self, stream: IterableDataset[Any], rank: RankInfo) -> None:
        self.stream, self._rank = stream, rank

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.stream, self._rank.index, None, self._rank.world_size)

    def __getattr__(self, name: str) -> Any:
        if name == "stream" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.stream, name)


@dataclass(frozen=True)
class _Share:
    """One instance's indices, cut to whole steps. Dealt in turn, an update's samples are the same however
    many instances share it."""

    indices: range
    endless: bool

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(
            itertools.repeat(self.indices) if self.endless else [self.indices]
        )


def native_feed(config: Config, dataset: Any, rank: RankInfo, device: torch.device | None) -> Feed:
    iterator, ahead = config.train_iterator, prefetch(config, "native")
    loader: DataLoader[Any] = DataLoader(
        dataset,
        **_torch_arguments(config, dataset, rank, "native"),
        seed=config.train_dataset.random_seed + rank.index,
        worker_mode=iterator.worker_mode,
        use_background_prefetcher=bool(ahead.batches and not iterator.num_workers),
        target_device=device,
    )
    return Feed(loader, loader.close)


def torch_feed(config: Config, dataset: Any, rank: RankInfo) -> Feed:
    loader = torch.utils.data.DataLoader(dataset, **_torch_arguments(config, dataset, rank, "torch"))
    # torch's loader stops its workers when their iterator is dropped.
    return Feed(loader, lambda: setattr(loader, "_iterator", None))


def _torch_arguments(config: Config, dataset: Any, rank: RankInfo, loader: str) -> dict[str, Any]:
    iterator, ahead, step = config.train_iterator, prefetch(config, loader), samples_per_step(config)
    arguments = {
        "batch_size": step,
        "drop_last": True,
        "num_workers": iterator.num_workers,
        "collate_fn": getattr(dataset, "collate_fn", None),
    }
    if not isinstance(dataset, IterableDataset):
        used = len(dataset) - len(dataset) % (step * rank.world_size)
        arguments["sampler"] = _Share(range(rank.index, used, rank.world_size), ahead.across_epochs)
    if ahead.batches:
        arguments.update(prefetch_factor=ahead.factor, timeout=config.benchmark.timeout_seconds)
    if iterator.num_workers:
        arguments["persistent_workers"] = iterator.persistent_workers
    return arguments
