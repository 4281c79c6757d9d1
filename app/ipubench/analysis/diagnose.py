"""Does the loader or the model hold a job back? Its variants, such as the model alone, take turns."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from typing import Callable, Mapping

from ipubench.analysis.comparison import coverage_notes, coverage_of
from ipubench.errors import RunError
from ipubench.jobs.protocol import Job, Reading
from ipubench.jobs.trial import JobEnded, OutOfTime, Trial, Turn, total
from ipubench.results.diagnosis import Diagnosis
from ipubench.trials.coverage import steps_to_cover, with_untimed_stalls
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import steps_for

_ROUNDS, _WHOLE_RUN_ROUNDS = 6, 2
_ROUND_SECONDS = 0.8
"""What a variant runs for in each round, unless its run or its epoch needs longer."""
_PLANNED_SHARE = 0.6
"""The share of the time that is planned for steps; the rest is for the stalls that they may meet."""


@dataclass
class _Variant:
    """One trial's turns, and the wall time and processor time that they took."""

    trial: Trial
    wanted_steps: int
    most_steps: float
    turns: list[Turn] = field(default_factory=list)
    seconds: float = 0.0
    processor_seconds: float = 0.0

    @property
    def steps(self) -> int:
        return sum(turn.steps for turn in self.turns)

    @property
    def whole(self) -> Turn:
        return total(with_untimed_stalls(self.turns))

    def advance(self, share: float, seconds: float, deadline: float) -> None:
        """Take turns until that share of the wanted steps is done, or for about `seconds` at most."""
        trial, start = self.trial, time.monotonic()
        # Workers load ahead between turns, which matters less in a long turn.
        turn_seconds = _ROUND_SECONDS if trial.info.workers else _ROUND_SECONDS / 4
        while (allowed := share * self.most_steps - self.steps) > 0:
            self.take_turn(
                math.ceil(min(steps_for([trial], turn_seconds), max(allowed, trial.stride))), deadline
            )
            taken = time.monotonic() - start
            if taken > seconds or (taken > _ROUND_SECONDS / 2 and self.steps >= share * self.wanted_steps):
                break
        # End on a whole number of epochs, so that their starts count in the right proportion.
        epoch = trial.info.steps_per_epoch
        if (
            share == 1
            and epoch
            and epoch <= min(self.steps, self.wanted_steps)
            and self.steps < self.most_steps
        ):
            self.take_turn(-self.steps % epoch, deadline)

    def take_turn(self, steps: int, deadline: float) -> None:
        used, start = self.trial.processor_seconds(), time.monotonic()
        if steps:
            self.turns.append(self.trial.turn(steps, deadline))
        self.seconds += time.monotonic() - start
        self.processor_seconds += self.trial.processor_seconds() - used


def diagnose(job: Job, deadline: float, log: Callable[[str], None]) -> Diagnosis:
    jobs = job.variants()
    variants: dict[str, _Variant] = {}
    with contextlib.closing(TrialRunner(list(jobs.values()))) as runner:
        try:
            with contextlib.ExitStack() as stack:
                variants = _open(runner, jobs, deadline, stack)
                _take_rounds(variants, runner.whole_runs, deadline, log)
                variants["train"].trial.observed()  # this refuses an invalid run
        except OutOfTime as late:
            runner.check_hang(late)
    if missing := [jobs[name].name for name in jobs if not (name in variants and variants[name].turns)]:
        raise RunError(f"time ran out before {', '.join(missing)} took one turn; raise --max-seconds")
    readings = {
        name: Reading(
            variant.whole,
            variant.trial.info,
            None if runner.whole_runs else variant.processor_seconds / variant.seconds,
        )
        for name, variant in variants.items()
    }
    diagnosis, train = job.advise(readings), variants["train"]
    covered = coverage_of(train.trial.info, train.turns[0].steps if runner.whole_runs else train.steps)
    return diagnosis.model_copy(
        update={"coverage": covered, "notes": [*diagnosis.notes, *coverage_notes(covered)]}
    )


def _open(
    runner: TrialRunner, jobs: Mapping[str, Job], deadline: float, stack: contextlib.ExitStack
) -> dict[str, _Variant]:
    trials = stack.enter_context(runner.open(list(jobs.values()), deadline))
    sizes = set(filter(None, (trial.info.micro_batches_per_pass for trial in trials)))
    if len(sizes) > 1:  # the trial that started second saw less free memory
        stack.close()
        infos = [replace(trial.info, micro_batches_per_pass=min(sizes)) for trial in trials]
        pinned = [job.assuming(info) for job, info in zip(jobs.values(), infos)]
        trials = stack.enter_context(runner.open(pinned, deadline))
    seconds = _PLANNED_SHARE * (deadline - time.monotonic()) / len(trials)
    variants = {}
    for (name, job), trial in zip(jobs.items(), trials):
        wanted = steps_to_cover(trial.info, seconds / trial.step_seconds)
        if not trial.info.run_steps:  # one epoch stands for a run of unknown length
            wanted = min(wanted, trial.info.steps_per_epoch or 1)
        variants[name] = _Variant(trial, wanted, job.most_steps() or math.inf)
    return variants


def _take_rounds(
    variants: Mapping[str, _Variant], whole_runs: bool, deadline: float, log: Callable[[str], None]
) -> None:
    count = _WHOLE_RUN_ROUNDS if whole_runs else _ROUNDS
    seconds = (deadline - time.monotonic()) / (len(variants) * count)
    for number in range(count):
        for variant in list(variants.values())[:: -1 if number % 2 else 1]:
            try:
                if whole_runs:
                    variant.take_turn(1, deadline)
                else:
                    variant.advance((number + 1) / count, seconds, deadline)
            except JobEnded as ended:
                if not variant.turns:
                    raise ended.error from None
                variant.most_steps = 0
        log(", ".join(f"{variant.trial.name} {variant.whole.rate:,.1f}/s" for variant in variants.values()))
