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
from ipubench.jobs.config.profiling import take_turn
from ipubench.jobs.profile import OPERATOR_STEPS, breakdown, survey_steps, with_loading, with_profile
from ipubench.planning.prefetch import LOADER_ALONE_IN_PROCESS
from ipubench.results.rank import mean_phases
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
        by_phase = take_turn(job, OPERATOR_STEPS, "phases")[1]
        phases = {cost.name: cost.seconds for cost in by_phase.costs}
        step = breakdown([take_turn(job, survey_steps(result), "survey")[1]])
        operators = take_turn(job, OPERATOR_STEPS, "operators", None if job.group.rank.index else trace)[1]
    if job.batches_ahead and job.plan.instances == 1:
        with assemble(
            config.replace({**LOADER_ALONE_IN_PROCESS, "benchmark.steps": 1}), Observer()
        ) as loading:
            turn = take_turn(loading, min(survey_steps(result), job.plan.steps), "survey")[1]
        step = with_loading(step, turn, job.plan.samples_per_step)
    result = result.model_copy(update={"phases": mean_phases(phases, OPERATOR_STEPS)})
    return with_profile(result, step, operators, trace)


def _estimate_length(job: AssembledJob, observer: Observer) -> None:
    plan = job.plan
    flops = (job.model_info.flops_per_sample or 0) * plan.samples_per_step * (plan.warmup_steps + plan.steps)
    if flops > _WORTH_ESTIMATING_FLOPS and job.executor and (peak := job.executor.matmul_peak()):
        observer.expects(flops / peak.flops / _USUAL_MFU)
