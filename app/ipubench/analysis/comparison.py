"""Two sides' measurements, put together as one record."""

from __future__ import annotations

from typing import Any, Literal, Mapping, Sequence

from ipubench.analysis.records import Comparison, Side, Verdict
from ipubench.analysis.verdict import Estimate, Evidence, percent
from ipubench.config import flatten
from ipubench.trials.client import Turn, total


def side(label: str, runs: Sequence[Turn]) -> Side:
    whole = total(runs) if runs else None
    return Side(
        label=label,
        runs=len(runs),
        samples_per_sec=whole.rate if whole else None,
        loader_wait_fraction=whole.loader_seconds / whole.seconds if whole else None,
    )


def comparison(
    base: Side, candidate: Side, verdict: Verdict, estimate: Estimate | None, threshold: float, **rest: Any
) -> Comparison:
    is_clear = estimate is not None and abs(estimate.mean) > estimate.margin
    return Comparison(
        verdict=verdict,
        change_percent=percent(estimate.mean) if estimate else None,
        interval=estimate.interval if estimate else None,
        threshold_percent=threshold,
        detectable_percent=estimate.detectable(threshold) if estimate else None,
        cause=_cause(base, candidate) if is_clear else None,
        base=base,
        candidate=candidate,
        **rest,
    )


def of_evidence(
    labels: tuple[str, str], found: Evidence, whole_runs: bool, notes: Sequence[str]
) -> Comparison:
    pairs = found.pairs
    return comparison(
        side(labels[0], [pair.base for pair in pairs]),
        side(labels[1], [pair.other for pair in pairs]),
        found.verdict,
        found.estimate,
        found.threshold,
        method="whole runs" if whole_runs else "turns",
        pair_changes_percent=[percent(pair.typical) for pair in pairs],
        differences=differences(*map(flatten, pairs[0].configs)) if pairs else [],
        notes=notes,
    )


def differences(base: Mapping[str, Any], candidate: Mapping[str, Any]) -> list[str]:
    """Keys that only one side has are left out: they come from another release."""
    return [
        f"{key}: {value} -> {candidate[key]}"
        for key, value in base.items()
        if candidate.get(key, value) != value
    ]


def _cause(base: Side, candidate: Side) -> Literal["loader", "device"]:
    """Which part of the time for a sample changed more."""

    def parts(one: Side) -> tuple[float, float]:
        wait, rate = one.loader_wait_fraction or 0.0, one.samples_per_sec or 1.0
        return wait / rate, (1 - wait) / rate

    loader, device = (after - before for before, after in zip(parts(base), parts(candidate)))
    # A slower device also shortens the wait for a prefetching loader, so the direction matters.
    return "loader" if (loader > device) == (loader + device > 0) else "device"
