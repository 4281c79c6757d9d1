"""Search the settings, pick the best, and confirm it against the starting config."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, replace

from ipubench.analysis.comparison import comparison_from_evidence
from ipubench.analysis.evidence import Evidence
from ipubench.analysis.records import Comparison, ScalingRow, TrialRow, TuneOutcome, Tuning
from ipubench.analysis.tune.baseline import Baseline, with_settings
from ipubench.analysis.tune.confirm import confirm, tie_share
from ipubench.analysis.tune.latency import P99_BATCHES, meets
from ipubench.analysis.tune.request import Request
from ipubench.analysis.tune.search import INSTANCES, MODE, SEARCHED, Settings, SettingsSearch
from ipubench.analysis.tune.state import RESUME_NOTE, SavedSearch
from ipubench.config import Config
from ipubench.errors import RunError
from ipubench.host.cores import cores_per_rank
from ipubench.host.machine import cpu_name
from ipubench.jobs.config.job import ConfigJob
from ipubench.jobs.trial import OutOfTime
from ipubench.trials.runner import TrialRunner

_WHOLE_RUN_STEPS = 20
_CONFIRM_SHARE, _CONFIRM_SECONDS = 0.4, 90.0


@dataclass(frozen=True)
class TuneRequest(Request):
    job: ConfigJob
    config: Config
    max_latency: float | None = None
    """The limit on an inference batch's p99 latency, in seconds."""


def tune(request: TuneRequest) -> Tuning:
    # Whole runs need a fixed length, because the synthetic dataset's epochs grow with the workers.
    benchmark = request.config.benchmark
    steps = None if benchmark.steps else _WHOLE_RUN_STEPS
    if not benchmark.trains:
        steps = max(benchmark.steps or 0, P99_BATCHES)
    job = replace(request.job, whole_run_steps=steps)
    limits = tie_share(request.threshold), request.trial_seconds, request.max_latency
    described = request.config.to_dict(), request.vary, job.instances, job.launcher, cpu_name(), limits
    saved = SavedSearch(request.state, repr(described))
    counts = request.vary.get(INSTANCES, [job.instances])
    with contextlib.closing(TrialRunner([replace(job, instances=max(counts))])) as runner:
        return _tune(replace(request, job=job), runner, saved)


def _tune(request: TuneRequest, runner: TrialRunner, saved: SavedSearch) -> Tuning:
    job, tie = request.job, tie_share(request.threshold)
    cores = cores_per_rank(job.instances)
    search = SettingsSearch(
        request.config, job.instances, cores, tie, request.max_latency, request.allows_lower_precision
    )
    finished = _search(request, runner, search, saved)
    if not any(row.samples_per_sec for row in search.rows):
        request.state.unlink(missing_ok=True)
        if search.rows:
            raise RunError(f"every trial failed; the first: {search.rows[0].error}")
        raise RunError("time ran out before the first trial ended; raise --max-seconds")
    notes = list(saved.notes)
    if not finished:
        notes.append(RESUME_NOTE)
    if runner.whole_runs and job.whole_run_steps:
        notes.append(
            f"Each trial was a run of {job.whole_run_steps} steps, so a cost that comes less often would go "
            "unnoticed; set benchmark.steps to cover more."
        )
    outcome: TuneOutcome = "unchanged"
    pick = _pick_with_checked_latency(request, runner, search)
    confirmation, changes = None, pick.settings if pick else {}
    if not pick:
        outcome = "over_latency"
    elif not meets(search.rows[0], request.max_latency):
        outcome = "within_latency"
    elif not search.rows[0].samples_per_sec:
        outcome = "unconfirmed"
        notes.append("The starting config gave no result, so there is nothing to compare the pick with.")
    elif changes:
        outcome, confirmation = _confirm(request, runner, changes, search.cost(changes) < search.cost({}))
        notes += confirmation.notes
        changes = changes if outcome in ("faster", "cheaper") else {}
    if outcome == "unchanged" and not finished:
        outcome = "unconfirmed"  # a setting that was not tried may be better
    if changes.get(MODE) == "thread":
        notes.append("Thread workers share one dataset object; make sure that yours is thread-safe.")
    if finished:
        request.state.unlink(missing_ok=True)
    return Tuning(
        outcome=outcome,
        best={key: search.value(changes, key) for key in [*(request.vary or SEARCHED), *changes]},
        changes=changes,
        confirmation=confirmation,
        trials=search.rows,
        scaling=_scaling(search) if len(request.vary.get(INSTANCES, ())) > 1 else [],
        notes=notes,
        max_latency_seconds=request.max_latency,
    )


def _pick_with_checked_latency(
    request: TuneRequest, runner: TrialRunner, search: SettingsSearch
) -> TrialRow | None:
    """The best of many settings may have met the limit by luck, so its p99 must do so again in a fresh process."""
    baseline = Baseline(request.job, runner, 0, request.trial_seconds, request.deadline, request.max_latency)
    with contextlib.closing(baseline), contextlib.suppress(OutOfTime):
        while request.max_latency and (pick := search.pick()):
            request.log("checking the pick's latency again")
            baseline.reset()  # so that no other process is alive
            again = baseline.measure(pick.settings, must_be_valid=False)
            if meets(again, request.max_latency):
                break
            failed = pick.model_copy(update={"latency_percentiles": again.latency_percentiles})
            search.rows[search.rows.index(pick)] = failed
    return search.pick()


def _search(request: TuneRequest, runner: TrialRunner, search: SettingsSearch, saved: SavedSearch) -> bool:
    """Returns whether the search ended in time."""
    reserve = min((request.deadline - time.monotonic()) * _CONFIRM_SHARE, _CONFIRM_SECONDS)
    deadline, tie = request.deadline - reserve, tie_share(request.threshold)
    baseline = Baseline(request.job, runner, tie, request.trial_seconds, deadline, request.max_latency)

    def measure(settings: Settings) -> TrialRow:
        row = saved.find(settings)
        if row and not settings:
            # The starting config is measured again, to see whether the saved rates still hold.
            now = baseline.measure(settings, must_be_valid=not request.vary)
            if saved.still_holds(now):
                baseline.reset()
                request.log(f"resuming after the {len(saved.rows)} trials in {request.state}")
            else:
                saved.add(now)
                row = now
        if row:
            baseline.consider(row)
        else:
            # A sweep may vary the very key that makes the starting config invalid.
            row = baseline.measure(settings, must_be_valid=not (settings or request.vary))
            saved.add(row)
        request.on_row(row)
        return row

    with contextlib.closing(baseline), contextlib.suppress(OutOfTime):
        search.attempt({}, measure)
        if request.vary:
            search.sweep(request.vary, measure)
        else:
            search.climb(measure)
        return True
    return False


def _confirm(
    request: TuneRequest, runner: TrialRunner, changes: Settings, is_cheaper: bool
) -> tuple[TuneOutcome, Comparison]:
    request.log("confirming the pick against the starting config")
    jobs, labels = (request.job, with_settings(request.job, changes)), ("the starting config", "the pick")
    try:
        return confirm(request, runner, jobs, labels, _CONFIRM_SECONDS, is_cheaper=is_cheaper)[:2]
    except RunError as error:
        nothing = Evidence([], None, request.threshold, last=True)
        notes = [f"The confirmation failed: {error}"]
        return "unconfirmed", comparison_from_evidence(labels, nothing, runner.whole_runs, notes)


def _scaling(search: SettingsSearch) -> list[ScalingRow]:
    best: dict[int, float] = {}
    for row in search.rows:
        if row.samples_per_sec:
            count = search.value(row.settings, INSTANCES)
            best[count] = max(best.get(count, 0.0), row.samples_per_sec)
    each = best[min(best)] / min(best)
    return [
        ScalingRow(instances=count, samples_per_sec=rate, efficiency=rate / (count * each))
        for count, rate in sorted(best.items())
    ]
