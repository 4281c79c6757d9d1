"""Sharding and shuffling. Workers agree on the order through the seed alone, without communicating."""

from __future__ import annotations

import itertools
import random
from collections import deque
from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, Protocol, TypeVar

import numpy as np


@dataclass(frozen=True)
class Partition:
    """Part `index` of `count` equal parts of an endless sequence, which is split `chunk_size` items at a time."""

    index: int = 0
    count: int = 1
    chunk_size: int = 1

    def positions(self, epoch_length: int) -> Iterator[int]:
        """This part's positions in the sequence, in ascending order. `epoch_length` may be an estimate."""
        for round_number in itertools.count():
            first = round_number * self.count * self.chunk_size
            # After the first epoch, each round's chunks are rotated at random. Otherwise a worker could get
            # the same utterances in every epoch, and would hang if all of those were filtered out.
            rotation = random.Random(round_number).randrange(self.count) if first >= epoch_length else 0
            start = first + (self.index + rotation) % self.count * self.chunk_size
            yield from range(start, start + self.chunk_size)

    def lines(self, length: int, seed: int | None) -> Iterator[tuple[int, int]]:
        """This part's (epoch, line) pairs from a list of `length` lines. A seed reshuffles it every epoch."""
        for epoch, positions in itertools.groupby(self.positions(length), lambda at: at // length):
            order = range(length) if seed is None else generator(seed, "order", epoch).permutation(length)
            for position in positions:
                yield epoch, int(order[position % length])


def generator(seed: int, purpose: str, *numbers: int) -> np.random.Generator:
    """An independent random generator for each combination of seed, purpose and numbers."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(*purpose.encode(), *numbers)))


class _Buffered(Protocol):
    @property
    def epoch(self) -> int: ...
    @property
    def buffered_bytes(self) -> int: ...


T = TypeVar("T", bound=_Buffered)
_BLOCK_BYTES = 2**24


def reorder_in_blocks(
    items: Iterable[T], size: int, reorder: Callable[[list[T]], Iterable[T]]
) -> Iterator[T]:
    """Reorder an endless stream in blocks of at most `size` items. A block never spans two epochs.

    One item is yielded for each item read, so the cost of filling a block is spread evenly over the run.
    """
    ready: deque[T] = deque()
    block: list[T] = []
    block_bytes = 0
    for item in items:
        if block and (len(block) == size or item.epoch != block[0].epoch or block_bytes > _BLOCK_BYTES):
            while ready:
                yield ready.popleft()
            ready.extend(reorder(block))
            block, block_bytes = [], 0
        block.append(item)
        block_bytes += item.buffered_bytes
        if ready:
            yield ready.popleft()
