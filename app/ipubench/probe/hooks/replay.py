"""Repeat a loader's batches from memory, to see how fast the script would be if loading cost nothing."""

from __future__ import annotations

import copy
import itertools
from typing import Any, Iterator

from ..spans import Sizes
from .inputs import tensors_in

_REPLAYED_BATCHES = 8
"""More than one, so that batches of varying length are represented."""


class Replay:
    """Batches are copied each time, because a training loop may change them in place."""

    def __init__(self, epoch_length: int | None) -> None:
        self._length = epoch_length
        self._kept: list[tuple[Any, int | None, Sizes]] = []
        self._turns: Iterator[int] = itertools.count()

    def is_full(self) -> bool:
        return len(self._kept) >= min(_REPLAYED_BATCHES, self._length or _REPLAYED_BATCHES)

    def keep(self, batch: Any, samples: int | None, sizes: Sizes) -> None:
        self._kept.append((_copy(batch), samples, sizes))

    def next(self, drawn: int) -> tuple[Any, int | None, Sizes]:
        """`drawn` is how many batches this epoch has given so far."""
        if self._length is not None and drawn >= self._length:
            raise StopIteration
        batch, samples, sizes = self._kept[next(self._turns) % len(self._kept)]
        return _copy(batch), samples, sizes


def _copy(batch: Any) -> Any:
    """A plain copy of a pinned tensor is pageable, and would reach the GPU more slowly than the original."""
    pinned = (tensor for tensor in tensors_in(batch) if tensor.is_pinned())
    return copy.deepcopy(batch, {id(tensor): tensor.clone().pin_memory() for tensor in pinned})
