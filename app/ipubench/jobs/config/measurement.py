"""An assembled config as a run to measure. Every instance does the same, and gets the records of all."""

from __future__ import annotations

import socket
from itertools import islice

from pydantic import TypeAdapter

from ipubench.backends.batches import StepBatch
from ipubench.host.machine import peak_memory_bytes
from ipubench.jobs.config.assembled import AssembledJob
from ipubench.jobs.config.facts import facts_of
from ipubench.jobs.config.observer import Observer
from ipubench.jobs.config.sampled_flops import FlopSampler
from ipubench.jobs.config.tokens import TokenCounter
from ipubench.jobs.measurement import Measurement, Window
from ipubench.jobs.metrics import CounterWindow
from ipubench.results.rank import RankRecord
from ipubench.results.result import Facts

_RECORD = TypeAdapter(RankRecord)


class ConfigRun:
    steps_setting = "benchmark.steps"

    def __init__(self, job: AssembledJob, observer: Observer) -> None:
        self._job, self._observer = job, observer
        self._flop_samplers: list[FlopSampler | None] = []
        """One for each window so far."""

    def warm_up_and_measure(self) -> tuple[Window, Window]:
        warmup = self._take("the warm-up", 1, self._job.plan.warmup_steps)
        return warmup, self.measure_again()

    def measure_again(self) -> Window:
        window = self._take("the steps", self._job.plan.warmup_steps + 1, self._job.plan.steps)
        self._job.check_valid(window[self._job.group.rank.index].steps)
        return window

    def prefetching(self) -> tuple[int, int, float]:
        job = self._job
        # Instances must agree on whether to measure again, so all go by the same time.
        return job.config.train_iterator.num_workers, job.batches_ahead, self._first_batch_seconds

    def facts(self, measurement: Measurement) -> Facts:
        return facts_of(self._job, measurement, self._flop_samplers[len(measurement.earlier)])

    def _take(self, name: str, first: int, count: int) -> Window:
        """`first` is the number of the first of these steps in the run, counted from 1."""
        job, sampler = self._job, None
        counter, tokens = job.workload.data.counter(), TokenCounter(job.model, job.has_own_collate)
        if (
            job.executor
            and job.backend
            and job.backend.runs_eagerly
            and job.model_info.flops_per_sample is None
        ):
            pass_samples = job.config.train_iterator.batch_size * job.executor.facts().micro_batches_per_pass
            sampler = FlopSampler(count, pass_samples)
        self._flop_samplers.append(sampler)

        def counted(batch: StepBatch) -> StepBatch:
            tokens.add(batch)
            if sampler:
                sampler.add(batch)
            if counter:
                for part in batch.parts:
                    counter.add(part)
            return batch

        steps, counters = [], CounterWindow()
        for number, step in enumerate(islice(job.steps(map(counted, job.batches)), count), first):
            steps.append(step)
            self._observer.stepped(number, step.seconds, step.loss)
            if number == 2:  # the first step is slower than the rest
                self._observer.expects(step.seconds * (job.plan.warmup_steps + job.plan.steps))
        counts = {**counters.growth(), **tokens.totals(), **(counter.totals() if counter else {})}
        # Reading the workers' memory takes long enough to let them load ahead, so the warm-up goes without it.
        peak = peak_memory_bytes() if len(self._flop_samplers) > 1 else 0
        own = _RECORD.dump_python(RankRecord(socket.gethostname(), steps, counts, peak), mode="json")
        records, seconds = zip(*job.group.gather(f"the end of {name}", [own, job.first_batch_seconds]))
        self._first_batch_seconds: float = max(seconds)
        return [_RECORD.validate_python(record) for record in records]
