"""The speech pipeline: list, header, filters, shuffle, sort, and only then decoding."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Iterator, Tuple, Union

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.planning.plan import samples_per_step
from ipubench.workloads.conformer.corpus import Listing, Unreadable, Utterance
from ipubench.workloads.conformer.speech.audio import Extent, measure
from ipubench.workloads.conformer.speech.dictionary import Dictionary
from ipubench.workloads.conformer.speech.features import Features
from ipubench.workloads.conformer.speech.notes import REASONS, write_notes
from ipubench.workloads.conformer.speech.order import Hand, generator, in_blocks
from ipubench.workloads.conformer.speech.sources import Entry, RawSource, ShardSource

Item = Tuple[torch.Tensor, ...]

_SPEEDS = (0.9, 1.0, 1.1)
_CHECKED_UP_FRONT = 256
_SEARCHED_UP_FRONT = 10_000


@dataclass(frozen=True)
class _Kept:
    epoch: int
    identity: int
    utterance: Utterance
    extent: Extent
    speed: float
    labels: list[int]
    random: np.random.Generator

    @property
    def held_bytes(self) -> int:
        return len(self.utterance.data or b"")


@dataclass(frozen=True)
class _Dropped:
    """Keeps its place in the stream, so that it is counted when reached and not when read ahead."""

    epoch: int
    reason: str
    fault: str = ""
    held_bytes: int = 0


_Judged = Union[_Kept, _Dropped]


class SpeechDataset(IterableDataset[Item]):
    """An endless stream of (notes, features, feature length, target in, target out, target length).

    The epochs form one sequence, which is dealt to the workers of all instances a step's utterances
    at a time. As each worker makes whole steps, the steps of a job then follow that sequence.
    """

    def __init__(self, config: Config, instance_index: int = 0, instances: int = 1) -> None:
        listing = Listing(config)
        self._path = listing.path
        self._conf = config.train_conf
        self._seed = config.train_dataset.random_seed
        self._skip = config.train_dataset.skip_unreadable
        self._speeds = _SPEEDS if self._conf.speed_perturb else (1.0,)
        self._instance = Hand(instance_index, instances, samples_per_step(config))
        self._dictionary = Dictionary(config)
        self._features = Features(config)
        self._source = ShardSource(listing, self._skip) if listing.sharded else RawSource(listing)
        self._check_corpus()

    @property
    def listed(self) -> int:
        """The utterances in an epoch, before filtering."""
        return self._source.count

    def __iter__(self) -> Iterator[Item]:
        hand, worker = self._instance, get_worker_info()
        if worker is not None:
            hand = Hand(worker.id * hand.players + hand.index, worker.num_workers * hand.players, hand.chunk)
        stream: Iterator[_Judged] = map(
            self._judge, self._source.share(hand, self._seed if self._conf.shuffle else None)
        )
        # A raw list is already shuffled whole; only the inside of a shard keeps its order.
        if self._conf.shuffle and isinstance(self._source, ShardSource):
            random = generator(self._seed, "shuffle", hand.index)
            size = self._conf.shuffle_conf.shuffle_size
            stream = in_blocks(stream, size, lambda block: [block[i] for i in random.permutation(len(block))])
        if self._conf.sort:
            stream = in_blocks(stream, self._conf.sort_conf.sort_size, _by_length)
        return self._items(stream)

    def _judge(self, entry: Entry, speed: float | None = None) -> _Judged:
        if isinstance(entry.found, Unreadable):
            return self._skipped(entry.epoch, entry.found)
        try:
            extent = measure(entry.found)
        except Unreadable as fault:
            return self._skipped(entry.epoch, fault)
        random = generator(self._seed, "augment", entry.epoch, entry.identity)
        speed = speed or self._speeds[random.integers(len(self._speeds))]
        labels = self._dictionary.labels(entry.found.text)
        if reason := self._features.objection(extent, speed, labels):
            return _Dropped(entry.epoch, reason)
        return _Kept(entry.epoch, entry.identity, entry.found, extent, speed, labels, random)

    def _decode(self, judged: _Judged) -> Item | _Dropped:
        if isinstance(judged, _Dropped):
            return judged
        try:
            return self._features.tensors(
                judged.utterance, judged.extent, judged.speed, judged.labels, judged.random
            )
        except Unreadable as fault:
            return self._skipped(judged.epoch, fault)

    def _skipped(self, epoch: int, fault: Unreadable) -> _Dropped:
        if not self._skip:
            raise InputError(
                f"{fault}. To count and skip such faults, pass --train_dataset.skip_unreadable true"
            )
        return _Dropped(epoch, f"unreadable.{fault.reason}", str(fault))

    def _items(self, stream: Iterator[_Judged]) -> Iterator[Item]:
        # Something passed at the start, so only a corpus that has changed since can use this up.
        patience = _SEARCHED_UP_FRONT + 100 * self._source.count
        dropped: Counter[str] = Counter()
        for judged in stream:
            decoded = self._decode(judged)
            if isinstance(decoded, _Dropped):
                dropped[decoded.reason] += 1
                if sum(dropped.values()) > patience:
                    raise self._nothing_usable(dropped, decoded.fault)
            elif isinstance(judged, _Kept):
                counts = (dropped[reason] for reason in REASONS)
                yield write_notes(judged.extent.seconds, judged.epoch, judged.identity, counts), *decoded
                dropped.clear()

    def _check_corpus(self) -> None:
        """Meet the usual faults here, before a model is built or a worker started."""
        dropped: Counter[str] = Counter()
        usable, fault = False, ""
        for checked, entry in enumerate(self._source.sample(_SEARCHED_UP_FRONT), 1):
            judged = self._judge(entry, 1.0)
            if not usable:
                for speed in self._speeds:
                    if isinstance(judged, _Dropped) and isinstance(other := self._judge(entry, speed), _Kept):
                        judged = other
                decoded = self._decode(judged)
                if isinstance(decoded, _Dropped):
                    dropped[decoded.reason] += 1
                    fault = fault or decoded.fault
                else:
                    usable = True
            if usable and checked >= _CHECKED_UP_FRONT:
                break
        if not usable:
            raise self._nothing_usable(dropped, fault)

    def _nothing_usable(self, dropped: Counter[str], fault: str) -> InputError:
        counts = ", ".join(f"{reason}: {count}" for reason, count in dropped.most_common())
        lines = [f"No usable utterance among {sum(dropped.values())} read from {self._path} ({counts})."]
        if any(reason.startswith("filtered") for reason in dropped):
            lines.append(f"{self._features.limits()}.")
        if fault:
            lines.append(f"For example, {fault}")
        return InputError("\n".join(lines))


def _by_length(block: list[_Judged]) -> list[_Judged]:
    """Shortest first, with the dropped spread evenly so that any stretch of a run counts its share."""
    kept = [item for item in block if isinstance(item, _Kept)]
    kept.sort(key=lambda item: item.extent.seconds / item.speed)
    dropped = [item for item in block if isinstance(item, _Dropped)]
    placed: list[tuple[int, _Judged]] = [
        (i * len(kept) // len(dropped), item) for i, item in enumerate(dropped)
    ]
    return [item for _, item in sorted([*placed, *enumerate(kept)], key=lambda pair: pair[0])]
