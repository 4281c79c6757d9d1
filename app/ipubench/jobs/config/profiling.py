"""Profile a job's steps: by phase, by Python function, and by module and operator with torch's profiler."""

from __future__ import annotations

import contextlib
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, TypeVar

import torch

from ipubench.jobs.config.assembled import AssembledJob
from ipubench.jobs.config.tokens import TokenCounter
from ipubench.jobs.trial import Turn
from ipubench.probe.device import DeviceClock, clock_in_use
from ipubench.probe.hooks.model import ModelHooks
from ipubench.probe.hooks.timeline import Timeline
from ipubench.probe.memory.tracker import MemoryTracker
from ipubench.probe.profiling.costs import Cost
from ipubench.probe.profiling.counters import compilations
from ipubench.probe.profiling.operators import OperatorProfiler
from ipubench.probe.profiling.profilers import Surveyor, profiler_named
from ipubench.probe.spans import phase_seconds
from ipubench.results.files import write_whole
from ipubench.results.rank import Step

T = TypeVar("T")


def take_turn(
    job: AssembledJob, count: int, profile: str | None, trace: Path | None = None
) -> tuple[list[Step], Turn]:
    """`profile` is as for `Trial.turn`. That of the operators can also write a trace."""
    # Making a GPU's clock waits for the device, which a plain turn need not do.
    clock, tokens = clock_in_use() if profile else DeviceClock(), TokenCounter(job.model, job.has_own_collate)
    profiler = profiler_named(profile, clock, job.model) if profile and profile != "phases" else None
    costs: list[Cost] = []

    def take_steps(batches: Iterator[Any]) -> list[Step]:
        stream = _labelled_steps(job) if profile == "operators" else job.steps(map(tokens.add, batches))
        if profiler:
            profiler.start()
        try:
            return list(islice(stream, count))
        finally:
            costs.extend(profiler.stop() if profiler else ())

    # A survey's samples show where the host waits for a GPU, and not what the GPU is doing. Hooks would make a
    # compiled model compile again.
    if profile == "phases" or (profile == "survey" and clock.is_asynchronous and not compilations()):
        steps, phases = _by_phase(job, clock, take_steps)
        costs += (Cost("phase", *phase) for phase in phases.items())
    else:
        steps, phases = take_steps(job.batches), {}
    if trace and isinstance(profiler, OperatorProfiler):
        with tempfile.TemporaryDirectory() as folder:
            profiler.profile.export_chrome_trace(f"{folder}/trace.json")
            write_whole(trace, Path(folder, "trace.json").read_text(errors="replace"))
    return steps, Turn(
        sum(step.samples for step in steps),
        sum(step.seconds for step in steps),
        sum(step.loader_seconds for step in steps),
        count,
        costs=costs,
        phases=phases,
        counts=tokens.totals(),
        survey=profiler.survey if isinstance(profiler, Surveyor) else None,
    )


def tracked_turn(
    job: AssembledJob, count: int, tracker: MemoryTracker, timeline: Timeline
) -> tuple[list[Step], Turn]:
    """Take steps under the tracker of this timeline, and then have it look for leaks."""
    steps = []
    with contextlib.closing(ModelHooks(timeline, lambda optimizer: None)) as hooks, tracker.start():
        hooks.install()
        tracker.add_existing()
        for step in islice(job.steps(_each_within(job.batches, lambda: timeline.span("batch"))), count):
            steps.append(step)
            tracker.step_ended()
    tracker.leaks.look([("model", job.model), ("feed", job.feed)])
    return steps, Turn(sum(step.samples for step in steps), sum(step.seconds for step in steps), 0.0, count)


def _by_phase(
    job: AssembledJob, clock: DeviceClock, take_steps: Callable[[Iterator[Any]], list[Step]]
) -> tuple[list[Step], dict[str, float]]:
    timeline = Timeline()
    timeline.clock = clock
    with contextlib.closing(ModelHooks(timeline, lambda optimizer: None)) as hooks:
        hooks.install()
        # Inside a span of its own, a transform that is a module does not count as a forward pass.
        steps = take_steps(_each_within(job.batches, lambda: timeline.span("batch")))
    timeline.clock.synchronize()
    timeline.resolve(timeline.spans)
    seconds = {"loader_wait": sum(step.loader_seconds for step in steps), **phase_seconds(timeline.spans)}
    del seconds["batch"]
    seconds["other"] = max(sum(step.seconds for step in steps) - sum(seconds.values()), 0.0)
    return steps, seconds


def _labelled_steps(job: AssembledJob) -> Iterator[Step]:
    batches = _each_within(job.batches, lambda: torch.profiler.record_function("wait for loader"))
    return _each_within(job.steps(batches), lambda: torch.profiler.record_function("step"))


def _each_within(items: Iterator[T], context: Callable[[], ContextManager[object]]) -> Iterator[T]:
    while True:
        with context():
            item = [next(items)]
        yield item.pop()  # so that nothing here keeps the loader from reusing its buffer
