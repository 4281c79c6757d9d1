"""The DataLoader class: its arguments, epochs and saved state, and how an iterator is assembled."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import os
import warnings
import weakref
from multiprocessing.util import Finalize
from typing import Any, Callable, Generic, Iterable, Iterator, Mapping

import torch
from torch.utils.data import default_collate
from typing_extensions import TypeVar

from ipubench.loader import state as saved_state
from ipubench.loader.collate import choose_collation, collate_into
from ipubench.loader.config import (
    DEFAULT_PREFETCH,
    LoaderConfig,
    integer,
    resolve_worker_mode,
    seconds,
    validate_rank,
)
from ipubench.loader.device import DevicePlacement
from ipubench.loader.fetch import Batch, EpochStart, Fetcher, Task, WorkerSpec
from ipubench.loader.iterator import LoaderIterator
from ipubench.loader.process_pool import resolve_context
from ipubench.loader.resources import Resources
from ipubench.loader.sampling import EpochForwarder, Sampling, length_of
from ipubench.loader.seeding import COLLATION, SeededGenerators
from ipubench.loader.stages import InProcess, Prefetcher, Rebatcher, SkipBatches
from ipubench.loader.state import Position
from ipubench.loader.strategies import BatchStrategy, describe, resolve_batching

T_co = TypeVar("T_co", covariant=True, default=Any)

_SEED_FOR_RANKS = 42
# Samples per task under a batch strategy. Fixed, so that random streams do not depend on the workers.
_CHUNK = 16
_SETTINGS = frozenset(field.name for field in dataclasses.fields(LoaderConfig))


class DataLoader(Generic[T_co]):
    """A drop-in for `torch.utils.data.DataLoader`. docs/loader.md describes the added keywords."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        dp_rank: int = 0,
        dp_world_size: int = 1,
        worker_mode: str = "auto",
        use_background_prefetcher: bool = False,
        target_device: str | int | torch.device | None = None,
        collate_batches: bool = True,
        batch_strategy: BatchStrategy | None = None,
    ) -> None:
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise ValueError(
                "batch_sampler is mutually exclusive with batch_size, shuffle, sampler and drop_last"
            )
        batch_size, batch_strategy = resolve_batching(batch_size, batch_sampler, batch_strategy, drop_last)
        num_workers = integer("num_workers", num_workers, 0)
        dp_rank, dp_world_size = validate_rank(dp_rank, dp_world_size)
        if prefetch_factor is None and (num_workers or use_background_prefetcher):
            prefetch_factor = DEFAULT_PREFETCH
        if seed is None and dp_world_size > 1:
            seed = _SEED_FOR_RANKS
        self._config = config = LoaderConfig(
            batch_size=batch_size,
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            collate_batches=bool(collate_batches),
            num_workers=num_workers,
            worker_mode=resolve_worker_mode(worker_mode, dataset),
            prefetch_factor=None
            if prefetch_factor is None
            else integer("prefetch_factor", prefetch_factor, 0),
            persistent_workers=bool(persistent_workers),
            use_background_prefetcher=bool(use_background_prefetcher),
            timeout=seconds("timeout", timeout),
            in_order=bool(in_order),
            seed=None if seed is None else integer("seed", seed),
            dp_rank=dp_rank,
            dp_world_size=dp_world_size,
            pin_memory=bool(pin_memory),
            pin_memory_device=pin_memory_device,
            target_device=target_device,
        )
        if batch_strategy is not None and dp_world_size > 1:
            warnings.warn("under a batch_strategy, ranks may get different numbers of batches", stacklevel=2)
        self._strategy = batch_strategy
        grouping = (config.batch_size, config.drop_last) if batch_strategy is None else (_CHUNK, False)
        self._sampling = Sampling(dataset, config, sampler, batch_sampler, generator, *grouping)
        self.dataset = dataset
        self.sampler = self._sampling.sampler
        self.batch_sampler = self._sampling.batch_sampler if batch_strategy is None else None
        self.collate_fn = choose_collation(
            collate_fn, dataset, self._sampling.batched, config.collate_batches
        )
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = resolve_context(multiprocessing_context)
        self.generator = generator
        self._placement = DevicePlacement.of(config)
        self._dataset_epoch = EpochForwarder(dataset)
        self._next_position = Position(epoch=0)
        self._current_position: Position | None = None
        self._epoch_is_fixed = False
        self._resources: Resources | None = None
        self._iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()

    @property
    def config(self) -> LoaderConfig:
        """The settings, read-only. Each is also an attribute of the loader, as in torch."""
        return self._config

    def __getattr__(self, name: str) -> Any:
        if name not in _SETTINGS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        fixed = name in _SETTINGS or name in ("dataset", "sampler", "batch_sampler")
        if fixed and "_iterators" in vars(self):
            raise ValueError(f"{name} cannot be set after the DataLoader is made; make another one")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_resources": None, "_iterators": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _iterators=weakref.WeakSet())

    def __len__(self) -> int:
        if self._strategy is not None:
            raise TypeError("under this batch_strategy the number of batches depends on the samples")
        return self._sampling.tasks_in_epoch()

    def __iter__(self) -> LoaderIterator:
        position = self._current_position = self._next_position
        self._next_position = Position(position.epoch + (not self._epoch_is_fixed))
        self._sampling.set_epoch(position.epoch, self._epoch_is_fixed)
        dataset_epoch = self._dataset_epoch.send(position.epoch, self._epoch_is_fixed)
        worker_seed, indices = self._sampling.start(position, self.generator)
        tasks: Iterator[Task] = itertools.starmap(Task, enumerate(indices))
        seekable = not self._sampling.iterable and self._strategy is None
        if seekable and position.batches:
            tasks = itertools.islice(tasks, position.batches, None)
        items_total = self._sampling.items_in_epoch()
        resources = self._open()
        batches, release = self._load(
            resources, EpochStart(position.epoch, dataset_epoch, worker_seed), tasks
        )
        if self._strategy is not None:
            collate = self._strategy_collate_fn(resources, position.epoch)
            batches = Rebatcher(batches, copy.deepcopy(self._strategy), collate, self._config.drop_last)
        if not seekable and position.batches:
            batches = SkipBatches(batches, position.batches)
        if self._placement is not None:
            batches = self._placement.attach(batches)
        iterator = LoaderIterator(self, batches, position, items_total, release, seekable)
        self._iterators.add(iterator)
        return iterator

    def set_epoch(self, epoch: int) -> None:
        """Use this epoch for every iteration until the next call. A loaded position in it is kept."""
        epoch = integer("epoch", epoch, 0)
        if epoch != self._next_position.epoch:
            self._next_position = Position(epoch)
        if self._current_position is not None and self._current_position.epoch != epoch:
            self._current_position = None
        self._epoch_is_fixed = True
        self._sampling.set_epoch(epoch, fixed=True)
        self._dataset_epoch.send(epoch, fixed=True)

    def reset(self) -> None:
        """Abandon the current iteration or a loaded position, so that the next loop covers a whole epoch."""
        self._end_iterators("reset()")
        self._current_position, self._next_position = None, Position(self._next_position.epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch consumed; prefetched batches do not count."""
        position = (
            self._next_position
            if self._current_position is None or self._current_position.finished
            else self._current_position
        )
        if position.generator is None and self._sampling.generator is not None:
            position = dataclasses.replace(position, generator=self._sampling.generator.get_state())
        return saved_state.save(position, self._epoch_is_fixed, self._resume_settings())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration continue from a saved position."""
        self._next_position, self._epoch_is_fixed = saved_state.load(state_dict, self._resume_settings())
        self._end_iterators("load_state_dict()")
        self._current_position = None

    def close(self) -> None:
        """Stop the workers and free the buffers. Batches stay valid, and the loader can be iterated again."""
        self._end_iterators("close()")
        if self._resources is not None and self._resources.pid == os.getpid():
            self._resources.close()

    def __enter__(self) -> DataLoader[T_co]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end_iterators(self, reason: str) -> None:
        for iterator in list(self._iterators):
            iterator.end(reason)

    def _open(self) -> Resources:
        # Workers and buffers inherited through a fork belong to the parent process.
        if self._resources is None or self._resources.pid != os.getpid():
            self._resources = Resources(self._config, self._placement)
            # Runs when the loader is dropped, or at exit before multiprocessing waits for its children.
            Finalize(self, self._resources.close, exitpriority=10)
        return self._resources

    def _load(
        self, resources: Resources, start: EpochStart, tasks: Iterator[Task]
    ) -> tuple[Iterator[Batch], Callable[[bool], None]]:
        """Return the stage that loads batches, and the function that releases its workers."""
        config, rebatched = self._config, self._strategy is not None
        collate_fn = list if rebatched else self.collate_fn
        spec = WorkerSpec(
            dataset=self.dataset,
            config=config,
            iterable=self._sampling.iterable,
            batched=self._sampling.batched,
            group_size=_CHUNK if rebatched else config.batch_size or 1,
            drop_short=config.drop_last and not rebatched,
            collate_fn=None if collate_fn is default_collate and self._sampling.batched else collate_fn,
            worker_init_fn=self.worker_init_fn,
        )
        if not config.producers:
            fetcher = Fetcher(spec)
            fetcher.begin(start)
            return InProcess(fetcher, tasks, resources.allocator), lambda healthy: None
        workers = resources.acquire_workers(spec, start.worker_seed, self.multiprocessing_context)
        try:
            workers.begin(start)
            return Prefetcher(workers, tasks, config.prefetch_factor or 0), functools.partial(
                resources.release_workers, workers
            )
        except BaseException:
            resources.release_workers(workers, healthy=False)
            raise

    def _strategy_collate_fn(self, resources: Resources, epoch: int) -> Callable[[int, list[Any]], Any]:
        config, collate_fn = self._config, self.collate_fn
        if collate_fn is default_collate:
            return lambda number, samples: collate_into(samples, resources.allocator())
        if config.seed is None or (config.producers and not config.uses_processes):
            return lambda number, samples: collate_fn(samples)
        generators = SeededGenerators(config.seed, epoch, COLLATION, config.dp_rank)
        return lambda number, samples: generators.call(number, collate_fn, samples)

    def _resume_settings(self) -> dict[str, Any]:
        """The settings that saved state must match. The rank is not one, so any rank can load the state."""
        config = self._config
        return {
            "dataset_length": length_of(self.dataset),
            "batch_size": getattr(self.batch_sampler, "batch_size", config.batch_size),
            "batch_strategy": describe(self._strategy),
            "drop_last": config.drop_last,
            "shuffle": config.shuffle,
            "seed": config.seed,
            "dp_world_size": config.dp_world_size,
            # The order of an iterable dataset depends on how many workers share it out.
            "iterable_workers": max(1, config.num_workers) if self._sampling.iterable else None,
        }
