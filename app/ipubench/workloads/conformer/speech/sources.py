"""One reader's endless share of a corpus's utterances, as descriptions that are cheap to hold."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Iterator

import numpy as np

from ipubench.workloads.conformer.corpus import Listing, Unreadable, Utterance, count_in_shards, walk_shard
from ipubench.workloads.conformer.speech.order import Hand


@dataclass(frozen=True)
class Entry:
    epoch: int
    identity: int
    """The utterance's place in the list, or its shard's place times 2**32 plus its own in the shard."""
    found: Utterance | Unreadable


class RawSource:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.count = len(listing)

    def share(self, hand: Hand, seed: int | None) -> Iterator[Entry]:
        return itertools.starmap(self._entry, hand.lines(self.count, seed))

    def sample(self, most: int) -> Iterator[Entry]:
        """Every utterance, or `most` from all over the list."""
        return (self._entry(0, line) for line in _spaced(self.count, most))

    def _entry(self, epoch: int, line: int) -> Entry:
        try:
            return Entry(epoch, line, self._listing.utterance(line))
        except Unreadable as fault:
            return Entry(epoch, line, fault)


class ShardSource:
    def __init__(self, listing: Listing, skip_unreadable: bool) -> None:
        self._listing = listing
        self.count = count_in_shards(listing, skip_unreadable)

    def share(self, hand: Hand, seed: int | None) -> Iterator[Entry]:
        """Shards are dealt to teams of readers, and each team deals out the utterances in its shards.

        With two shards a reader or more, every reader is its own team and no shard is opened twice.
        """
        shards = len(self._listing)
        teams = max(
            n for n in range(1, hand.players + 1) if hand.players % n == 0 and (n == 1 or 2 * n <= shards)
        )
        seat, team = divmod(hand.index, teams)
        places = Hand(seat, hand.players // teams, hand.chunk).places(self.count // teams)
        wanted = next(places)
        entries = itertools.starmap(self._entries, Hand(team, teams).lines(shards, seed))
        for place, entry in enumerate(itertools.chain.from_iterable(entries)):
            if place == wanted:
                yield entry
                wanted = next(places)

    def sample(self, most: int) -> Iterator[Entry]:
        """Every utterance, or the first `most`."""
        shards = (self._entries(0, line) for line in range(len(self._listing)))
        return itertools.islice(itertools.chain.from_iterable(shards), most)

    def _entries(self, epoch: int, line: int) -> Iterator[Entry]:
        try:
            path, where = self._listing.shard(line)
        except Unreadable as fault:
            yield Entry(epoch, line << 32, fault)
            return
        for identity, (found, _) in enumerate(walk_shard(path, where), line << 32):
            yield Entry(epoch, identity, found)


def _spaced(count: int, most: int) -> list[int]:
    return [int(line) for line in np.linspace(0, count - 1, min(count, most)).round()]
