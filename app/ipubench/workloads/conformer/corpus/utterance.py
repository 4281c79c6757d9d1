"""An utterance as a list or a shard describes it, and the error for one that cannot be read."""

from __future__ import annotations

from dataclasses import dataclass

from ipubench.errors import InputError


class Unreadable(InputError):
    """An error in one utterance or shard, which `train_dataset.skip_unreadable` skips."""

    def __init__(self, message: str, reason: str = "damaged") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Utterance:
    """The location of some audio, and its transcript."""

    where: str
    """The list, line and file, for error messages."""
    text: str
    path: str
    start: float = 0.0
    end: float | None = None
    member: tuple[int, int] | None = None
    """Offset and size, where `path` is an uncompressed tar file."""
    data: bytes | None = None
    """The audio file itself, if it came from a compressed shard, which is slow to seek in."""
