"""One instance's shard of a dataset, as an endless stream of batches that each hold a whole step."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any, Generator, Iterable, Iterator

import torch
from torch.utils.data import IterableDataset

from ipubench.backends.registry import provider_of
from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.execution.preflight import Preflight
from ipubench.execution.worker_errors import recording_errors
from ipubench.launch.rank import RankInfo
from ipubench.loader import DataLoader
from ipubench.measure.formatting import counted
from ipubench.planning.plan import Plan, samples_per_step
from ipubench.planning.prefetch import prefetch
from ipubench.workloads.protocol import OpenDataset


class Feed:
    """Repeats a loader's epochs, so that every instance can take the same number of steps."""

    def __init__(self, loader: Iterable[Any], plan: Plan, workers: int) -> None:
        self._loader, self._plan, self._workers = loader, plan, max(workers, 1)
        self._first_epoch_steps: int | None = None

    def batches(self) -> Generator[Any, None, None]:
        while True:
            steps = 0
            # One iter() call per epoch: a second call restarts the worker of PopTorch's Async loader.
            for batch in self._loader:
                steps += 1
                yield batch
                del batch  # so that the loader can reuse its buffer for the next one
            if not steps:
                raise InputError(self._why_empty())
            self._first_epoch_steps = self._first_epoch_steps or steps

    def notes(self) -> Iterator[str]:
        """Call this after the run."""
        plan, found = self._plan, self._first_epoch_steps
        # Each worker drops the samples that do not fill its last step.
        if found and plan.steps_per_epoch and abs(found - plan.steps_per_epoch) >= self._workers:
            repeated = " A stream must shard itself among workers, or each repeats it." * (
                self._workers > 1 and found > plan.steps_per_epoch
            )
            expected = counted(plan.steps_per_epoch, "step")
            yield (
                f"The dataset's len() is {plan.dataset_length:,}, which makes {expected} an epoch, but its first "
                f"epoch ended after {found:,}.{repeated}"
            )

    def _why_empty(self) -> str:
        if self._first_epoch_steps:
            return (
                f"the dataset ended after {counted(self._first_epoch_steps, 'step')}, and yielded nothing in the "
                "next epoch; make its __iter__ start from the beginning each time, or lower benchmark.steps"
            )
        return (
            "the dataset ran out before it filled one step; lower train_iterator.batch_size, "
            "train_iterator.num_workers or ipu_options.gradient_accumulation"
        )


@contextlib.contextmanager
def open_loader(run: Preflight, data: OpenDataset, rank: RankInfo) -> Iterator[Iterable[Any]]:
    """The configured loader over this instance's shard of the data."""
    config, dataset = run.config, data.dataset
    if isinstance(dataset, IterableDataset) and rank.world_size > 1 and not data.splits_itself:
        dataset = _StreamShard(dataset, rank)
    with contextlib.ExitStack() as stack:
        if run.loader == "native":
            device = run.backend.loader_device(config, rank) if run.backend else None
            yield stack.enter_context(contextlib.closing(_native_loader(config, dataset, rank, device)))
            return
        dataset = stack.enter_context(recording_errors(dataset, run.workload.user_modules))
        if run.loader == "torch":
            loader = torch.utils.data.DataLoader(dataset, **_loader_arguments(config, dataset, rank, "torch"))
            # torch's loader stops its workers when their iterator is dropped.
            stack.callback(setattr, loader, "_iterator", None)
            yield loader
        else:
            yield stack.enter_context(
                provider_of(run.loader).open_loader(config, dataset, rank, data.splits_itself)
            )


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
        return itertools.chain.from_iterable(
            itertools.repeat(self.indices) if self.endless else [self.indices]
        )


def _native_loader(
    config: Config, dataset: Any, rank: RankInfo, device: torch.device | None
) -> DataLoader[Any]:
    iterator = config.train_iterator
    return DataLoader(
        dataset,
        **_loader_arguments(config, dataset, rank, "native"),
        seed=config.train_dataset.random_seed + rank.index,
        worker_mode=iterator.worker_mode,
        use_background_prefetcher=bool(prefetch(iterator, "native").batches and not iterator.num_workers),
        target_device=device,
    )


def _loader_arguments(config: Config, dataset: Any, rank: RankInfo, loader: str) -> dict[str, Any]:
    """The keyword arguments that torch's loader and the native one share."""
    iterator, step = config.train_iterator, samples_per_step(config)
    ahead = prefetch(iterator, loader)
    arguments = {
        "batch_size": step,
        "drop_last": True,
        "num_workers": iterator.num_workers,
        "collate_fn": getattr(dataset, "collate_fn", None),
    }
    if not isinstance(dataset, IterableDataset):
        used = len(dataset) - len(dataset) % (step * rank.world_size)
        arguments["sampler"] = _ShardSampler(range(rank.index, used, rank.world_size), ahead.across_epochs)
    if ahead.batches:
        arguments.update(prefetch_factor=ahead.factor, timeout=config.benchmark.timeout_seconds)
    if iterator.num_workers:
        arguments["persistent_workers"] = iterator.persistent_workers
    return arguments
