"""The iterator that `iter(loader)` returns."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, Sized

from ipubench.loader.errors import WorkerError
from ipubench.loader.fetch import Batch
from ipubench.loader.state import Position


class Progress(NamedTuple):
    items_processed: int
    items_total: int | None


class LoaderIterator(Iterator[Any]):
    def __init__(
        self,
        loader: Sized,
        batches: Iterator[Batch],
        position: Position,
        items_total: int | None,
        release: Callable[[bool], None],
        seekable: bool,
    ) -> None:
        self._loader = loader  # keeps the loader, and so its workers, alive
        self._batches: Iterator[Batch] | None = batches
        self._position = position
        self._items_total = items_total
        self._release = release
        self._seekable = seekable
        self._failed = 0
        self._ended_by: str | None = None

    def __next__(self) -> Any:
        if self._batches is None:
            if self._ended_by is not None:
                raise RuntimeError(
                    f"this iteration was ended by {self._ended_by}; iterate over the loader again"
                )
            raise StopIteration
        try:
            data, items = next(self._batches)
        except StopIteration:
            self._position.finished = True
            self.end(None)
            raise
        except WorkerError as error:
            self.end(f"an error ({error})", healthy=False)
            raise
        except Exception:
            self._failed += self._seekable
            raise
        except BaseException as error:
            # An interrupt can strike in the middle of a message, so these workers cannot be used again.
            self.end(type(error).__name__, healthy=False)
            raise
        # A failed batch counts as consumed only after the next good one, so that a resume retries it.
        self._position.batches += 1 + self._failed
        self._position.items += items
        self._failed = 0
        return data

    def __len__(self) -> int:
        return len(self._loader)

    def __del__(self) -> None:
        self.end(None)

    def progress(self) -> Progress:
        """Return the samples delivered so far, and this rank's total for the epoch (None if unknown)."""
        return Progress(self._position.items, self._items_total)

    def end(self, reason: str | None, healthy: bool = True) -> None:
        if self._batches is not None:
            self._batches, self._ended_by = None, reason
            self._release(healthy)
