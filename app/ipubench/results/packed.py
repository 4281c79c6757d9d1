"""A rank's record in columns, in which form the records of a thousand ranks can travel to one host."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Tuple

from ipubench.results.rank import RankRecord, Step
from ipubench.results.records import Part


class _Packed(Part):
    host: str
    samples: List[int]
    seconds: List[float]
    loader_seconds: List[float]
    losses: List[Optional[float]]
    applied: List[int]
    skipped: List[int]
    peer_seconds: List[Optional[float]]
    work: List[Tuple[float, ...]]
    counts: Dict[str, float]
    peak_memory_bytes: int
    phases: Dict[str, float]
    validation_seconds: Optional[float]


def pack(record: RankRecord) -> dict[str, Any]:
    """Plain data for JSON. It has no latencies, which only a config's inference gives."""
    steps = record.steps
    return {
        "host": record.host,
        "samples": [step.samples for step in steps],
        "seconds": [_short(step.seconds) for step in steps],
        "loader_seconds": [_short(step.loader_seconds) for step in steps],
        "losses": [step.loss for step in steps],
        "applied": [step.applied for step in steps],
        "skipped": [step.skipped for step in steps],
        "peer_seconds": [step.peer_seconds and _short(step.peer_seconds) for step in steps],
        "work": [[*map(_short, step.work)] for step in steps],
        "counts": record.counts,
        "peak_memory_bytes": record.peak_memory_bytes,
        "phases": record.phases,
        "validation_seconds": record.validation_seconds,
    }


def unpack(data: Any) -> RankRecord:
    packed = _Packed.model_validate(data)
    columns: list[list[Any]] = [packed.samples, packed.seconds, packed.loader_seconds, packed.losses]
    columns += [packed.applied, packed.skipped, packed.peer_seconds, packed.work]
    steps = [
        Step(samples, seconds, loading, loss, applied, skipped, waited, work=work)
        for samples, seconds, loading, loss, applied, skipped, waited, work in zip(*columns)
    ]
    return RankRecord(
        packed.host, steps, packed.counts, packed.peak_memory_bytes, packed.phases, packed.validation_seconds
    )


def _short(seconds: float) -> float:
    """No clock here is finer than this, and JSON's numbers get half as long."""
    return round(seconds, 8)
