"""The first field of every sample: bookkeeping for the result, as a tensor so that any loader can batch it."""

from __future__ import annotations

from typing import Iterable, Sequence

import numpy as np
import torch

DROP_REASONS = (
    "filtered.too_long",
    "filtered.too_short",
    "filtered.too_many_tokens",
    "filtered.too_few_tokens",
    "filtered.ratio_too_low",
    "filtered.ratio_too_high",
    "filtered.too_short_for_ctc",
    "unreadable.missing",
    "unreadable.damaged",
    "unreadable.unpaired",
    "unreadable.bad_line",
)
MICROSECONDS, EPOCH, UTTERANCE_ID, DROPPED = range(4)


def pack_metadata(seconds: float, epoch: int, utterance_id: int, dropped: Iterable[int]) -> torch.Tensor:
    """`dropped` counts the utterances dropped since the previous sample, for each of DROP_REASONS."""
    return torch.from_numpy(np.array([round(seconds * 1e6), epoch, utterance_id, *dropped], np.int64))


class Tally:
    """Sums the audio, the padding and the dropped utterances over the batches of a run."""

    def __init__(self) -> None:
        self._microseconds = self._frames = self._padded_frames = self._repeated = 0
        self._dropped = np.zeros(len(DROP_REASONS), np.int64)

    def add(self, batch: Sequence[torch.Tensor]) -> None:
        metadata, features, lengths = batch[0].cpu().numpy(), batch[1], batch[2].cpu().numpy()
        self._microseconds += int(metadata[:, MICROSECONDS].sum())
        self._frames += int(lengths.sum())
        self._padded_frames += features.shape[0] * features.shape[1]
        self._repeated += int(np.count_nonzero(metadata[:, EPOCH]))
        self._dropped += metadata[:, DROPPED:].sum(axis=0)

    def totals(self) -> dict[str, float]:
        """Figures that can be summed over instances. A reason appears only if it occurred."""
        return {
            "audio_seconds": self._microseconds / 1e6,
            "frames": self._frames,
            "padded_frames": self._padded_frames,
            "repeated": self._repeated,
            **{reason: int(count) for reason, count in zip(DROP_REASONS, self._dropped) if count},
        }
