"""Endless streams of one worker's utterances, from a raw list or from shards. No audio is decoded here."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Iterator

import numpy as np

from ipubench.workloads.conformer.corpus.listing import Listing
from ipubench.workloads.conformer.corpus.shards import count_utterances, read_shard
from ipubench.workloads.conformer.corpus.utterance import Unreadable, Utterance
from ipubench.workloads.conformer.speech.order import Partition


@dataclass(frozen=True)
class CorpusEntry:
    epoch: int
    utterance_id: int
    """The utterance's index in the list; or its shard's index times 2**32, plus its index in the shard."""
    utterance: Utterance | Unreadable


class RawSource:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.count = len(listing)

    def stream(self, partition: Partition, seed: int | None) -> Iterator[CorpusEntry]:
        return itertools.starmap(self._entry, partition.lines(self.count, seed))

    def sample(self, limit: int) -> Iterator[CorpusEntry]:
        """Every utterance, or `limit` evenly spaced ones."""
        lines = np.linspace(0, self.count - 1, min(self.count, limit)).round()
        return (self._entry(0, int(line)) for line in lines)

    def _entry(self, epoch: int, line: int) -> CorpusEntry:
        try:
            return CorpusEntry(epoch, line, self._listing.utterance(line))
        except Unreadable as error:
            return CorpusEntry(epoch, line, error)


class ShardSource:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.count = count_utterances(listing)

    def stream(self, partition: Partition, seed: int | None) -> Iterator[CorpusEntry]:
        """Shards are split among groups of workers, and a group's utterances are split among its members.

        With at least two shards per worker, each worker is a group of its own and no shard is opened twice.
        """
        shards, workers = len(self._listing), partition.count
        groups = max(n for n in range(1, workers + 1) if workers % n == 0 and (n == 1 or 2 * n <= shards))
        member, group = divmod(partition.index, groups)
        positions = Partition(member, workers // groups, partition.chunk_size).positions(self.count // groups)
        wanted = next(positions)
        entries = itertools.starmap(self._entries, Partition(group, groups).lines(shards, seed))
        for position, entry in enumerate(itertools.chain.from_iterable(entries)):
            if position == wanted:
                yield entry
                wanted = next(positions)

    def sample(self, limit: int) -> Iterator[CorpusEntry]:
        """Every utterance, or the first `limit`."""
        shards = (self._entries(0, line) for line in range(len(self._listing)))
        return itertools.islice(itertools.chain.from_iterable(shards), limit)

    def _entries(self, epoch: int, line: int) -> Iterator[CorpusEntry]:
        try:
            path, where = self._listing.shard(line)
        except Unreadable as error:
            yield CorpusEntry(epoch, line << 32, error)
            return
        for utterance_id, (utterance, _) in enumerate(read_shard(path, where), line << 32):
            yield CorpusEntry(epoch, utterance_id, utterance)
