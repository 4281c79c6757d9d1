"""What holds a job back: the loader alone, the device alone and both together, measured in turns."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field, replace
from typing import Callable, Sequence

from ipubench.analysis.diagnose.advice import Measurements, advise
from ipubench.analysis.records import Diagnosis
from ipubench.backends.ipu.sdk import import_poptorch
from ipubench.backends.registry import choose_backend, loader_name
from ipubench.config import Config
from ipubench.errors import InputError, RunError
from ipubench.host.cores import cores_per_rank
from ipubench.planning.prefetch import prefetch
from ipubench.trials.client import OutOfTime, TrialSpec, Turn, total
from ipubench.trials.pairs import Trial, TrialRunner, steps_for

_TURN_SECONDS = 0.8
_ROUNDS = 6
_WHOLE_RUN_STEPS = 10


@dataclass
class _Usage:
    turns: list[Turn] = field(default_factory=list)
    seconds: float = 0.0
    processor_seconds: float = 0.0


def diagnose(
    spec: TrialSpec, config: Config, race: bool, deadline: float, log: Callable[[str], None]
) -> Diagnosis:
    backend, _ = choose_backend(config)
    loader = loader_name(config, backend)
    rivals = [name for name in _available_loaders() if name != loader] if race else []
    specs = [_variant(spec, config, mode, mode, loader) for mode in ("train", "device", "loader")]
    specs += [_variant(spec, config, f"{name} loader", "loader", name) for name in rivals]
    usage = {one.name: _Usage() for one in specs}
    runner = TrialRunner(specs)
    with contextlib.suppress(OutOfTime), runner.open(specs, deadline) as trials:
        for number in range(2 if runner.whole_runs else _ROUNDS):
            _round(trials[:: -1 if number % 2 else 1], usage, deadline)
            log(", ".join(f"{name} {used.turns[-1].rate:,.1f}/s" for name, used in usage.items()))
    if unmeasured := [name for name, used in usage.items() if not used.turns]:
        raise RunError(f"time ran out before {', '.join(unmeasured)} took one turn; raise --max-seconds")
    rates = {name: total(used.turns).rate for name, used in usage.items()}
    raced = {name: rates.pop(f"{name} loader") for name in rivals}
    busy = {
        name: usage[name].processor_seconds / usage[name].seconds for name in rates if not runner.whole_runs
    }
    loaders = {loader: rates["loader"], **raced}
    return advise(Measurements(config, backend, loader, rates, busy, cores_per_rank(spec.instances), loaders))


def _round(trials: Sequence[Trial], usage: dict[str, _Usage], deadline: float) -> None:
    for trial in trials:
        used, before, start = usage[trial.spec.name], trial.processor_seconds(), time.monotonic()
        used.turns.append(trial.turn(steps_for([trial], _TURN_SECONDS), deadline))
        used.seconds += time.monotonic() - start
        used.processor_seconds += trial.processor_seconds() - before


def _variant(spec: TrialSpec, config: Config, name: str, mode: str, loader: str) -> TrialSpec:
    # Only whole runs have a length. It must dwarf what the loader can have ready when the clock starts.
    steps = max(
        config.benchmark.steps or _WHOLE_RUN_STEPS,
        10 * prefetch(config.train_iterator, loader).batches * (mode == "loader"),
    )
    settings = {"benchmark.mode": mode, "benchmark.loader": loader, "benchmark.steps": steps}
    return replace(spec, name=name, overrides={**spec.overrides, **settings})


def _available_loaders() -> list[str]:
    try:
        import_poptorch()
    except InputError:
        return ["native", "torch"]
    return ["native", "torch", "poptorch"]
