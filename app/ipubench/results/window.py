"""From every instance's measured steps to the timing of the whole job."""

from __future__ import annotations

import math
from statistics import fmean, median
from typing import Sequence

import numpy as np

from ipubench.results.rank import RankRecord
from ipubench.results.result import Instance, Timing
from ipubench.results.statistics import latency_percentiles, rate_interval

_STRAGGLER_RATIO = 1.2
"""An instance is a straggler when its own work takes this many times as long as the others'."""


def timing(ranks: Sequence[RankRecord]) -> Timing:
    """The rate is all instances' samples over the slowest instance's time."""
    instances = [_instance(index, rank) for index, rank in enumerate(ranks)]
    slowest = max(instances, key=lambda instance: instance.seconds)
    steps = ranks[slowest.index].steps
    step_seconds = [step.seconds for step in steps]
    samples = sum(instance.samples for instance in instances)
    rate = samples / slowest.seconds
    together = zip(*(rank.steps for rank in ranks))
    losses = ([step.loss for step in across if step.loss is not None] for across in together)
    # The all-reduce keeps instances in lockstep, so the one that waits longest for data sets the job's wait.
    most_waiting = max(instances, key=lambda instance: instance.loader_wait_seconds)
    latencies = [latency for rank in ranks for step in rank.steps for latency in step.latencies]
    return Timing(
        samples=samples,
        seconds=slowest.seconds,
        samples_per_sec=rate,
        interval=rate_interval(rate, step_seconds),
        loader_wait_fraction=most_waiting.loader_wait_seconds / slowest.seconds,
        step_time_percentiles={f"p{at}": float(np.percentile(step_seconds, at)) for at in (50, 90, 99)},
        latency_percentiles=latency_percentiles(latencies) if latencies else None,
        updates_applied=sum(step.applied for step in steps),
        updates_skipped=sum(step.skipped for step in steps),
        instances=instances,
        straggler=_straggler(instances),
        losses=[fmean(across) for across in losses if across],
        step_seconds=step_seconds,
        loader_seconds=[step.loader_seconds for step in ranks[most_waiting.index].steps],
    )


def _instance(index: int, rank: RankRecord) -> Instance:
    samples = sum(step.samples for step in rank.steps)
    seconds = rank.seconds
    waits = [step.peer_seconds for step in rank.steps]
    return Instance(
        index=index,
        host=rank.host,
        samples=samples,
        seconds=seconds,
        samples_per_sec=samples / seconds,
        loader_wait_seconds=math.fsum(step.loader_seconds for step in rank.steps),
        peer_wait_seconds=None if None in waits else math.fsum(filter(None, waits)),
    )


def _straggler(instances: Sequence[Instance]) -> int | None:
    """Instances in lockstep all show one rate. The straggler is the one that does not wait for the others."""
    *others, last = sorted(instances, key=_own_seconds)
    is_straggler = bool(others) and _own_seconds(last) > _STRAGGLER_RATIO * median(map(_own_seconds, others))
    return last.index if is_straggler else None


def _own_seconds(instance: Instance) -> float:
    return instance.seconds - (instance.peer_wait_seconds or 0.0)
