"""A config's part in `tune`: its candidates set keys, and the pick is written as a config that extends it."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Iterator, Sequence

import yaml

from ipubench.config import Config, flatten, nest
from ipubench.config.dotted import is_param
from ipubench.errors import InputError, RunError
from ipubench.host.cores import cores_per_rank
from ipubench.host.machine import cpu_name
from ipubench.jobs.config.job import ConfigJob
from ipubench.jobs.config.tuning.candidates import ACCUMULATION, BATCH, INSTANCES, ConfigSettings
from ipubench.jobs.trial import TrialError
from ipubench.jobs.tuning import P99_BATCHES, Candidate, Options, Search, Settings, Tuner, tie_share
from ipubench.probe.speedups.config_facts import ASYNC, BUFFER, MODE, THREADS, WORKERS
from ipubench.results.labels import as_flags
from ipubench.results.result import Result
from ipubench.results.tuning import Conclusion, ScalingRow, TrialRow, TuneOutcome
from ipubench.results.upgrades import without_unused_new_keys
from ipubench.workloads.registry import select

_REPORTED_KEYS = (WORKERS, MODE, ASYNC, BUFFER, THREADS, BATCH, ACCUMULATION)
_WHOLE_RUN_STEPS, _TABLE_RUN_STEPS = 20, 5
_HEADER = "# Written by `ipubench tune`.\n"

_SAVED_TRIAL_SECONDS = 120
"""Stored digests include the default of --trial-seconds. Raising that flag must not discard the saved trials."""


class ConfigTuner(Tuner):
    most_seconds = 3.0

    def __init__(self, job: ConfigJob, options: Options, is_bundled: bool = False) -> None:
        """The tuned config extends a bundled config by its name, and any other by its path."""
        super().__init__(options)
        self.smallest_gain = math.log1p(-tie_share(options.threshold))
        self._config, self._is_bundled = job.load(), is_bundled
        self._settings = ConfigSettings(self._config, job.instances, cores_per_rank(job.instances), options)
        # Whole runs need a fixed length, because the synthetic dataset's epochs grow with the workers.
        benchmark = self._config.benchmark
        steps = None if benchmark.steps else _WHOLE_RUN_STEPS
        if not benchmark.trains:
            steps = max(benchmark.steps or 0, P99_BATCHES)
        self._job = replace(job, whole_run_steps=steps)

    def candidates(self, search: Search) -> Iterator[Candidate]:
        return self._settings.candidates(search)

    def job(self, settings: Settings) -> ConfigJob:
        keys = {key: value for key, value in settings.items() if key != INSTANCES}
        return replace(self._job.with_settings(keys), instances=self._settings.value(settings, INSTANCES))

    def first_job(self) -> ConfigJob:
        """If any trial has several instances, then all are whole runs."""
        return self.job({INSTANCES: max(self.options.vary.get(INSTANCES, [self._job.instances]))})

    def label(self, settings: Settings) -> str:
        return as_flags(settings) or "the starting config"

    def identity(self) -> str:
        job, options, config = self._job, self.options, without_unused_new_keys(self._config.to_dict())
        limits = tie_share(options.threshold), _SAVED_TRIAL_SECONDS, options.max_latency
        return repr((config, options.vary, job.instances, job.launcher, cpu_name(), limits))

    def pick(self, rows: Sequence[TrialRow]) -> TrialRow | None:
        return self._settings.pick(rows)

    def failure(self, candidate: Candidate, error: TrialError) -> str:
        # A sweep may vary the very key that makes the starting config invalid.
        if isinstance(error, InputError) and not (candidate.settings or self.options.vary):
            raise InputError(error.reason) from error
        return error.reason

    def different_jobs(self) -> Sequence[Settings]:
        return (
            list(self._settings.combinations())
            if are_different_jobs(self._config, [*self.options.vary])
            else ()
        )

    def run_alone(self, settings: Settings, deadline: float) -> Result:
        return replace(self.job(settings), whole_run_steps=_TABLE_RUN_STEPS).run(deadline)

    def conclude(self, search: Search) -> Conclusion:
        notes, start, pick = [], search.rows[0], search.pick()
        if search.whole_runs and self._job.whole_run_steps:
            notes.append(
                f"Each trial was a run of {self._job.whole_run_steps} steps, so a cost that comes less often "
                "would go unnoticed; set benchmark.steps to cover more."
            )
        outcome: TuneOutcome = "unchanged"
        changes = pick.settings if pick else {}
        if not pick:
            outcome = "over_latency"
        elif not self.options.meets_latency(start):
            outcome = "within_latency"
        elif not start.samples_per_sec:
            outcome = "unconfirmed"
            notes.append("The starting config gave no result, so there is nothing to compare the pick with.")
        elif changes:
            is_cheaper = self._settings.cost(changes) < self._settings.cost({})
            try:
                outcome, _ = search.confirm((self._job, self.job(changes)), "the pick", is_cheaper)
            except RunError as error:
                outcome = "unconfirmed"
                notes.append(f"The confirmation failed: {error}")
            changes = changes if outcome in ("faster", "cheaper") else {}
        if changes.get(MODE) == "thread":
            notes.append("Thread workers share one dataset object; make sure that yours is thread-safe.")
        keys = [*(self.options.vary or _REPORTED_KEYS), *changes]
        return Conclusion(
            outcome=outcome,
            best={key: self._settings.value(changes, key) for key in keys},
            changes=changes,
            scaling=self._scaling(search.rows) if len(self.options.vary.get(INSTANCES, ())) > 1 else [],
            notes=notes,
        )

    def file(self, conclusion: Conclusion, headline: str, path: Path) -> bytes | None:
        """It includes the command line's overrides, since the search ran with them."""
        if conclusion.outcome in ("over_latency", "table"):
            return None
        job, remark = self.job(conclusion.changes), ""
        resolved = {
            key: value
            for key, value in flatten(job.load().to_dict()).items()
            if any(f"{key}.".startswith(f"{given}.") for given in job.overrides)
        }
        extends = (
            job.file.stem if self._is_bundled else os.path.relpath(job.file.resolve(), path.resolve().parent)
        )
        if INSTANCES in conclusion.changes:
            remark = f"# Run it with --instances {job.instances}.\n"
        if conclusion.outcome == "unconfirmed" and not conclusion.changes:
            remark = f"# It changes nothing; {headline}.\n"
        text = yaml.safe_dump({"extends": extends, **nest(resolved)}, sort_keys=False, allow_unicode=True)
        return (_HEADER + remark + text).encode()

    def _scaling(self, rows: Sequence[TrialRow]) -> list[ScalingRow]:
        best: dict[int, float] = {}
        for row in rows:
            if row.samples_per_sec:
                count = self._settings.value(row.settings, INSTANCES)
                best[count] = max(best.get(count, 0.0), row.samples_per_sec)
        each = best[min(best)] / min(best)
        return [
            ScalingRow(instances=count, samples_per_sec=rate, efficiency=rate / (count * each))
            for count, rate in sorted(best.items())
        ]


def are_different_jobs(config: Config, varied_keys: Sequence[str]) -> bool:
    """Whether a sample means something else from row to row, so that the highest rate is not the best."""
    model_keys = select(config).model.keys
    # The user's own code may read any key, and only they know whether one of their params changes the job.
    keys = [key for key in varied_keys if not (is_param(key) and "" in model_keys)]
    prefixes = ("workload.", "benchmark.task.", "benchmark.mode.", *filter(None, model_keys))
    return any(f"{key}.".startswith(prefixes) for key in keys)
