"""Warms a job up, measures it, and makes the result."""

from __future__ import annotations

import os
import socket
import tempfile
from dataclasses import astuple, dataclass
from datetime import datetime, timezone
from itertools import islice
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch

from ipubench.config import Config, load_config
from ipubench.execution.assembly import assemble
from ipubench.execution.caveats import caveats
from ipubench.execution.job import Job
from ipubench.execution.observer import Observer
from ipubench.execution.preflight import data_kind
from ipubench.host import machine
from ipubench.measure.files import write_whole
from ipubench.measure.loop import Step
from ipubench.measure.machine import environment
from ipubench.measure.result import Compilation, Environment, Result
from ipubench.measure.window import Window, check_updates, figures, had_head_start, speech_figures
from ipubench.workloads.conformer import costs
from ipubench.workloads.conformer.speech import Tally

_USUAL_UTILISATION = 0.6
_WORTH_ESTIMATING_FLOPS = 1e13
_PROFILED_STEPS = 2
_FRAME_SECONDS = 0.01
_FLATTERED = "Batches loaded in advance flattered the first steps, so all were taken a second time."
_STALLED = "The loader stalled, but kept up when the steps were taken a second time, so the first ones stand."


@dataclass(frozen=True)
class _Stretch:
    """Steps taken in one go."""

    steps: list[Step]
    speech: Tally
    core_wait_seconds: float

    @property
    def loader_seconds(self) -> float:
        return sum(step.loader_seconds for step in self.steps)


def run(config: Config | Mapping[str, Any] | str | os.PathLike[str] = "train") -> Result | Compilation:
    """Measure one config, silently, and return the result; its attributes are the JSON's fields.

    Bad input raises a ValueError, and a failed or invalid run a RuntimeError.
    """
    return measure(config if isinstance(config, Config) else load_config(config), Observer())


def measure(config: Config, observer: Observer, trace: Path | None = None) -> Result | Compilation:
    """With `trace`, a few more steps are profiled after the measured ones, which so stay undisturbed."""
    started = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    with assemble(config, observer, profile=trace is not None) as job:
        config, plan = job.config, job.plan
        if job.backend_name == "ipu" and config.ipu_options.compile_only:
            return Compilation(
                compile_seconds=job.compile_seconds,
                plan=plan,
                environment=_environment(job),
                config=config.to_dict(),
            )
        sample_flops = costs.flops_per_sample(config) if job.backend and not config.workload.model else None
        run_flops = (sample_flops or 0) * plan.samples_per_step * (plan.warmup_steps + plan.steps)
        if run_flops > _WORTH_ESTIMATING_FLOPS and job.backend and (best := job.backend.matmul_flops()):
            observer.expects(run_flops / best / _USUAL_UTILISATION)

        (*early, measured), why_twice = _take_stretches(job, observer)
        own = {
            "host": socket.gethostname(),
            "steps": [astuple(step) for step in measured.steps],
            "speech": [stretch.speech.totals() for stretch in (*early, measured)],
            "memory": machine.peak_memory_bytes(),
            "core_wait": measured.core_wait_seconds,
        }
        reports = job.group.gather("the end of the run", own)
        check_updates(measured.steps)
        warmup_seconds = sum(step.seconds for stretch in early for step in stretch.steps)
        result = _result(job, started, warmup_seconds, reports, sample_flops)
        notes = [*result.notes, *caveats(result, config, max(report["core_wait"] for report in reports))]
        if why_twice:
            notes.append(why_twice)
        if trace and job.backend_name != "ipu":
            _profile(job, trace)
            notes.append(f"A trace of {_PROFILED_STEPS} further steps is in {trace}; Perfetto opens it.")
        return result.model_copy(update={"notes": notes})


def _take_stretches(job: Job, observer: Observer) -> tuple[list[_Stretch], str | None]:
    """The stretches up to the measured one, and a note if the steps were taken twice."""
    plan, workers = job.plan, job.config.train_iterator.num_workers

    def stretch(first: int, count: int) -> _Stretch:
        tally, waited = Tally(), machine.core_wait_seconds()
        steps = take_steps(job, _tallied(job, tally), first, count, observer)
        return _Stretch(steps, tally, machine.core_wait_seconds() - waited)

    warmup = stretch(1, plan.warmup_steps)
    job.group.gather("the end of the warm-up")
    window = stretch(plan.warmup_steps + 1, plan.steps)
    is_suspect = had_head_start(window.steps, workers, job.batches_ahead, job.first_batch_seconds)
    if not any(job.group.gather("the end of the steps", is_suspect)):
        return [warmup, window], None
    again = stretch(plan.warmup_steps + 1, plan.steps)
    # One late stall looks the same, and dropping those steps for faster ones would flatter the rate too.
    was_flattered = is_suspect and again.loader_seconds > window.loader_seconds
    if any(job.group.gather("the end of the repeated steps", was_flattered)):
        return [warmup, window, again], _FLATTERED
    return [warmup, window], _STALLED


def take_steps(job: Job, steps: Iterator[Step], first: int, count: int, observer: Observer) -> list[Step]:
    taken = []
    for number, step in enumerate(islice(steps, count), first):
        taken.append(step)
        observer.stepped(number, step.seconds, step.loss)
        if number == 2:  # the first step is slower than the rest
            observer.expects(step.seconds * (job.plan.warmup_steps + job.plan.steps))
    return taken


def _tallied(job: Job, tally: Tally) -> Iterator[Step]:
    def add(batch: Any) -> Any:
        tally.add(batch)
        return batch

    return job.steps(map(add, job.batches) if data_kind(job.config) == "speech" else None)


def _result(
    job: Job, started: str, warmup_seconds: float, reports: list[Any], sample_flops: int | None
) -> Result:
    config, kind = job.config, data_kind(job.config)
    timed = figures([Window(report["host"], [Step(*step) for step in report["steps"]]) for report in reports])
    audio: dict[str, Any] = {"speech": None, "audio_seconds_per_sec": None}
    if kind == "speech":
        early = [totals for report in reports for totals in report["speech"][:-1]]
        measured = [report["speech"][-1] for report in reports]
        audio = speech_figures(early, measured, timed["seconds"])
    elif kind != "workload":
        audio["audio_seconds_per_sec"] = timed["samples_per_sec"] * config.encoder.max_len * _FRAME_SECONDS
    facts = job.backend.facts() if job.backend else None
    matmul_flops = job.backend.matmul_flops() if job.backend and sample_flops else None
    return Result(
        **timed,
        **audio,
        started=started,
        mode=config.benchmark.mode,
        backend=job.backend_name,
        loader=job.loader_name,
        data=kind,
        path=facts.path if facts else None,
        compute_dtype=facts.compute_dtype if facts else None,
        parameters=job.parameters,
        micro_batches_per_pass=facts.micro_batches_per_pass if facts else None,
        plan=job.plan,
        compile_seconds=job.compile_seconds,
        first_batch_seconds=job.first_batch_seconds,
        warmup_seconds=warmup_seconds,
        peak_memory_bytes=max(report["memory"] for report in reports),
        peak_device_memory_bytes=facts.peak_memory_bytes if facts else None,
        tflops=timed["samples_per_sec"] * sample_flops / 1e12 if sample_flops else None,
        matmul_tflops=matmul_flops * job.plan.instances / 1e12 if matmul_flops else None,
        notes=[*job.notes, *(facts.notes if facts else ())],
        no_effect=job.no_effect,
        environment=_environment(job),
        config=config.to_dict(),
    )


def _environment(job: Job) -> Environment:
    device = job.backend.facts().name if job.backend else None
    return environment(device, torch.get_num_threads(), job.group.rank.launcher)


def _profile(job: Job, path: Path) -> None:
    def labelled() -> Iterator[Any]:
        while True:
            with torch.profiler.record_function("wait for loader"):
                batch = next(job.batches)
            yield batch

    steps = job.steps(labelled())
    with torch.profiler.profile() as profiler:
        for _ in range(_PROFILED_STEPS):
            with torch.profiler.record_function("step"):
                next(steps)
    if job.group.rank.index == 0:
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            write_whole(path, Path(folder, "trace.json").read_text(errors="replace"))
