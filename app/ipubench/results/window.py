"""From every instance's measured steps to the timing of the whole job."""

from __future__ import annotations

import math
from statistics import fmean
from typing import Sequence

import numpy as np

from ipubench.results.balance import Seconds, find_balance, own_work
from ipubench.results.rank import RankRecord
from ipubench.results.result import Instance, Timing
from ipubench.results.statistics import latency_percentiles, rate_interval


def timing(ranks: Sequence[RankRecord]) -> Timing:
    """The rate is all instances' samples over the slowest instance's time."""
    work = [own_work(rank) if len(ranks) > 1 else {} for rank in ranks]
    balance = find_balance(ranks, work)
    instances = [_instance(index, rank, work[index]) for index, rank in enumerate(ranks)]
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
        straggler=balance.straggler if balance else None,
        balance=balance,
        losses=[fmean(across) for across in losses if across],
        step_seconds=step_seconds,
        loader_seconds=[step.loader_seconds for step in ranks[most_waiting.index].steps],
    )


def _instance(index: int, rank: RankRecord, work: dict[str, Seconds]) -> Instance:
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
        work={name: float(seconds.mean()) for name, seconds in work.items()} or None,
    )
