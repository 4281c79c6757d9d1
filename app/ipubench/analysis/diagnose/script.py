"""Diagnose a script: one copy runs as it is, in turns with one that replays batches instead of loading them."""

from __future__ import annotations

import contextlib
import math
import shlex
import time
from dataclasses import replace
from typing import Callable, Mapping, Sequence

from ipubench.analysis.comparison import coverage_notes, coverage_of
from ipubench.analysis.diagnose.advice import CLEARLY
from ipubench.analysis.records import Diagnosis
from ipubench.errors import RunError
from ipubench.host.cores import usable_cores
from ipubench.jobs.script.steps import mean_phases
from ipubench.jobs.script.trial import ScriptRuns, ScriptTrial
from ipubench.jobs.trial import JobEnded, OutOfTime, Trial, TrialSpec, total
from ipubench.trials.coverage import steps_to_cover
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import Round, rounds, steps_for

_TURN_SECONDS = 0.2
_LEAST_SECONDS = 4.0
"""For each copy, even where an epoch is shorter."""
_PLANNED_SHARE = 0.3
"""Of the time left, for the copy that loads."""
_WHOLE_RUN_ROUNDS = 2
_MODEL_ADVICE = {
    "forward": "The forward pass takes the longest. Try mixed precision, torch.compile or a larger batch.",
    "backward": "The backward pass takes the longest. Try mixed precision, torch.compile or a larger batch.",
    "optimizer": "The optimizer takes the longest. Try its fused=True, or more samples for each update.",
    "device": "The IPU sets the rate. Try more device iterations or a larger micro-batch.",
    "other": "Most of a step is spent outside the model, the optimizer and the loader. Look at what the loop "
    "does besides, such as logging, checkpoints or preparing batches by hand.",
}


def diagnose_script(spec: TrialSpec, deadline: float, log: Callable[[str], None]) -> Diagnosis:
    assert spec.script
    specs = (
        spec,
        replace(spec, name=f"{spec.name}, replaying", script=replace(spec.script, replays_batches=True)),
    )
    taken: list[Round] = []
    with contextlib.closing(TrialRunner(specs)) as runner:
        try:
            with runner.open(specs, deadline) as (loading, replaying):
                log("taking turns with a copy that replays its batches")
                _take_rounds(loading, replaying, runner.whole_runs, deadline, taken)
                loading.observed()  # refuses an invalid run
        except OutOfTime as late:
            runner.check_hang(late)
    if not taken:
        raise RunError("time ran out before the script took one turn; raise --max-seconds")
    assert isinstance(loading, (ScriptTrial, ScriptRuns))
    normal, replayed = (total(turns) for turns in zip(*taken))
    phases = mean_phases([one.phases for one in loading.steps[: normal.steps]])
    # Copying the replayed batches, and loading the first few, is work that a perfect loader would not do.
    rates = {"train": normal.rate, "device": replayed.samples / (replayed.seconds - replayed.loader_seconds)}
    gain = max(rates["device"] / rates["train"], 1.0) if "loader_wait" in phases else 1.0
    covered = coverage_of(loading.info, normal.steps)
    notes = coverage_notes(covered)
    if "loader_wait" not in phases:
        notes.append(
            "The script uses no DataLoader, so there was nothing to replay; its loading counts as the rest."
        )
    waits = normal.loader_seconds / normal.seconds
    fights = gain >= CLEARLY and gain * (1 - waits) >= CLEARLY and loading.loader.workers > 0
    return Diagnosis(
        bottleneck="device" if gain < CLEARLY else "balanced" if fights and waits < 0.5 else "loader",
        rates=rates,
        perfect_loader_gain_percent=100 * (gain - 1),
        busy_cores={},
        usable_cores=usable_cores(),
        fight_over_cores=fights,
        loaders={},
        advice=_loader_advice(loading, fights) if gain >= CLEARLY else _model_advice(phases),
        try_next={},
        notes=notes,
        config={"script": {"command": shlex.join(spec.script.command)}},
        coverage=covered,
        phases=phases,
    )


def _take_rounds(
    loading: Trial, replaying: Trial, whole_runs: bool, deadline: float, taken: list[Round]
) -> None:
    """Rounds are appended as they end, so that they stand if time runs out."""
    if whole_runs:
        for _, both in zip(range(_WHOLE_RUN_ROUNDS), rounds(loading, replaying, True, deadline)):
            taken.append(both)
        return
    affordable = _PLANNED_SHARE * (deadline - time.monotonic()) / loading.step_seconds
    steps = min(
        steps_to_cover(loading.info, affordable), loading.info.run_steps or loading.info.steps_per_epoch or 1
    )
    if not loading.info.run_steps:
        steps *= math.ceil(min(_LEAST_SECONDS / loading.step_seconds, affordable) / steps)
    try:
        for both in rounds(
            loading, replaying, True, deadline, steps_for([loading], _TURN_SECONDS), (steps, steps)
        ):
            taken.append(both)
    except JobEnded as ended:
        if not taken:
            raise ended.error from None


def _model_advice(phases: Mapping[str, float]) -> str:
    return _MODEL_ADVICE[max(_MODEL_ADVICE, key=lambda name: phases.get(name, 0.0))]


def _loader_advice(trial: ScriptTrial | ScriptRuns, fights: bool) -> str:
    loader = trial.loader
    starts, waits = (
        _seconds([one.phases for one in trial.steps], name) for name in ("epoch_start", "loader_wait")
    )
    if not loader.workers:
        return (
            "The loader runs in the training process. Give it num_workers, so that it loads during the steps."
        )
    if starts > waits:
        fix = (
            "Look at what is done as an epoch begins."
            if loader.persistent_workers
            else "Set persistent_workers=True."
        )
        return f"Most of the waiting comes at each epoch's start. {fix}"
    if fights:
        return "The workers slow the model down by taking its cores. Make a sample cheaper to load, or add cores."
    return f"The loader cannot keep up. Raise num_workers from {loader.workers}, or make a sample cheaper to load."


def _seconds(steps: Sequence[Mapping[str, float]], phase: str) -> float:
    return math.fsum(one.get(phase, 0.0) for one in steps)
