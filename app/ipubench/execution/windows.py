"""Taking the warm-up and the measured steps, a second time if prefetched batches flattered the first."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import Any, Iterator

from ipubench.execution.job import Job
from ipubench.execution.observer import Observer
from ipubench.host.machine import core_wait_seconds
from ipubench.measure.head_start import had_head_start, waited_longer
from ipubench.measure.loop import Step
from ipubench.workloads.protocol import Totals

_FLATTERED = "Batches loaded in advance flattered the first steps, so all were taken a second time."
_STALLED = "The loader stalled, but kept up when the steps were taken a second time, so the first ones stand."


@dataclass(frozen=True)
class StepRun:
    """Consecutive steps."""

    steps: list[Step]
    totals: Totals
    """From the dataset's batch counter."""
    core_wait_seconds: float


@dataclass(frozen=True)
class Measurement:
    discarded: list[StepRun]
    """The warm-up, and the first attempt if that was flattered."""
    measured: StepRun
    note: str | None = None


def take_measurement(job: Job, observer: Observer) -> Measurement:
    plan, workers = job.plan, job.config.train_iterator.num_workers
    warmup = _step_run(job, 1, plan.warmup_steps, observer)
    job.group.gather("the end of the warm-up")
    first = _step_run(job, plan.warmup_steps + 1, plan.steps, observer)
    is_suspect = had_head_start(first.steps, workers, job.batches_ahead, job.first_batch_seconds)
    if not any(job.group.gather("the end of the steps", is_suspect)):
        return Measurement([warmup], first)
    second = _step_run(job, plan.warmup_steps + 1, plan.steps, observer)
    # One late stall looks like a head start, and replacing those steps by faster ones would flatter the rate too.
    was_flattered = is_suspect and waited_longer(second.steps, first.steps)
    if any(job.group.gather("the end of the repeated steps", was_flattered)):
        return Measurement([warmup, first], second, _FLATTERED)
    return Measurement([warmup], first, _STALLED)


def take_steps(job: Job, steps: Iterator[Step], first: int, count: int, observer: Observer) -> list[Step]:
    """`first` is the number of the first of these steps in the run, counted from 1."""
    taken = []
    for number, step in enumerate(islice(steps, count), first):
        taken.append(step)
        observer.stepped(number, step.seconds, step.loss)
        if number == 2:  # the first step is slower than the rest
            observer.expects(step.seconds * (job.plan.warmup_steps + job.plan.steps))
    return taken


def _step_run(job: Job, first: int, count: int, observer: Observer) -> StepRun:
    counter, waited = job.workload.data.counter(), core_wait_seconds()

    def add(batch: Any) -> Any:
        if counter:
            counter.add(batch)
        return batch

    steps = take_steps(job, job.steps(map(add, job.batches)), first, count, observer)
    return StepRun(steps, counter.totals() if counter else {}, core_wait_seconds() - waited)
