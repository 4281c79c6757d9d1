"""Profile a job's steps: by phase, by Python function, and by module and operator with torch's profiler."""

from __future__ import annotations

import contextlib
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any, Iterator, Sequence

import torch

from ipubench.jobs.config.assembled import AssembledJob
from ipubench.probe.costs import Cost, largest
from ipubench.probe.device import clock_in_use
from ipubench.probe.functions import FunctionProfiler
from ipubench.probe.model_hooks import ModelHooks
from ipubench.probe.operators import OperatorProfiler
from ipubench.probe.spans import phase_seconds
from ipubench.probe.timeline import Timeline
from ipubench.results.files import write_whole
from ipubench.results.rank import Step, mean_phases
from ipubench.results.result import ProfileRow

PROFILED_STEPS = 2
_SMALLEST_SHARE = 0.01


def profile_steps(
    job: AssembledJob, count: int, name: str, trace: Path | None = None
) -> tuple[list[Step], list[Cost]]:
    """`name` is `phases`, `functions` or `operators`. The last can also write a trace."""
    if name == "phases":
        return _by_phase(job, count)
    profiler = FunctionProfiler() if name == "functions" else OperatorProfiler(True, job.model)
    steps = job.steps() if name == "functions" else _labelled_steps(job)
    profiler.start()
    try:
        taken = list(islice(steps, count))
    finally:
        costs = profiler.stop()
    if trace and isinstance(profiler, OperatorProfiler):
        with tempfile.TemporaryDirectory() as folder:
            profiler.profile.export_chrome_trace(f"{folder}/trace.json")
            write_whole(trace, Path(folder, "trace.json").read_text(errors="replace"))
    return taken, costs


def profile_run(job: AssembledJob, trace: Path) -> list[Cost]:
    """Every instance takes the steps; instance 0 writes its trace."""
    own = None if job.group.rank.index else trace
    names = ("phases", "functions", "operators")
    return [cost for name in names for cost in profile_steps(job, PROFILED_STEPS, name, own)[1]]


def profile_fields(costs: Sequence[Cost]) -> dict[str, Any]:
    """The fields of a result that hold the costs of PROFILED_STEPS steps."""
    phases = mean_phases({cost.name: cost.seconds for cost in costs if cost.kind == "phase"}, PROFILED_STEPS)
    least = _SMALLEST_SHARE * sum(phases.values()) * PROFILED_STEPS
    shown = largest(
        (cost for cost in costs if cost.seconds > least), lambda cost: cost.kind, lambda cost: cost.seconds
    )
    rows = [
        ProfileRow(name=cost.label, kind=cost.kind, ms=1000 * cost.seconds / PROFILED_STEPS) for cost in shown
    ]
    return {"phases": phases, "profile": rows}


def _by_phase(job: AssembledJob, count: int) -> tuple[list[Step], list[Cost]]:
    timeline = Timeline()
    timeline.clock = clock_in_use()

    def hidden_batches() -> Iterator[Any]:
        """So that a transform that is a module does not count as a forward pass."""
        while True:
            span = timeline.open("batch")
            batch = [next(job.batches)]
            timeline.close(span)
            yield batch.pop()

    with contextlib.closing(ModelHooks(timeline, lambda optimizer: None)) as hooks:
        hooks.install()
        steps = list(islice(job.steps(hidden_batches()), count))
    timeline.clock.synchronize()
    timeline.resolve(timeline.spans)
    seconds = {"loader_wait": sum(step.loader_seconds for step in steps), **phase_seconds(timeline.spans)}
    del seconds["batch"]
    seconds["other"] = max(sum(step.seconds for step in steps) - sum(seconds.values()), 0.0)
    return steps, [Cost("phase", *phase) for phase in seconds.items()]


def _labelled_steps(job: AssembledJob) -> Iterator[Step]:
    def batches() -> Iterator[Any]:
        while True:
            with torch.profiler.record_function("wait for loader"):
                batch = [next(job.batches)]
            yield batch.pop()  # so that nothing here keeps the loader from reusing its buffer

    steps = job.steps(batches())
    while True:
        with torch.profiler.record_function("step"):
            step = next(steps)
        yield step
