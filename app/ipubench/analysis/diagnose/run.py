"""Measure the loader alone, the model alone and both together, in turns."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field, replace
from typing import Callable, Sequence

from ipubench.analysis.comparison import coverage_notes, coverage_of
from ipubench.analysis.diagnose.advice import Measurements, advise
from ipubench.analysis.records import Diagnosis
from ipubench.backends.registry import all_backends, choose_backend, loader_name
from ipubench.config import Config
from ipubench.errors import RunError
from ipubench.host.cores import cores_per_rank
from ipubench.jobs.trial import OutOfTime, Trial, TrialSpec, Turn, total
from ipubench.planning.prefetch import prefetch
from ipubench.trials.coverage import steps_to_cover, with_untimed_stalls
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import steps_for

_TURN_SECONDS = 0.8
_ROUNDS, _WHOLE_RUN_ROUNDS = 6, 2
_PLANNED_SHARE = 0.6
"""The share of the time that is planned for steps; the rest is for the stalls that they may meet."""
_WHOLE_RUN_STEPS = 10


@dataclass
class _Measured:
    """One trial's turns, and the wall time and processor time that they took."""

    trial: Trial
    wanted_steps: int
    turns: list[Turn] = field(default_factory=list)
    seconds: float = 0.0
    processor_seconds: float = 0.0

    @property
    def steps(self) -> int:
        return sum(turn.steps for turn in self.turns)

    @property
    def rate(self) -> float:
        return total(with_untimed_stalls(self.turns)).rate

    def advance(self, share: float, seconds: float, deadline: float) -> None:
        """Take turns until that share of the wanted steps is done, or for about `seconds` at most."""
        trial, start = self.trial, time.monotonic()
        while True:
            self.take_turn(steps_for([trial], _TURN_SECONDS), deadline)
            taken = time.monotonic() - start
            if taken > seconds or (taken > _TURN_SECONDS / 2 and self.steps >= share * self.wanted_steps):
                break
        # End on a whole number of epochs, so that their starts count in the right proportion.
        epoch = trial.info.steps_per_epoch
        if share == 1 and epoch and epoch <= min(self.steps, self.wanted_steps) and self.steps % epoch:
            self.take_turn(-self.steps % epoch, deadline)

    def take_turn(self, steps: int, deadline: float) -> None:
        used, start = self.trial.processor_seconds(), time.monotonic()
        self.turns.append(self.trial.turn(steps, deadline))
        self.seconds += time.monotonic() - start
        self.processor_seconds += self.trial.processor_seconds() - used


def diagnose(
    spec: TrialSpec, config: Config, race: bool, deadline: float, log: Callable[[str], None]
) -> Diagnosis:
    backend, _ = choose_backend(config.benchmark.backend, config.ipu_options)
    loader = loader_name(config.benchmark.loader, backend)
    rivals = [name for name in _available_loaders() if name != loader] if race else []
    specs = [_variant(spec, config, mode, mode, loader) for mode in ("train", "device", "loader")]
    specs += [_variant(spec, config, f"{name} loader", "loader", name) for name in rivals]
    with contextlib.closing(TrialRunner(specs)) as runner:
        measured = _measure(runner, specs, deadline, log)
    if missing := [one.name for one in specs if one.name not in measured]:
        raise RunError(f"time ran out before {', '.join(missing)} took one turn; raise --max-seconds")
    rates = {name: one.rate for name, one in measured.items()}
    raced = {name: rates.pop(f"{name} loader") for name in rivals}
    busy = {name: measured[name].processor_seconds / measured[name].seconds for name in rates}
    loaders, cores = {loader: rates["loader"], **raced}, cores_per_rank(spec.instances)
    found = advise(
        Measurements(config, backend, loader, rates, {} if runner.whole_runs else busy, cores, loaders)
    )
    train = measured["train"]
    covered = coverage_of(train.trial.info, train.turns[0].steps if runner.whole_runs else train.steps)
    return found.model_copy(update={"coverage": covered, "notes": [*found.notes, *coverage_notes(covered)]})


def _measure(
    runner: TrialRunner, specs: Sequence[TrialSpec], deadline: float, log: Callable[[str], None]
) -> dict[str, _Measured]:
    """The trials that took a turn before the deadline, by name."""
    measured: list[_Measured] = []
    with contextlib.suppress(OutOfTime), contextlib.ExitStack() as stack:
        trials = stack.enter_context(runner.open(specs, deadline))
        sizes = set(filter(None, (trial.info.micro_batches_per_pass for trial in trials)))
        if len(sizes) > 1:  # the trial that started second saw less free memory
            stack.close()
            pinned = {"benchmark.micro_batches_per_pass": min(sizes)}
            specs = [replace(spec, overrides={**spec.overrides, **pinned}) for spec in specs]
            trials = stack.enter_context(runner.open(specs, deadline))
        each = (deadline - time.monotonic()) / len(trials)
        measured = [
            _Measured(trial, steps_to_cover(trial.info, _PLANNED_SHARE * each / trial.step_seconds))
            for trial in trials
        ]
        count = _WHOLE_RUN_ROUNDS if runner.whole_runs else _ROUNDS
        for number in range(count):
            for one in measured[:: -1 if number % 2 else 1]:
                if runner.whole_runs:
                    one.take_turn(1, deadline)
                else:
                    one.advance((number + 1) / count, each / count, deadline)
            log(", ".join(f"{one.trial.name} {one.rate:,.1f}/s" for one in measured))
    return {one.trial.name: one for one in measured if one.turns}


def _variant(spec: TrialSpec, config: Config, name: str, mode: str, loader: str) -> TrialSpec:
    # A whole run of the loader alone must be far longer than what it has prefetched when the clock starts.
    prefetched = prefetch(config.train_iterator, loader).batches if mode == "loader" else 0
    steps = max(config.benchmark.steps or _WHOLE_RUN_STEPS, 10 * prefetched)
    settings = {"benchmark.mode": mode, "benchmark.loader": loader}
    return replace(spec, name=name, overrides={**spec.overrides, **settings}, whole_run_steps=steps)


def _available_loaders() -> list[str]:
    own = [backend.default_loader for backend in all_backends() if backend.is_installed()]
    return list(dict.fromkeys(["native", "torch", *own]))
