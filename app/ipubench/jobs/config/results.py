"""Collecting every instance's measurement, and making the stored result from them."""

from __future__ import annotations

import socket
from collections import Counter
from typing import Dict, Iterable, List

import torch

from ipubench.backends.schedule import learning_rate
from ipubench.host.machine import peak_memory_bytes
from ipubench.jobs.config.assembled import Job
from ipubench.jobs.config.caveats import caveats
from ipubench.jobs.config.inspection import with_parameter_counts
from ipubench.jobs.config.measurement import Measurement
from ipubench.jobs.config.tokens import PADDED, REAL
from ipubench.probe.flops import FlopCount
from ipubench.results.machine import environment
from ipubench.results.rank import Step
from ipubench.results.records import Part
from ipubench.results.result import Compilation, Environment, OptimizerUse, Result
from ipubench.results.window import Window, check_updates, timing
from ipubench.workloads.protocol import Consumed, Totals


class _InstanceReport(Part):
    """What each instance sends to the others at the end of the run."""

    host: str
    steps: List[Step]
    measured_totals: Dict[str, float]
    discarded_totals: Dict[str, float]
    peak_memory_bytes: int
    core_wait_seconds: float


def make_result(job: Job, started: str, measurement: Measurement) -> Result:
    """Every instance must call this."""
    reports = _gather_reports(job, measurement)
    check_updates(measurement.measured.steps)
    timed = timing([Window(report.host, report.steps) for report in reports])
    measured = _summed(report.measured_totals for report in reports)
    whole_run = _summed([measured, *(report.discarded_totals for report in reports)])
    executor, sampler = job.executor, measurement.measured.flop_sampler
    # Before the FLOPs are counted, which would add to the device's peak memory.
    facts = executor.facts() if executor else None
    flops = (
        sampler.count(job.model)
        if sampler and job.model is not None
        else FlopCount(job.model_info.flops_per_sample)
    )
    sample_flops = flops.flops
    has_tokens = bool(measured.get(PADDED))
    peak = executor.matmul_peak() if executor and sample_flops else None
    result = Result(
        **dict(timed),
        **job.workload.data.figures(Consumed(timed.samples_per_sec, timed.seconds, measured, whole_run)),
        started=started,
        task=job.config.benchmark.task,
        mode=job.config.benchmark.mode,
        backend=job.backend_name,
        loader=job.loader_name,
        data=job.workload.data.kind,
        path=facts.path if facts else None,
        compute_dtype=facts.compute_dtype if facts else None,
        parameters=None if job.model is None else with_parameter_counts(job.model_info, job.model).parameters,
        optimizer=_optimizer_use(job, measurement),
        micro_batches_per_pass=facts.micro_batches_per_pass if facts else None,
        plan=job.plan,
        compile_seconds=job.compile_seconds,
        first_batch_seconds=job.first_batch_seconds,
        warmup_seconds=sum(step.seconds for run in measurement.discarded for step in run.steps),
        peak_memory_bytes=max(report.peak_memory_bytes for report in reports),
        peak_device_memory_bytes=facts.peak_memory_bytes if facts else None,
        tokens_per_sec=measured[REAL] / timed.seconds if has_tokens and REAL in measured else None,
        padded_tokens_per_sec=measured[PADDED] / timed.seconds if has_tokens else None,
        flops_per_sample=sample_flops,
        tflops=timed.samples_per_sec * sample_flops / 1e12 if sample_flops else None,
        matmul_tflops=peak.flops * job.plan.instances / 1e12 if peak else None,
        matmul_peak_library=peak.library if peak else None,
        matmul_library=facts.matmul_library if facts else None,
        tf32=dict(facts.tf32) if facts and facts.tf32 else None,
        steps_before=sum(len(run.steps) for run in measurement.discarded),
        notes=[*job.notes, *(facts.notes if facts else ()), *job.feed.notes()],
        no_effect=job.no_effect,
        environment=_environment(job),
        config=job.config.to_dict(),
    )
    core_wait = max(report.core_wait_seconds for report in reports)
    notes = [
        *caveats(result, job, core_wait),
        *job.workload.data.caveats(result),
        flops.note,
        measurement.note,
    ]
    return result.with_notes(*filter(None, notes))


def make_compilation(job: Job) -> Compilation:
    return Compilation(
        compile_seconds=job.compile_seconds,
        plan=job.plan,
        environment=_environment(job),
        config=job.config.to_dict(),
    )


def _optimizer_use(job: Job, measurement: Measurement) -> OptimizerUse | None:
    if not (job.executor and job.config.benchmark.trains):
        return None
    first = sum(len(run.steps) for run in measurement.discarded)
    return OptimizerUse(
        name=job.config.optimizer.name,
        first_learning_rate=learning_rate(job.config.optimizer, job.config.scheduler, first),
        last_learning_rate=learning_rate(
            job.config.optimizer, job.config.scheduler, first + job.plan.steps - 1
        ),
    )


def _gather_reports(job: Job, measurement: Measurement) -> list[_InstanceReport]:
    own = _InstanceReport(
        host=socket.gethostname(),
        steps=measurement.measured.steps,
        measured_totals=dict(measurement.measured.totals),
        discarded_totals=_summed(run.totals for run in measurement.discarded),
        peak_memory_bytes=peak_memory_bytes(),
        core_wait_seconds=measurement.measured.core_wait_seconds,
    )
    gathered = job.group.gather("the end of the run", own.model_dump(mode="json"))
    return [_InstanceReport.model_validate(report) for report in gathered]


def _summed(parts: Iterable[Totals]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for part in parts:
        totals.update(part)
    return dict(totals)


def _environment(job: Job) -> Environment:
    device = job.executor.facts().name if job.executor else None
    return environment(device, torch.get_num_threads(), job.group.rank.launcher)
