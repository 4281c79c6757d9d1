"""Measures one config from start to result."""

from __future__ import annotations

from pathlib import Path

from ipubench.config import Config
from ipubench.config.load import Source
from ipubench.jobs import measurement
from ipubench.jobs.config.assembled import AssembledJob
from ipubench.jobs.config.assembly import assemble, keeps_freed_memory
from ipubench.jobs.config.facts import make_compilation
from ipubench.jobs.config.measurement import ConfigRun
from ipubench.jobs.config.observer import Observer
from ipubench.jobs.config.profiling import PROFILED_STEPS, profile_fields, profile_run, profile_steps
from ipubench.planning.prefetch import LOADER_ALONE_IN_PROCESS
from ipubench.results.result import Compilation, Result
from ipubench.workloads import load_config
from ipubench.workloads.registry import select

# For the estimate of a run's length before its first step: the MFU that the tuned step reaches on a CPU, and
# the work from which a run takes minutes there.
_USUAL_MFU = 0.6
_WORTH_ESTIMATING_FLOPS = 1e13
_ALLOCATOR_NOTE = (
    "run() left the calling process's allocator alone, so `ipubench train` may be faster; set "
    "benchmark.keep_freed_memory to true to match it."
)


def run(config: Config | Source = "train") -> Result | Compilation:
    """Measure one config, silently, and return the result; its attributes are the JSON's fields.

    Bad input raises a ValueError, and a failed or invalid run a RuntimeError.
    """
    checked = config if isinstance(config, Config) else load_config(config)
    if checked.benchmark.keep_freed_memory is not None or not keeps_freed_memory(checked, select(checked)):
        return measure(checked, Observer())
    # glibc's setting cannot be fully undone, and this process is the caller's.
    result = measure(checked.replace({"benchmark.keep_freed_memory": False}), Observer())
    return result.with_notes(_ALLOCATOR_NOTE) if isinstance(result, Result) else result


def measure(config: Config, observer: Observer, trace: Path | None = None) -> Result | Compilation:
    """With `trace`, a few more steps are profiled after the measured ones, so the rate is not affected."""
    started = measurement.now()
    with assemble(config, observer, profile=trace is not None) as job:
        if job.backend and job.backend.only_compiles(job.config.ipu_options):
            return make_compilation(job)
        _estimate_length(job, observer)
        result = measurement.measure(ConfigRun(job, observer), started)
        result = result.with_notes(*job.workload.data.caveats(result))
        if trace is None or (job.backend and not job.backend.runs_eagerly):
            return result
        costs = profile_run(job, trace)
    notes = [f"A trace of {PROFILED_STEPS} further steps is in {trace}; Perfetto opens it."]
    if job.batches_ahead and job.plan.instances == 1:
        with assemble(
            config.replace({**LOADER_ALONE_IN_PROCESS, "benchmark.steps": 1}), Observer()
        ) as loading:
            seen = {cost.key for cost in costs}
            costs += [
                cost
                for cost in profile_steps(loading, PROFILED_STEPS, "functions")[1]
                if cost.key not in seen
            ]
        notes.append(
            "The loader's functions were timed in this process; the job runs them in the background."
        )
    return result.model_copy(update=profile_fields(costs)).with_notes(*notes)


def _estimate_length(job: AssembledJob, observer: Observer) -> None:
    plan = job.plan
    flops = (job.model_info.flops_per_sample or 0) * plan.samples_per_step * (plan.warmup_steps + plan.steps)
    if flops > _WORTH_ESTIMATING_FLOPS and job.executor and (peak := job.executor.matmul_peak()):
        observer.expects(flops / peak.flops / _USUAL_MFU)
