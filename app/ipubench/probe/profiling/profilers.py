"""Survey some steps for what slows them, or run them with one of the speed-ups switched on."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import re
import sys
import time
from typing import Any, Callable

import torch

from ..device import DeviceClock, is_waiting
from ..facts import Site
from ..hooks import timeline
from ..patching import around
from ..speedups import anomaly_detection, debug_modes, flush_denormals, freeze_gc, modules, named
from ..speedups.calls import StepCalls
from ..speedups.loading import persistent_workers
from .costs import Cost, Profiler
from .counters import compilations
from .findings import Place, Speedup, Survey
from .operators import OperatorProfiler
from .places import function_place, stack_of, users_statement
from .sampler import FunctionProfiler, PhaseSampler

_MOMENTARY = (anomaly_detection, debug_modes)
"""A script may have these on for only a part of each step."""
_LONGEST_REASON = 200
_origins: dict[Any, Place] = {}


def note_origins() -> None:
    """From now on, remember which line of the user's switches each debug mode on."""

    def switch(speedup: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args and args[0]:
            _origins.setdefault(speedup, users_statement(stack_of(sys._getframe())))
        return original(*args, **kwargs)

    for speedup, owner, name in (
        (anomaly_detection, torch, "set_anomaly_enabled"),
        (debug_modes, torch.autograd.profiler, "_enable_profiler"),
    ):
        if hasattr(owner, name):
            around(owner, name, functools.partial(switch, speedup))


def anomaly_detection_site() -> Site | None:
    place = _origins.get(anomaly_detection)
    return Site(os.path.realpath(place.file), place.line) if place and place.file else None


class Surveyor:
    def __init__(self, clock: DeviceClock) -> None:
        self.survey = Survey(threads=torch.get_num_threads(), is_asynchronous=clock.is_asynchronous)
        self._clock, self._sampler = clock, PhaseSampler(self._look)
        self._applying: dict[Any, str] = {}
        self._uses_autocast = False
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        self._compilations, self._reasons = compilations(), _recompile_reasons()
        self._undo.enter_context(self._clock.reporting_waits(self._note_wait))
        self._start, self._kernel_start = time.perf_counter(), os.times().system
        self._waited = _core_wait_seconds()
        self._sampler.start()

    def stop(self) -> list[Cost]:
        survey = self.survey
        survey.seconds = time.perf_counter() - self._start
        survey.kernel_seconds = os.times().system - self._kernel_start
        survey.core_wait_seconds = _core_wait_seconds() - self._waited
        survey.times = self._sampler.stop()
        self._undo.close()
        self._look((*_MOMENTARY, flush_denormals, freeze_gc, persistent_workers))
        survey.speedups = [
            Speedup(
                module.__name__.rpartition(".")[2], _origins.get(module, Place("")).label or what, module.FIX
            )
            for module, what in self._applying.items()
        ]
        survey.compilations = compilations() - self._compilations
        for code, reasons in _recompile_reasons().items():
            if len(reasons) > len(self._reasons.get(code, ())):
                # Newer versions of torch put the number of the graph first, and the source line last.
                reason = re.sub(r"^\d+/\d+: |\s+#.*", "", str(reasons[-1]).strip().splitlines()[0])
                survey.recompiled, survey.recompile_reason = function_place(code), reason[:_LONGEST_REASON]
        uses = {
            "mixed precision": self._uses_autocast,
            "torch.compile": compilations(),
            "fused=True": _is_fused(),
        }
        survey.in_use = [name for name, is_used in uses.items() if is_used]
        return []

    def _look(self, speedups: Any = _MOMENTARY) -> None:
        self._uses_autocast |= torch._C._is_any_autocast_enabled()
        for module in speedups:
            if what := module.applies():
                self._applying[module] = what

    def _note_wait(self) -> None:
        stack = stack_of(sys._getframe())
        is_probes = any(code.co_filename == timeline.__file__ or is_waiting(code) for code, _ in stack)
        if not is_probes and (place := users_statement(stack)).file:
            self.survey.device_waits.append(place)


class Spotter(Surveyor):
    """Has each speed-up look among the calls of some steps. Compiled code would be compiled again for that."""

    def start(self) -> None:
        self._step = StepCalls()
        if not compilations():
            self._undo.enter_context(self._step)

    def stop(self) -> list[Cost]:
        self._undo.close()
        self._step.is_on = False
        for module in modules():
            with contextlib.suppress(RuntimeError, OSError):  # as when memory is too short for an experiment
                if hasattr(module, "spot") and (found := module.spot(self._step)):
                    self.survey.speedups.append(found)
        self._step.calls.clear()
        return []


class Switch:
    """Has a speed-up on from `start` to `stop`. `words` are its name and any numbers that it takes."""

    def __init__(self, words: str) -> None:
        name, *numbers = words.split()
        self._module, self._numbers = named(name), numbers

    def start(self) -> None:
        self._module.enable(*map(int, self._numbers))

    def stop(self) -> list[Cost]:
        self._module.disable()
        return []


def profiler_named(name: str, clock: DeviceClock, model: torch.nn.Module | None = None) -> Profiler:
    if name.startswith("with "):
        return Switch(name[len("with ") :])
    if name == "operators":
        return OperatorProfiler(True, model)
    if name == "spot":
        return Spotter(clock)
    return Surveyor(clock) if name == "survey" else FunctionProfiler()


def _core_wait_seconds() -> float:
    with contextlib.suppress(OSError), open("/proc/self/schedstat") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0


def _recompile_reasons() -> dict[Any, list[Any]]:
    failures = getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})
    return {code: list(reasons) for code, reasons in failures.items()}


@functools.lru_cache(maxsize=None)
def _is_fused() -> bool:
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
    return any(vars(optimizer).get("defaults", {}).get("fused") for optimizer in optimizers)
