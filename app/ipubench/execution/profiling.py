"""A trace of a few steps, made with torch's profiler."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Iterator

import torch

from ipubench.execution.job import Job
from ipubench.measure.files import write_whole

PROFILED_STEPS = 2


def write_trace(job: Job, path: Path) -> None:
    """Every instance takes the steps; instance 0 writes its trace."""

    def labelled() -> Iterator[Any]:
        while True:
            with torch.profiler.record_function("wait for loader"):
                batch = next(job.batches)
            yield batch

    steps = job.steps(labelled())
    with torch.profiler.profile() as profiler:
        for _ in range(PROFILED_STEPS):
            with torch.profiler.record_function("step"):
                next(steps)
    if job.group.rank.index == 0:
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            write_whole(path, Path(folder, "trace.json").read_text(errors="replace"))
