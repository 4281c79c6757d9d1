"""What a reader should know before trusting a result."""

from __future__ import annotations

from typing import Iterator

from ipubench.jobs.config.assembled import Job
from ipubench.results.formatting import counted
from ipubench.results.head_start import TOLERANCE
from ipubench.results.result import Result

_FEW_STEPS = 5
_WIDE_INTERVAL = 0.1
_HIGH_CORE_WAIT = 0.15


def caveats(result: Result, job: Job, core_wait_seconds: float) -> Iterator[str]:
    """`core_wait_seconds` is the time for which the threads of one instance waited for a core."""
    core_wait = min(core_wait_seconds / (result.seconds * result.environment.threads), 1)
    if job.backend and job.backend.computes_on_host and core_wait > _HIGH_CORE_WAIT:
        yield (
            f"The model's threads waited {core_wait:.0%} of the time for a core that other programs or the "
            "loader's workers held; stop those programs, or see `ipubench diagnose`."
        )
    steps = result.plan.steps
    if steps < _FEW_STEPS:
        yield f"With {counted(steps, 'measured step')} the interval says little; raise benchmark.steps."
    elif result.interval[1] > result.samples_per_sec * (1 + _WIDE_INTERVAL):
        yield "Step times varied widely; raise benchmark.steps, or stop other work on this machine."
    ahead = job.batches_ahead
    load_seconds = job.first_batch_seconds / max(job.config.train_iterator.num_workers, 1)
    loader_may_limit = result.loader_wait_fraction > TOLERANCE or load_seconds > result.seconds / steps
    if loader_may_limit and ahead * 10 > steps:
        yield (
            f"Up to {ahead} batches were loaded before the clock started, which may flatter the loader; "
            f"measure {ahead * 10} steps or more."
        )
    if result.updates_skipped:
        yield f"{result.updates_skipped} updates overflowed and were skipped; lower optimizer.loss_scaling."
    if result.straggler is not None:
        host = result.instances[result.straggler].host
        yield f"Instance {result.straggler} on {host} is a straggler: the others wait for it."
