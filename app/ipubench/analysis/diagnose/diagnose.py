"""What holds a job back: the loader alone, the device alone and both together, measured in turns."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field, replace
from typing import Callable, Sequence

from ipubench.analysis.diagnose.advice import Findings, advise
from ipubench.analysis.records import Diagnosis
from ipubench.backends.choose import choose_backend
from ipubench.backends.ipu.sdk import import_poptorch
from ipubench.config import Config
from ipubench.errors import InputError, RunError
from ipubench.host.cores import cores_per_rank
from ipubench.planning.plan import loader_name, prefetch
from ipubench.trials.client import OutOfTime, Spec, Turn, total
from ipubench.trials.pairs import Arena, Trial, steps_for

_TURN_SECONDS = 0.8
_ROUNDS = 6
_WHOLE_RUN_STEPS = 10


@dataclass
class _Log:
    turns: list[Turn] = field(default_factory=list)
    seconds: float = 0.0
    processor_seconds: float = 0.0


def diagnose(
    spec: Spec, config: Config, race: bool, deadline: float, tell: Callable[[str], None]
) -> Diagnosis:
    backend, _ = choose_backend(config.replace({"benchmark.mode": "train"}))
    loader = loader_name(config, backend)
    rivals = [name for name in _available_loaders() if name != loader] if race else []
    specs = [_variant(spec, config, mode, mode, loader) for mode in ("train", "device", "loader")]
    specs += [_variant(spec, config, f"{name} loader", "loader", name) for name in rivals]
    logs = {one.name: _Log() for one in specs}
    arena = Arena(specs)
    with contextlib.suppress(OutOfTime), arena.open(specs, deadline) as trials:
        for number in range(2 if arena.whole_runs else _ROUNDS):
            _round(trials[:: -1 if number % 2 else 1], logs, deadline)
            tell(", ".join(f"{name} {log.turns[-1].rate:,.1f}/s" for name, log in logs.items()))
    if unmeasured := [name for name, log in logs.items() if not log.turns]:
        raise RunError(f"time ran out before {', '.join(unmeasured)} took one turn; raise --max-seconds")
    rates = {name: total(log.turns).rate for name, log in logs.items()}
    raced = {name: rates.pop(f"{name} loader") for name in rivals}
    busy = {name: logs[name].processor_seconds / logs[name].seconds for name in rates if not arena.whole_runs}
    loaders = {loader: rates["loader"], **raced}
    return advise(Findings(config, backend, loader, rates, busy, cores_per_rank(spec.instances), loaders))


def _round(trials: Sequence[Trial], logs: dict[str, _Log], deadline: float) -> None:
    for trial in trials:
        log, used, start = logs[trial.spec.name], trial.processor_seconds(), time.monotonic()
        log.turns.append(trial.turn(steps_for([trial], _TURN_SECONDS), deadline))
        log.seconds += time.monotonic() - start
        log.processor_seconds += trial.processor_seconds() - used


def _variant(spec: Spec, config: Config, name: str, mode: str, loader: str) -> Spec:
    # Only whole runs have a length. It must dwarf what the loader can have ready when the clock starts.
    steps = max(
        config.benchmark.steps or _WHOLE_RUN_STEPS, 10 * prefetch(config, loader).batches * (mode == "loader")
    )
    settings = {"benchmark.mode": mode, "benchmark.loader": loader, "benchmark.steps": steps}
    return replace(spec, name=name, overrides={**spec.overrides, **settings})


def _available_loaders() -> list[str]:
    try:
        import_poptorch()
    except InputError:
        return ["native", "torch"]
    return ["native", "torch", "poptorch"]
