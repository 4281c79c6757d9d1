"""The samplers that a loader makes for `seed` and `dp_world_size`.

Their base classes matter. Lightning leaves a loader alone if its sampler is a DistributedSampler, and
otherwise shards it, with shuffling if the sampler is a RandomSampler. So a sampler here is a
DistributedSampler exactly when it already yields one rank's share.
"""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Sized

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler, RandomSampler


def shard(items: Iterable[Any], rank: int, world_size: int) -> Iterator[Any]:
    """Yield every `world_size`-th item from `rank` on, padding from the start as DistributedSampler does."""
    stream = iter(items)
    if world_size == 1:
        # `yield from stream` would close a file or generator that the dataset means to go on with.
        yield from itertools.chain(stream)
        return
    first = group = list(itertools.islice(stream, world_size))
    while group:
        yield group[rank] if rank < len(group) else first[(rank - len(group)) % len(first)]
        group = list(itertools.islice(stream, world_size))


class SeededRandomSampler(RandomSampler):
    """Shuffles the whole dataset in the order of a one-rank DistributedSampler with this seed."""

    def __init__(self, data_source: Sized, seed: int) -> None:
        super().__init__(range(1))  # it would refuse an empty dataset
        self.data_source = data_source
        self.seed = seed
        self.epoch = 0
        self._iterations = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._iterations = epoch, 0

    def permutation(self, epochs_later: int = 0) -> NDArray[np.int64]:
        return _permutation(len(self), self.seed + self.epoch + epochs_later)

    def __iter__(self) -> Iterator[int]:
        # Some versions of Accelerate never call set_epoch, and expect a RandomSampler to reshuffle anyway.
        self._iterations += 1
        yield from self.permutation(self._iterations - 1).tolist()


class RankSampler(DistributedSampler[Any]):
    """The share of the dataset for `dp_rank`. A loader that is rebuilt with it does not shard again."""


class ShardedSampler(RankSampler):
    """The share of the user's own sampler for `dp_rank`. Other attributes are that sampler's."""

    def __init__(self, source: Any, rank: int, world_size: int) -> None:
        self.source, self.rank, self.num_replicas = source, rank, world_size

    def __iter__(self) -> Iterator[Any]:
        return shard(self.source, self.rank, self.num_replicas)

    def __len__(self) -> int:
        return -(-len(self.source) // self.num_replicas)

    def set_epoch(self, epoch: int) -> None:
        if callable(getattr(self.source, "set_epoch", None)):
            self.source.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)


def draw_permutation(sampler: Any) -> NDArray[np.int64] | None:
    """Return the epoch's whole order as an array, if the sampler is a plain shuffle. Otherwise draw nothing."""
    if type(sampler) is SeededRandomSampler:
        return sampler.permutation()
    plain = type(sampler) is RandomSampler and sampler.generator is None and not sampler.replacement
    if not plain or len(sampler) != len(sampler.data_source):
        return None
    # The same draws as RandomSampler makes.
    return _permutation(len(sampler), int(torch.empty((), dtype=torch.int64, device="cpu").random_()))


def _permutation(length: int, seed: int) -> NDArray[np.int64]:
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed), device="cpu").numpy()
