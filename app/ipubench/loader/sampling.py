"""Which samples a rank loads, and in what order."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Sized

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ipubench.loader.config import LoaderConfig
from ipubench.loader.seeding import ORDER, SeededGenerators, derive_seed
from ipubench.loader.state import Position


def shard(items: Iterable[Any], rank: int, world_size: int) -> Iterator[Any]:
    """Yield every `world_size`-th item from `rank` on, padding from the start as DistributedSampler does."""
    stream = iter(items)
    if world_size == 1:
        # Not `yield from`, which would close a file or generator that the dataset means to go on with.
        yield from itertools.chain(stream)
        return
    first = turn = list(itertools.islice(stream, world_size))
    while turn:
        yield turn[rank] if rank < len(turn) else first[(rank - len(turn)) % len(first)]
        turn = list(itertools.islice(stream, world_size))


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
        self._dataset = dataset
        self._config = config
        self._group_size = group_size
        self._drop_short = drop_short
        self._given_batches = batch_sampler is not None
        self._custom = sampler is not None or self._given_batches
        if self.iterable and (self._custom or config.shuffle):
            raise ValueError("an iterable dataset has its own order: drop shuffle, sampler and batch_sampler")
        if sampler is not None and config.shuffle:
            raise ValueError("sampler option is mutually exclusive with shuffle")
        self._inner = getattr(batch_sampler, "sampler", sampler)
        if config.dp_world_size > 1 and isinstance(self._inner, DistributedSampler):
            raise ValueError(
                "a DistributedSampler and dp_world_size would split the data twice: give only one"
            )
        if sampler is None and not self.iterable:
            sampler = SequentialSampler(dataset) if self._custom else _own_sampler(dataset, config, generator)
        if batch_sampler is None and group_size is not None and not self.iterable:
            batch_sampler = BatchSampler(sampler, group_size, drop_short)
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.batched = self._given_batches or group_size is not None
        self._forwarders = [
            EpochForwarder(batch_sampler),
            EpochForwarder(self._inner if self._custom else sampler),
        ]
        # The generator whose state decides the order; None for the global one.
        self.generator = getattr(self._inner, "generator", None) if self._custom else generator
        if not isinstance(self.generator, torch.Generator):
            self.generator = None

    def set_epoch(self, epoch: int, fixed: bool) -> None:
        for forwarder in self._forwarders:
            forwarder.send(epoch, fixed)

    def start(
        self, position: Position, loaders_generator: torch.Generator | None
    ) -> tuple[int, Iterator[Any]]:
        """Start an epoch, and return the workers' base seed and an iterator over each task's indices.

        Without `seed`, this consumes random numbers exactly as torch's loader does.
        """
        config, source = self._config, self.generator or torch.default_generator
        resumed, callers_state = position.generator is not None, source.get_state()
        if position.generator is not None:
            source.set_state(position.generator)
        elif self.generator is not None or (config.seed is None and (config.shuffle or self._custom)):
            position.generator = callers_state
        try:
            if config.seed is None:
                seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loaders_generator)
                return int(seed), self._drawn()
            worker_seed = derive_seed(config.seed, position.epoch, config.dp_rank)
            if self._custom:
                return worker_seed, SeededGenerators(config.seed, position.epoch, ORDER).call(0, self._drawn)
            return worker_seed, self._drawn()
        finally:
            if resumed and self.generator is None:
                source.set_state(callers_state)

    def tasks_in_epoch(self) -> int:
        if self._given_batches:
            return self._per_rank(self.batch_sampler)
        return -(-self._samples_in_epoch() // (self._group_size or 1))

    def items_in_epoch(self) -> int | None:
        try:
            return self._samples_in_epoch()
        except (TypeError, NotImplementedError):
            return None

    def _samples_in_epoch(self) -> int:
        size, drop_short = self._group_size or 1, self._drop_short
        if self._given_batches:
            batches, config = self.batch_sampler, self._config
            if isinstance(batches, (list, tuple)):
                return sum(map(len, shard(batches, config.dp_rank, config.dp_world_size)))
            if type(batches) is not BatchSampler or config.dp_world_size > 1:
                raise TypeError("the number of samples is unknown until this batch sampler has run")
            count, size, drop_short = len(self._inner), batches.batch_size, batches.drop_last
        elif self.iterable or self._custom:
            count = self._per_rank(self._dataset if self.iterable else self.sampler)
        else:
            count = len(self.sampler)
        return count - count % size if drop_short else count

    def _per_rank(self, items: Sized) -> int:
        return -(-len(items) // self._config.dp_world_size)

    def _drawn(self) -> Iterator[Any]:
        """Take the first task now, because samplers shuffle lazily and the generators are seeded now."""
        tasks = self._tasks()
        return itertools.chain(list(itertools.islice(tasks, 1)), tasks)

    def _tasks(self) -> Iterator[Any]:
        if self.iterable:
            return itertools.repeat(None)
        rank, world_size = self._config.dp_rank, self._config.dp_world_size
        if self._given_batches:
            # Copied, because a batch sampler may refill one list.
            return shard(map(list, self.batch_sampler), rank, world_size)
        indices = shard(self.sampler, rank, world_size) if self._custom else iter(self.sampler)
        return indices if self._group_size is None else _groups(indices, self._group_size, self._drop_short)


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
        own = getattr(self._target, "epoch", None)
        if isinstance(own, int) and not fixed and (self._set_by_user or own not in (self._sent, -1)):
            self._set_by_user = True
            return own
        self._target.set_epoch(epoch)
        self._sent = getattr(self._target, "epoch", epoch)
        return epoch


def _own_sampler(dataset: Any, config: LoaderConfig, generator: torch.Generator | None) -> Any:
    if config.seed is not None and (config.shuffle or config.dp_world_size > 1):
        return DistributedSampler(dataset, config.dp_world_size, config.dp_rank, config.shuffle, config.seed)
    return RandomSampler(dataset, generator=generator) if config.shuffle else SequentialSampler(dataset)


def _groups(indices: Iterator[Any], size: int, drop_short: bool) -> Iterator[list[Any]]:
    while (group := list(itertools.islice(indices, size))) and (len(group) == size or not drop_short):
        yield group
