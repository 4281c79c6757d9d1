"""The first field of every item: what a result needs to know, as integers that any loader can carry."""

from __future__ import annotations

from typing import Iterable, Sequence

import numpy as np
import torch

REASONS = (
    "filtered.too_long",
    "filtered.too_short",
    "filtered.too_many_tokens",
    "filtered.too_few_tokens",
    "filtered.too_short_for_ctc",
    "unreadable.missing",
    "unreadable.damaged",
    "unreadable.unpaired",
    "unreadable.bad_line",
)
MICROSECONDS, EPOCH, IDENTITY, DROPPED = range(4)


def write_notes(seconds: float, epoch: int, identity: int, dropped: Iterable[int]) -> torch.Tensor:
    """`dropped` has a count for each of REASONS."""
    return torch.from_numpy(np.array([round(seconds * 1e6), epoch, identity, *dropped], np.int64))


class Tally:
    """Adds up what the batches of a run held."""

    def __init__(self) -> None:
        self._microseconds = self._frames = self._padded_frames = self._repeated = 0
        self._dropped = np.zeros(len(REASONS), np.int64)

    def add(self, batch: Sequence[torch.Tensor]) -> None:
        notes, features, lengths = batch[0].cpu().numpy(), batch[1], batch[2].cpu().numpy()
        self._microseconds += int(notes[:, MICROSECONDS].sum())
        self._frames += int(lengths.sum())
        self._padded_frames += features.shape[0] * features.shape[1]
        self._repeated += int(np.count_nonzero(notes[:, EPOCH]))
        self._dropped += notes[:, DROPPED:].sum(axis=0)

    def totals(self) -> dict[str, float]:
        """Figures that can be summed over instances. A reason appears only if it occurred."""
        return {
            "audio_seconds": self._microseconds / 1e6,
            "frames": self._frames,
            "padded_frames": self._padded_frames,
            "repeated": self._repeated,
            **{reason: int(count) for reason, count in zip(REASONS, self._dropped) if count},
        }
