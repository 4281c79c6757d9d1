"""The DataLoader: torch's arguments, epochs and resuming, and the assembly of a pass from its stages."""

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
    rank_among,
    resolve_worker_mode,
    seconds,
)
from ipubench.loader.device import Delivery
from ipubench.loader.fetch import Batch, Fetcher, Job, PassStart, Task
from ipubench.loader.iterator import LoaderIterator
from ipubench.loader.order import EpochRelay, Order, length_of
from ipubench.loader.processes import resolve_context
from ipubench.loader.resources import Resources
from ipubench.loader.seeding import COLLATION, Streams
from ipubench.loader.stages import InProcess, Prefetch, Regroup, Replay
from ipubench.loader.state import Cursor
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
        dp_rank, dp_world_size = rank_among(dp_rank, dp_world_size)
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
        self._order = Order(dataset, config, sampler, batch_sampler, generator, *grouping)
        self.dataset = dataset
        self.sampler = self._order.sampler
        self.batch_sampler = self._order.batch_sampler if batch_strategy is None else None
        self.collate_fn = choose_collation(collate_fn, dataset, self._order.batched, config.collate_batches)
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = resolve_context(multiprocessing_context)
        self.generator = generator
        self._delivery = Delivery.of(config)
        self._dataset_epoch = EpochRelay(dataset)
        self._upcoming = Cursor(epoch=0)
        self._latest: Cursor | None = None
        self._pinned = False
        self._resources: Resources | None = None
        self._passes: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()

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
        if fixed and "_passes" in vars(self):
            raise ValueError(f"{name} cannot be set after the DataLoader is made; make another one")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_resources": None, "_passes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())

    def __len__(self) -> int:
        if self._strategy is not None:
            raise TypeError("under this batch_strategy the number of batches depends on the samples")
        return self._order.tasks_in_pass()

    def __iter__(self) -> LoaderIterator:
        cursor = self._latest = self._upcoming
        self._upcoming = Cursor(cursor.epoch + (not self._pinned))
        self._order.set_epoch(cursor.epoch, self._pinned)
        dataset_epoch = self._dataset_epoch.send(cursor.epoch, self._pinned)
        worker_seed, indices = self._order.start(cursor, self.generator)
        tasks: Iterator[Task] = itertools.starmap(Task, enumerate(indices))
        seekable = not self._order.iterable and self._strategy is None
        if seekable and cursor.batches:
            tasks = itertools.islice(tasks, cursor.batches, None)
        items_total = self._order.items_in_pass()
        resources = self._open()
        batches, release = self._load(resources, PassStart(cursor.epoch, dataset_epoch, worker_seed), tasks)
        if self._strategy is not None:
            collate = self._regrouped_collation(resources, cursor.epoch)
            batches = Regroup(batches, copy.deepcopy(self._strategy), collate, self._config.drop_last)
        if not seekable and cursor.batches:
            batches = Replay(batches, cursor.batches)
        if self._delivery is not None:
            batches = self._delivery.attach(batches)
        iterator = LoaderIterator(self, batches, cursor, items_total, release, seekable)
        self._passes.add(iterator)
        return iterator

    def set_epoch(self, epoch: int) -> None:
        """Make every pass from now on this epoch. A loaded position in the same epoch is kept."""
        epoch = integer("epoch", epoch, 0)
        if epoch != self._upcoming.epoch:
            self._upcoming = Cursor(epoch)
        if self._latest is not None and self._latest.epoch != epoch:
            self._latest = None
        self._pinned = True
        self._order.set_epoch(epoch, pinned=True)
        self._dataset_epoch.send(epoch, pinned=True)

    def reset(self) -> None:
        """Abandon the pass under way, or a loaded position: the next loop is a whole new pass."""
        self._end_passes("reset()")
        self._latest, self._upcoming = None, Cursor(self._upcoming.epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch consumed; prefetched batches do not count."""
        cursor = self._upcoming if self._latest is None or self._latest.finished else self._latest
        if cursor.generator is None and self._order.generator is not None:
            cursor = dataclasses.replace(cursor, generator=self._order.generator.get_state())
        return saved_state.save(cursor, self._pinned, self._resume_settings())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        self._upcoming, self._pinned = saved_state.load(state_dict, self._resume_settings())
        self._end_passes("load_state_dict()")
        self._latest = None

    def close(self) -> None:
        """Stop the workers and free the buffers. Batches stay valid, and a later pass starts afresh."""
        self._end_passes("close()")
        if self._resources is not None and self._resources.pid == os.getpid():
            self._resources.close()

    def __enter__(self) -> DataLoader[T_co]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end_passes(self, reason: str) -> None:
        for iterator in list(self._passes):
            iterator.end(reason)

    def _open(self) -> Resources:
        # After a fork, the workers and buffers that came along are still the parent's.
        if self._resources is None or self._resources.pid != os.getpid():
            self._resources = Resources(self._config, self._delivery)
            # Runs when the loader is dropped, or at exit before multiprocessing waits for its children.
            Finalize(self, self._resources.close, exitpriority=10)
        return self._resources

    def _load(
        self, resources: Resources, start: PassStart, tasks: Iterator[Task]
    ) -> tuple[Iterator[Batch], Callable[[bool], None]]:
        """The first stage of a pass, and the function that ends it."""
        config, regrouped = self._config, self._strategy is not None
        collate_fn = list if regrouped else self.collate_fn
        job = Job(
            dataset=self.dataset,
            config=config,
            iterable=self._order.iterable,
            batched=self._order.batched,
            group_size=_CHUNK if regrouped else config.batch_size or 1,
            drop_short=config.drop_last and not regrouped,
            collate_fn=None if collate_fn is default_collate and self._order.batched else collate_fn,
            worker_init_fn=self.worker_init_fn,
        )
        if not config.producers:
            fetcher = Fetcher(job)
            fetcher.begin(start)
            return InProcess(fetcher, tasks, resources.allocator), lambda healthy: None
        crew = resources.hire(job, start.worker_seed, self.multiprocessing_context)
        try:
            crew.begin(start)
            return Prefetch(crew, tasks, config.prefetch_factor or 0), functools.partial(
                resources.release, crew
            )
        except BaseException:
            resources.release(crew, healthy=False)
            raise

    def _regrouped_collation(self, resources: Resources, epoch: int) -> Callable[[int, list[Any]], Any]:
        config, collate_fn = self._config, self.collate_fn
        if collate_fn is default_collate:
            return lambda number, samples: collate_into(samples, resources.allocator())
        if config.seed is None or (config.producers and not config.uses_processes):
            return lambda number, samples: collate_fn(samples)
        streams = Streams(config.seed, epoch, COLLATION, config.dp_rank)
        return lambda number, samples: streams.call(number, collate_fn, samples)

    def _resume_settings(self) -> dict[str, Any]:
        """All that a position depends on. Not the rank: one rank's state serves them all."""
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
            "iterable_workers": max(1, config.num_workers) if self._order.iterable else None,
        }
