"""Batch strategies: rules for when a batch is full."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Protocol, runtime_checkable

from ipubench.loader.config import integer


@runtime_checkable
class BatchStrategy(Protocol):
    """Receives the samples in order and groups them into batches. Each epoch uses its own deep copy."""

    def add(self, sample: Any) -> list[Any] | None:
        """Take a sample, and return a batch if one is now full."""

    def flush(self) -> list[Any] | None:
        """Return a batch of the samples left at the end of an epoch. Called until it returns None."""


class _Accumulator:
    def __init__(self) -> None:
        self._samples: list[Any] = []

    def flush(self) -> list[Any] | None:
        samples, self._samples = self._samples, []
        return samples or None


class FixedSize(_Accumulator):
    """`size` samples a batch: the same as `batch_size=size`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = integer("size", size, 1)

    def add(self, sample: Any) -> list[Any] | None:
        self._samples.append(sample)
        return self.flush() if len(self._samples) == self.size else None


def _leading_length(sample: Any) -> int:
    if isinstance(sample, Mapping):
        return len(next(iter(sample.values())))
    return len(sample[0] if isinstance(sample, tuple) else sample)


class LengthBudget(_Accumulator):
    """As many samples as fit in `budget` frames or tokens. A longer sample makes a batch of its own.

    `length` measures a sample; the default is `len` of it, or of the first field of a tuple or dict.
    With `padded`, every sample counts as much as the longest of its batch.
    """

    def __init__(
        self, budget: int, length: Callable[[Any], int] = _leading_length, *, padded: bool = False
    ) -> None:
        super().__init__()
        self.budget = integer("budget", budget, 1)
        self.padded = padded
        self._length = length
        self._total = self._longest = 0

    def add(self, sample: Any) -> list[Any] | None:
        length = int(self._length(sample))
        padded_cost = max(self._longest, length) * (len(self._samples) + 1)
        full = self.flush() if (padded_cost if self.padded else self._total + length) > self.budget else None
        self._samples.append(sample)
        self._total += length
        self._longest = max(self._longest, length)
        return full

    def flush(self) -> list[Any] | None:
        self._total = self._longest = 0
        return super().flush()


def resolve_batching(
    batch_size: int | None, batch_sampler: object, strategy: BatchStrategy | None, drop_last: bool
) -> tuple[int | None, BatchStrategy | None]:
    """Return the batch size or the strategy. Both are None with a batch sampler or without batching."""
    if strategy is not None:
        if not isinstance(strategy, BatchStrategy):
            raise TypeError(f"batch_strategy needs the methods add and flush: got {strategy!r}")
        if type(strategy) is FixedSize and getattr(batch_sampler, "batch_size", None) == strategy.size:
            return None, None  # Lightning rebuilds a loader with both for prediction
        if batch_size not in (1, None) or batch_sampler is not None:
            raise ValueError("batch_strategy is mutually exclusive with batch_size and batch_sampler")
        # The workers can apply a fixed size themselves.
        return (strategy.size, None) if type(strategy) is FixedSize else (None, strategy)
    if batch_size is None and drop_last:
        raise ValueError("batch_size=None disables batching and is mutually exclusive with drop_last")
    if batch_size is None or batch_sampler is not None:
        return None, None
    return integer("batch_size", batch_size, 1), None


def describe(strategy: BatchStrategy | None) -> str | None:
    """Describe a strategy for saved state, so that loading can detect a different one."""
    if isinstance(strategy, LengthBudget):
        return f"LengthBudget({strategy.budget}, padded={strategy.padded})"
    return None if strategy is None else type(strategy).__name__
