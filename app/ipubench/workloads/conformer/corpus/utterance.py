"""What a line of a list, or a pair of members in a shard, turns out to be."""

from __future__ import annotations

from dataclasses import dataclass

from ipubench.errors import InputError


class Unreadable(InputError):
    """A fault in one utterance or shard, which a run may be asked to skip."""

    def __init__(self, message: str, reason: str = "damaged") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Utterance:
    """Where to find some audio, and what it says."""

    where: str
    """The list, line and file, as an error names them."""
    text: str
    path: str
    start: float = 0.0
    end: float | None = None
    member: tuple[int, int] | None = None
    """Offset and size, where `path` is a plain tar file."""
    data: bytes | None = None
    """The audio file itself, where it came from a compressed shard that cannot be read again cheaply."""
