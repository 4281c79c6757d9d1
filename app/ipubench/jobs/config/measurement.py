"""Taking the warm-up and the measured steps, a second time if prefetched batches flattered the first."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import Iterator

from ipubench.backends.batches import StepBatch
from ipubench.host.machine import core_wait_seconds
from ipubench.jobs.config.assembled import Job
from ipubench.jobs.config.observer import Observer
from ipubench.jobs.config.sampled_flops import FlopSampler
from ipubench.jobs.config.tokens import TokenCounter
from ipubench.results.head_start import had_head_start, waited_longer
from ipubench.results.rank import Step
from ipubench.workloads.protocol import Totals

_FLATTERED = "Batches loaded in advance flattered the first steps, so all were taken a second time."
_STALLED = "The loader stalled, but kept up when the steps were taken a second time, so the first ones stand."


@dataclass(frozen=True)
class StepRun:
    """Consecutive steps."""

    steps: list[Step]
    totals: Totals
    """From the token counter and the dataset's own."""
    flop_sampler: FlopSampler | None
    core_wait_seconds: float


@dataclass(frozen=True)
class Measurement:
    discarded: list[StepRun]
    """The warm-up, and the first attempt if that was flattered."""
    measured: StepRun
    note: str | None = None


def take_measurement(job: Job, observer: Observer) -> Measurement:
    plan, workers = job.plan, job.config.train_iterator.num_workers
    warmup = run_steps(job, 1, plan.warmup_steps, observer)
    job.group.gather("the end of the warm-up")
    first = run_steps(job, plan.warmup_steps + 1, plan.steps, observer)
    is_suspect = had_head_start(first.steps, workers, job.batches_ahead, job.first_batch_seconds)
    if not any(job.group.gather("the end of the steps", is_suspect)):
        return Measurement([warmup], first)
    second = run_steps(job, plan.warmup_steps + 1, plan.steps, observer)
    # One late stall looks like a head start, and replacing those steps by faster ones would flatter the rate too.
    was_flattered = is_suspect and waited_longer(second.steps, first.steps)
    if any(job.group.gather("the end of the repeated steps", was_flattered)):
        return Measurement([warmup, first], second, _FLATTERED)
    return Measurement([warmup], first, _STALLED)


def _take_steps(job: Job, steps: Iterator[Step], first: int, count: int, observer: Observer) -> list[Step]:
    """`first` is the number of the first of these steps in the run, counted from 1."""
    taken = []
    for number, step in enumerate(islice(steps, count), first):
        taken.append(step)
        observer.stepped(number, step.seconds, step.loss)
        if number == 2:  # the first step is slower than the rest
            observer.expects(step.seconds * (job.plan.warmup_steps + job.plan.steps))
    return taken


def run_steps(job: Job, first: int, count: int, observer: Observer) -> StepRun:
    counter, tokens = job.workload.data.counter(), TokenCounter(job.model, job.has_own_collate)
    sampler = None
    if job.executor and job.backend and job.backend.runs_eagerly and job.model_info.flops_per_sample is None:
        pass_samples = job.config.train_iterator.batch_size * job.executor.facts().micro_batches_per_pass
        sampler = FlopSampler(count, pass_samples)

    def counted(batch: StepBatch) -> StepBatch:
        tokens.add(batch)
        if sampler:
            sampler.add(batch)
        if counter:
            for part in batch.parts:
                counter.add(part)
        return batch

    waited = core_wait_seconds()
    steps = _take_steps(job, job.steps(map(counted, job.batches)), first, count, observer)
    totals = {**tokens.totals(), **(counter.totals() if counter else {})}
    return StepRun(steps, totals, sampler, core_wait_seconds() - waited)
