"""The figures that are derived from the ranks' named counts, for every kind of job. This does not import torch."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipubench.backends.registry import backend_named
from ipubench.host.machine import core_wait_seconds, memory_bytes
from ipubench.host.memory import size
from ipubench.results.formatting import counted, duration, flop_rate, in_ms, model_size, number
from ipubench.results.generation import generation
from ipubench.results.rank import Counts, RankRecord
from ipubench.results.result import Result

_HIGH_CORE_WAIT = 0.15
_STEPS_FOR_TREND, _RISE = 40, 1.07
"""Each quarter of the steps must be this much slower than the one before."""
_MEMORY_GROWTH, _LONG_COLLECTIONS = 0.2, 0.05
"""Shares of the peak and of the time. Allocators' caches and one full collection stay below them."""


class Metric:
    """A new metric overrides what it needs, and is passed to `register_metric`."""

    def read(self, pid: int) -> Counts:
        """Counters of a rank's process. Its record gets their growth during the measured steps."""
        return {}

    def fields(self, result: Result, ranks: Sequence[RankRecord]) -> Mapping[str, Any]:
        """What to add to the result."""
        return {}

    def notes(self, result: Result, ranks: Sequence[RankRecord]) -> Iterable[str]:
        return ()

    def rows(self, result: Result) -> Iterable[tuple[str, str]]:
        """Labels and values for the summary and the report. An older result may lack the metric's fields."""
        return ()


class _Generation(Metric):
    def fields(self, result: Result, ranks: Sequence[RankRecord]) -> Mapping[str, Any]:
        batches = [[batch for step in rank.steps for batch in step.generated] for rank in ranks]
        return {"generation": generation(batches)}

    def rows(self, result: Result) -> Iterator[tuple[str, str]]:
        if not (generated := result.generation):
            return
        yield (
            "first token",
            _times({**generated.time_to_first_token_percentiles, "p50": generated.time_to_first_token}),
        )
        if generated.decode_tokens_per_sec:
            yield (
                "each later token",
                _times(generated.time_per_token_percentiles) or "too few for a percentile",
            )
            yield "decoding", f"{number(generated.decode_tokens_per_sec)} tokens/s over all prompts"
        yield "cache", f"{size(generated.cache_bytes)} a batch" if generated.cache_bytes else "unknown"


def _times(percentiles: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {in_ms(seconds)}" for name, seconds in percentiles.items() if seconds)


class _Tokens(Metric):
    def fields(self, result: Result, ranks: Sequence[RankRecord]) -> Mapping[str, Any]:
        counts = summed(ranks)
        new_tokens = result.generation.new_tokens if result.generation else 0
        if not (counts.get("padded_tokens") or new_tokens):
            return {}
        is_known = all("real_tokens" in rank.counts for rank in ranks)
        return {
            "tokens_per_sec": (counts["real_tokens"] + new_tokens) / result.seconds if is_known else None,
            "padded_tokens_per_sec": (counts["padded_tokens"] + new_tokens) / result.seconds,
        }

    def rows(self, result: Result) -> Iterator[tuple[str, str]]:
        if result.padded_tokens_per_sec:
            real = "unknown" if result.tokens_per_sec is None else number(result.tokens_per_sec)
            both = "; prompts and new tokens together" if result.generation else ""
            yield "tokens/s", f"{real} real, {number(result.padded_tokens_per_sec)} with padding{both}"


class _Compute(Metric):
    def fields(self, result: Result, ranks: Sequence[RankRecord]) -> Mapping[str, Any]:
        flops = result.flops_per_sample
        return {"tflops": result.samples_per_sec * flops / 1e12 if flops else None}

    def rows(self, result: Result) -> Iterator[tuple[str, str]]:
        if not result.backend:
            return
        rate, peak = "MFU unknown", result.matmul_tflops or 0
        if result.tflops:
            rate = flop_rate(result.tflops)
            rate += f" with {result.matmul_library}" if result.matmul_library else ""
        # A peak below the run's own rate means that other work disturbed its measurement.
        if result.tflops and peak >= result.tflops:
            library = result.matmul_peak_library
            share = f"{result.tflops / peak:.0%}" if result.tflops >= peak / 100 else "under 1%"
            rate += f", MFU {share} of the peak measured with {library}"
        parameters = model_size(result.parameters, result.flops_per_sample, result.trainable_parameters)
        yield "compute", f"{rate}; {parameters}"


class _CoreWait(Metric):
    def read(self, pid: int) -> Counts:
        return {"core_wait_seconds": core_wait_seconds(pid)}

    def notes(self, result: Result, ranks: Sequence[RankRecord]) -> Iterator[str]:
        waited = max(rank.counts["core_wait_seconds"] for rank in ranks)
        share = min(waited / (result.seconds * result.environment.threads), 1)
        if result.backend and backend_named(result.backend).computes_on_host and share > _HIGH_CORE_WAIT:
            yield (
                f"The model's threads waited {share:.0%} of the time for a core that other programs or the "
                "loader's workers held; stop those programs, or see `ipubench diagnose`."
            )


class _Symptoms(Metric):
    """What `diagnose` could explain. One run cannot tell a job that slows down from a machine that does."""

    def read(self, pid: int) -> Counts:
        return {"memory_bytes": memory_bytes(pid)}

    def notes(self, result: Result, ranks: Sequence[RankRecord]) -> Iterator[str]:
        def most(name: str) -> float:
            return max(rank.counts.get(name, 0) for rank in ranks)

        seen = []
        if len(result.step_seconds) >= _STEPS_FOR_TREND:
            quarters = [float(np.median(part)) for part in np.array_split(np.array(result.step_seconds), 4)]
            if all(later > _RISE * earlier for earlier, later in zip(quarters, quarters[1:])):
                seen.append(f"steps slowed from {in_ms(quarters[0])} to {in_ms(quarters[-1])}")
            if most("memory_bytes") > _MEMORY_GROWTH * result.peak_memory_bytes:
                seen.append(f"memory grew by {size(most('memory_bytes'))}")
        if most("compilations"):
            seen.append(f"torch.compile compiled {counted(int(most('compilations')), 'time')}")
        if most("collection_seconds") > max(_LONG_COLLECTIONS * result.seconds, 0.25):
            seen.append(f"garbage collection took {duration(most('collection_seconds'))}")
        if seen:
            yield f"During the measured steps {', and '.join(seen)}; `ipubench diagnose` says where and why."


_METRICS: list[Metric] = [_Generation(), _Tokens(), _Compute(), _CoreWait(), _Symptoms()]


def register_metric(metric: Metric) -> None:
    _METRICS.append(metric)


def all_metrics() -> Sequence[Metric]:
    return _METRICS


class CounterWindow:
    """Make one just before a rank's measured steps, and call `growth` just after them."""

    def __init__(self, pid: int | None = None) -> None:
        self._pid = pid or os.getpid()
        self._start = self._read()

    def growth(self) -> Counts:
        return growth(self._start, self._read())

    def _read(self) -> Counts:
        return {name: value for metric in _METRICS for name, value in metric.read(self._pid).items()}


def growth(before: Counts, after: Counts) -> Counts:
    return {name: value - before.get(name, 0) for name, value in after.items()}


def added(counts: Iterable[Counts]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for each in counts:
        totals.update(each)
    return dict(totals)


def summed(ranks: Iterable[RankRecord]) -> dict[str, float]:
    return added(rank.counts for rank in ranks)
