"""Which samples a rank loads, and in what order."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, NamedTuple, Sized

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    IterDataPipe,
    RandomSampler,
    SequentialSampler,
)

from ipubench.loader.config import LoaderConfig
from ipubench.loader.datapipes import broadcast_seed
from ipubench.loader.samplers import RankSampler, SeededRandomSampler, ShardedSampler, draw_permutation, shard
from ipubench.loader.seeding import ORDER, SeededGenerators, derive_seed
from ipubench.loader.state import Position


def is_iterable_style(dataset: object) -> bool:
    if isinstance(dataset, IterableDataset):
        return True
    if hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__"):
        return False
    if isinstance(dataset, Iterable):
        return True
    raise TypeError(f"a dataset needs __getitem__ or __iter__, and {type(dataset).__name__} has neither")


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class EpochOrder(NamedTuple):
    indices: Iterator[Any]  # one item for each task
    worker_seed: int
    datapipe_seed: int | None


class Sampling:
    """The samplers of one loader. `group_size` is None when samples are not batched."""

    def __init__(
        self,
        dataset: Any,
        config: LoaderConfig,
        sampler: Any,
        batch_sampler: Any,
        generator: torch.Generator | None,
        group_size: int | None,
        drop_short: bool,
    ) -> None:
        self.iterable = is_iterable_style(dataset)
        self.given_batches = batch_sampler is not None
        self.batched = self.given_batches or group_size is not None
        self._dataset = dataset
        self._config = config
        self._group_size = group_size
        self._drop_short = drop_short
        self._has_user_sampler = sampler is not None or self.given_batches
        self._datapipe = isinstance(dataset, IterDataPipe)
        if self.iterable and (self._has_user_sampler or (config.shuffle and not self._datapipe)):
            raise ValueError("an iterable dataset has its own order: drop shuffle, sampler and batch_sampler")
        if sampler is not None and config.shuffle:
            raise ValueError("sampler option is mutually exclusive with shuffle")
        self._index_sampler = inner = getattr(batch_sampler, "sampler", sampler)
        self._shard = _remaining_shard(inner, config)
        self.rank = config.dp_rank if config.dp_world_size > 1 else _rank_of(inner, batch_sampler)
        if self._has_user_sampler:
            sampler = SequentialSampler(dataset) if sampler is None else sampler
            if self._shard[1] > 1:
                sampler = ShardedSampler(sampler, *self._shard)
        elif not self.iterable:
            inner = sampler = _default_sampler(dataset, config, generator)
        if batch_sampler is None and group_size is not None and not self.iterable:
            batch_sampler = BatchSampler(sampler, group_size, drop_short)
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self._forwarders = [EpochForwarder(batch_sampler), EpochForwarder(inner)]
        # The generator whose state decides the order; None for the global one.
        source = getattr(inner, "generator", None) if self._has_user_sampler else generator
        self.generator = source if isinstance(source, torch.Generator) else None

    def set_epoch(self, epoch: int, fixed: bool) -> None:
        for forwarder in self._forwarders:
            forwarder.send(epoch, fixed)

    def start(self, position: Position, loaders_generator: torch.Generator | None) -> EpochOrder:
        """Draw an epoch's order, or draw it again from the generator state that `position` has saved."""
        config, source = self._config, self.generator or torch.default_generator
        resumed, callers_state = position.generator is not None, source.get_state()
        may_shuffle = config.shuffle or self._has_user_sampler or self._datapipe
        if position.generator is not None:
            source.set_state(position.generator)
        elif self.generator is not None or (config.seed is None and may_shuffle):
            position.generator = callers_state
        try:
            if config.seed is None:
                return self._unseeded_order(position, loaders_generator, resumed)
            return self._seeded_order(config.seed, position.epoch)
        finally:
            if resumed and self.generator is None:
                source.set_state(callers_state)

    def tasks_in_epoch(self) -> int:
        if self.given_batches:
            return self._per_rank(self.batch_sampler)
        return -(-self._samples_in_epoch() // (self._group_size or 1))

    def items_in_epoch(self) -> int | None:
        try:
            return self._samples_in_epoch()
        except (TypeError, NotImplementedError):
            return None

    def _unseeded_order(
        self, position: Position, generator: torch.Generator | None, resumed: bool
    ) -> EpochOrder:
        """Consume random numbers exactly as torch's loader does, so that a seeded script gives the same run."""

        def draw() -> int:
            device = "cpu" if generator is None else generator.device
            return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))

        datapipe_seed = broadcast_seed(draw()) if self._datapipe else None
        if position.reused_workers:
            # Reused workers need no seed, but new ones do if they resume this epoch in another run.
            worker_seed = derive_seed(torch.initial_seed(), position.epoch, self.rank) if resumed else 0
        else:
            worker_seed = draw()
            if self._datapipe and self._config.num_workers:
                draw()  # torch draws a second seed for the DataPipe here, which its workers never use
        return EpochOrder(self._started_tasks(), worker_seed, datapipe_seed)

    def _seeded_order(self, seed: int, epoch: int) -> EpochOrder:
        if self._has_user_sampler:
            indices = SeededGenerators(seed, epoch, ORDER).call(0, self._started_tasks)
        else:
            indices = self._started_tasks()
        datapipe_seed = derive_seed(seed, epoch, ORDER) if self._datapipe else None
        return EpochOrder(indices, derive_seed(seed, epoch, self.rank), datapipe_seed)

    def _samples_in_epoch(self) -> int:
        size, drop_short = self._group_size or 1, self._drop_short
        if self.given_batches:
            batches = self.batch_sampler
            if isinstance(batches, (list, tuple)):
                return sum(map(len, shard(batches, *self._shard)))
            if type(batches) is not BatchSampler or self._shard[1] > 1:
                raise TypeError("the number of samples is unknown until this batch sampler has run")
            count, size, drop_short = len(self._index_sampler), batches.batch_size, batches.drop_last
        else:
            count = self._per_rank(self._dataset) if self.iterable else len(self.sampler)
        return count - count % size if drop_short else count

    def _per_rank(self, items: Sized) -> int:
        return -(-len(items) // self._shard[1])

    def _started_tasks(self) -> Iterator[Any]:
        """Take the first task now, because samplers shuffle lazily and the generators are ready now."""
        tasks = self._tasks()
        return itertools.chain(list(itertools.islice(tasks, 1)), tasks)

    def _tasks(self) -> Iterator[Any]:
        if self.iterable:
            return itertools.repeat(None)
        if self.given_batches:
            # Copied, because a batch sampler may refill one list.
            return shard(map(list, self.batch_sampler), *self._shard)
        size, order = self._group_size, draw_permutation(self.sampler)
        if size is None:
            indices: Iterable[Any] = self.sampler if order is None else order.tolist()
            return iter(indices)
        if order is None:
            return iter(BatchSampler(self.sampler, size, self._drop_short))
        # Slices of an array, because a Python integer for each index costs more than gathering its row.
        stop = len(order) - (len(order) % size if self._drop_short else 0)
        return (order[start : start + size] for start in range(0, stop, size))


class EpochForwarder:
    """Calls `set_epoch` of a sampler or dataset, until the user is seen to call it directly."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._sent = 0
        self._set_by_user = False

    def send(self, epoch: int, fixed: bool) -> int | None:
        """Forward the epoch, and return the target's epoch, or None if it has no `set_epoch`."""
        if not callable(getattr(self._target, "set_epoch", None)):
            return None
        current = getattr(self._target, "epoch", None)
        if isinstance(current, int) and not fixed and (self._set_by_user or current not in (self._sent, -1)):
            self._set_by_user = True
            return current
        self._target.set_epoch(epoch)
        self._sent = getattr(self._target, "epoch", epoch)
        return epoch


def _remaining_shard(sampler: object, config: LoaderConfig) -> tuple[int, int]:
    """Return the rank and world size by which the given sampler still has to be sharded."""
    wanted = config.dp_rank, config.dp_world_size
    if config.dp_world_size == 1 or not isinstance(sampler, DistributedSampler):
        return wanted
    if isinstance(sampler, RankSampler) and (sampler.rank, sampler.num_replicas) == wanted:
        return 0, 1
    raise ValueError("a DistributedSampler and dp_world_size would split the data twice: give only one")


def _rank_of(sampler: object, batch_sampler: object) -> int:
    """Return the rank for which someone else has sharded the data, so that its random draws differ too."""
    if isinstance(sampler, DistributedSampler):
        return int(getattr(sampler, "rank", 0))
    # Accelerate's BatchSamplerShard, perhaps inside the sampler by which it skips batches.
    candidates = sampler, batch_sampler, getattr(batch_sampler, "batch_sampler", None)
    return max(int(getattr(candidate, "process_index", 0)) for candidate in candidates)


def _default_sampler(dataset: Any, config: LoaderConfig, generator: torch.Generator | None) -> Any:
    if config.seed is not None and config.dp_world_size > 1:
        return RankSampler(dataset, config.dp_world_size, config.dp_rank, config.shuffle, config.seed)
    if not config.shuffle:
        return SequentialSampler(dataset)
    if config.seed is None:
        return RandomSampler(dataset, generator=generator)
    return SeededRandomSampler(dataset, config.seed)
