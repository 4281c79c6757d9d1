"""Who reads what, and in which order. Readers agree through the seed alone, and never talk."""

from __future__ import annotations

import itertools
import random
from collections import deque
from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, Protocol, TypeVar

import numpy as np


@dataclass(frozen=True)
class Hand:
    """One of `players` equal shares of an endless sequence, which is dealt `chunk` places at a time."""

    index: int = 0
    players: int = 1
    chunk: int = 1

    def places(self, period: int) -> Iterator[int]:
        """This hand's places, rising, in a sequence whose epochs have about `period` places."""
        for deal in itertools.count():
            first = deal * self.players * self.chunk
            # After the first epoch the players change seats. Otherwise one could be dealt the same
            # utterances for ever, and would hang if those were all filtered.
            turn = random.Random(deal).randrange(self.players) if first >= period else 0
            start = first + (self.index + turn) % self.players * self.chunk
            yield from range(start, start + self.chunk)

    def lines(self, count: int, seed: int | None) -> Iterator[tuple[int, int]]:
        """This hand's (epoch, line) pairs from a list, in an order that a seed shuffles every epoch."""
        for epoch, places in itertools.groupby(self.places(count), lambda place: place // count):
            order = range(count) if seed is None else generator(seed, "order", epoch).permutation(count)
            for place in places:
                yield epoch, int(order[place % count])


def generator(seed: int, purpose: str, *numbers: int) -> np.random.Generator:
    """A random stream that shares nothing with that of any other purpose or numbers."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(*purpose.encode(), *numbers)))


class _Buffered(Protocol):
    @property
    def epoch(self) -> int: ...
    @property
    def held_bytes(self) -> int: ...


T = TypeVar("T", bound=_Buffered)
_BLOCK_BYTES = 2**24


def in_blocks(items: Iterable[T], size: int, arrange: Callable[[list[T]], Iterable[T]]) -> Iterator[T]:
    """Rearrange an endless stream in blocks of one epoch and at most `size` items.

    One item goes out for each that comes in, so the cost of filling a block is spread evenly and a
    short run pays its share.
    """
    ready: deque[T] = deque()
    block: list[T] = []
    held = 0
    for item in items:
        if block and (len(block) == size or item.epoch != block[0].epoch or held > _BLOCK_BYTES):
            while ready:
                yield ready.popleft()
            ready.extend(arrange(block))
            block, held = [], 0
        block.append(item)
        held += item.held_bytes
        if ready:
            yield ready.popleft()
