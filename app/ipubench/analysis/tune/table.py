"""A sweep whose rows are different jobs: measure them in turns, and pick none."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from statistics import fmean, median, stdev
from typing import Any, Iterable, Mapping, Sequence

from ipubench.analysis.records import JobFigures, TrialRow, Tuning
from ipubench.analysis.tune.baseline import with_settings
from ipubench.analysis.tune.run import TuneRequest
from ipubench.analysis.tune.search import Settings, SettingsSearch
from ipubench.analysis.verdict import RISK
from ipubench.config import Config
from ipubench.config.dotted import is_param
from ipubench.errors import RunError
from ipubench.host.memory import free_bytes
from ipubench.jobs.config.job import ConfigJob
from ipubench.jobs.trial import OutOfTime, Trial, TrialError, Turn, total
from ipubench.results.generation import generation
from ipubench.results.result import Result
from ipubench.results.statistics import t_quantile
from ipubench.trials.coverage import with_untimed_stalls
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import steps_for
from ipubench.workloads.registry import select

_RUN_STEPS = 5
_PROCESSES = 4
"""For each row. The number is even, so that the rows start as often in one order as in the reverse."""
_TURN_SECONDS = 0.25
"""Long enough that a turn's first batch, which finds the caches cold, counts for little."""
_PROCESS_SECONDS = 1.0
_MEMORY_SHARE = 0.8
"""Of the host's free memory, which all rows must fit in to be alive together."""

_Reading = Mapping[str, "float | None"]
"""One process's figures, by their names in a row."""


@dataclass
class _Entry:
    settings: Settings
    job: ConfigJob
    alone: Result | None = None
    """A short run with no other row alive, which gives the memory, and the tokens and FLOPs of a sample."""
    status: str = "timeout"
    error: str | None = "time ran out before it was measured; raise --max-seconds"
    readings: list[_Reading] = field(default_factory=list)
    seconds: float = 0.0


def are_different_jobs(config: Config, vary: Mapping[str, Sequence[Any]]) -> bool:
    """Whether a sample means something else from row to row, so that the highest rate is not the best."""
    model_keys = select(config).model.keys
    # The user's own code may read any key, and only they know whether one of their params changes the job.
    keys = [key for key in vary if not (is_param(key) and "" in model_keys)]
    prefixes = ("workload.", "benchmark.task.", "benchmark.mode.", *filter(None, model_keys))
    return any(f"{key}.".startswith(prefixes) for key in keys)


def tabulate(request: TuneRequest) -> Tuning:
    job = replace(request.job, whole_run_steps=_RUN_STEPS)
    combinations = SettingsSearch(request.config, job.instances, cores=1, tie=0).combinations(request.vary)
    entries = [_Entry(settings, with_settings(job, settings)) for settings in combinations]
    notes = []
    try:
        for entry in entries:
            entry.alone = _run_alone(entry, request)
            request.on_row(_row(entry, entries))
        notes += _take_turns([entry for entry in entries if entry.alone], request)
    except OutOfTime:
        notes.append(
            f"Time ran out before each row had run in {_PROCESSES} processes, so the intervals are wider or "
            "missing, and the machine's drift may rank the rows; raise --max-seconds."
        )
    rows = [_row(entry, entries) for entry in entries]
    if not any(row.samples_per_sec for row in rows):
        raise RunError(f"every trial failed; the first: {rows[0].error}")
    if request.max_latency:
        notes.append("--max-latency-ms had no effect, because nothing is picked among different jobs.")
    return Tuning(
        outcome="table", best={}, changes={}, confirmation=None, trials=rows, scaling=[], notes=notes
    )


def _run_alone(entry: _Entry, request: TuneRequest) -> Result | None:
    """A failure is noted in the entry. Raises OutOfTime when the whole sweep's time is spent."""
    start = time.monotonic()
    deadline = min(request.deadline, start + request.trial_seconds)
    try:
        result = entry.job.run(deadline)
        entry.status, entry.error = "ok", None
        return result
    except TrialError as error:
        entry.status, entry.error = "failed", error.reason
    except OutOfTime:
        if deadline == request.deadline:
            raise
        entry.status, entry.error = "timeout", f"no result within {request.trial_seconds:g} s"
    finally:
        entry.seconds += time.monotonic() - start
    return None


def _take_turns(entries: list[_Entry], request: TuneRequest) -> list[str]:
    """Give each entry a reading from each of several fresh processes. Returns notes on how."""
    if not entries:
        return []
    needed = sum(entry.alone.peak_memory_bytes for entry in entries if entry.alone)
    with contextlib.closing(TrialRunner([entry.job for entry in entries])) as runner:
        together = needed < _MEMORY_SHARE * free_bytes()
        for number in range(1, _PROCESSES + 1):
            request.log(f"the rows take turns, round {number} of {_PROCESSES}")
            entries = [entry for entry in entries[::-1] if entry.status == "ok"]
            together = together and _read_together(entries, runner, request.deadline)
            for entry in () if together else entries:
                if result := _run_alone(entry, request):
                    entry.readings.append(_reading_of_run(result))
    if together:
        return []
    return [
        f"The rows could not all be alive at once, so they took turns in whole runs of {_RUN_STEPS} steps."
    ]


def _read_together(entries: Sequence[_Entry], runner: TrialRunner, deadline: float) -> bool:
    """Returns False if they cannot be alive together. Each has run alone, so a failure is taken to mean that."""
    try:
        with runner.open([entry.job for entry in entries], deadline) as trials:
            if runner.whole_runs:
                return False
            taken = _turns(trials, deadline)
    except TrialError:
        return False
    for entry, turns in zip(entries, taken):
        entry.readings.append(_reading_of_turns(turns))
        entry.seconds += total(turns).seconds
    return True


def _turns(trials: Sequence[Trial], deadline: float) -> list[list[Turn]]:
    """In the order ABC, CBA, in which a steady drift cancels."""
    taken: list[list[Turn]] = [[] for _ in trials]
    order = list(zip(trials, taken))
    while fmean(total(turns).seconds for turns in taken) < _PROCESS_SECONDS:
        for trial, turns in [*order, *order[::-1]]:
            turns.append(trial.turn(steps_for([trial], _TURN_SECONDS), deadline))
    return taken


def _reading_of_turns(turns: Sequence[Turn]) -> _Reading:
    whole = total(with_untimed_stalls(turns))
    generated = generation([whole.generated])
    return {
        "samples_per_sec": whole.rate,
        "latency": median(whole.latencies or [turn.seconds / turn.steps for turn in turns]),
        "time_to_first_token": generated.time_to_first_token if generated else None,
        "decode_tokens_per_sec": generated.decode_tokens_per_sec if generated else None,
    }


def _reading_of_run(result: Result) -> _Reading:
    generated = result.generation
    return {
        "samples_per_sec": result.samples_per_sec,
        "latency": (result.latency_percentiles or result.step_time_percentiles)["p50"],
        "time_to_first_token": generated.time_to_first_token if generated else None,
        "decode_tokens_per_sec": generated.decode_tokens_per_sec if generated else None,
    }


def _row(entry: _Entry, entries: Iterable[_Entry]) -> TrialRow:
    alone = entry.alone
    row: dict[str, Any] = {name: getattr(entry, name) for name in ("settings", "status", "error", "seconds")}
    if alone is None or entry.status != "ok":
        return TrialRow(**row)
    # A rate times these gives the other figures. A peak below the run's own rate was disturbed.
    tokens = (alone.tokens_per_sec or 0) / alone.samples_per_sec
    peak = _peak_tflops(alone, [other.alone for other in entries if other.alone])
    share = (alone.flops_per_sample or 0) / (1e12 * peak) if peak > (alone.tflops or 0) else 0
    readings = entry.readings or [_reading_of_run(alone)]
    series = {name: [value for reading in readings if (value := reading[name])] for name in readings[0]}
    for name, factor in (("tokens_per_sec", tokens), ("mfu", share)):
        series[name] = [factor * rate for rate in series["samples_per_sec"] if factor]
    means = {name: math.exp(fmean(map(math.log, values))) for name, values in series.items() if values}
    intervals = {name: _interval(values) for name, values in series.items() if len(values) > 1}
    return TrialRow(
        **row,
        samples_per_sec=means.pop("samples_per_sec"),
        loader_wait_fraction=alone.loader_wait_fraction,
        backend=alone.backend,
        matmul_library=alone.matmul_library,
        figures=JobFigures(
            **means,
            intervals=intervals,
            processes=len(readings),
            peak_memory_bytes=alone.peak_memory_bytes,
            peak_device_memory_bytes=alone.peak_device_memory_bytes,
        ),
    )


def _peak_tflops(run: Result, runs: Sequence[Result]) -> float:
    """The highest that any row measured on the same hardware, so that the peak's own noise ranks no rows."""

    def hardware(result: Result) -> tuple[Any, ...]:
        return result.backend, result.compute_dtype, result.environment.threads, result.plan.instances

    return max(other.matmul_tflops or 0 for other in runs if hardware(other) == hardware(run))


def _interval(values: Sequence[float]) -> tuple[float, float]:
    """It counts processes, each of which has a speed offset of its own."""
    logs = [math.log(value) for value in values]
    margin = t_quantile(RISK, len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    return math.exp(fmean(logs) - margin), math.exp(fmean(logs) + margin)
