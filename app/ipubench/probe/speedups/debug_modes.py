"""Pause the profilers and checks that a script has left on."""

from __future__ import annotations

import contextlib
import cProfile
import sys
import tracemalloc
from typing import Iterator

import torch

from .hooks import at_first_pass
from .proposal import Change, Proposal, Surveyed

FIX = "Switch it off, or have it on for a few steps only."
_undo = contextlib.ExitStack()


def applies() -> str | None:
    modes = {
        "torch's profiler": torch.autograd._profiler_enabled(),
        "cProfile": isinstance(sys.getprofile(), cProfile.Profile),
        "tracemalloc": tracemalloc.is_tracing(),
        "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    }
    return ", ".join(name for name, is_on in modes.items() if is_on) or None


def enable() -> None:
    if torch.autograd._profiler_enabled():
        torch.autograd._enable_record_function(False)
        _undo.callback(torch.autograd._enable_record_function, True)
    if isinstance(profile := sys.getprofile(), cProfile.Profile):
        profile.disable()
        _undo.callback(profile.enable)
    if tracemalloc.is_tracing():
        _undo.callback(tracemalloc.start, tracemalloc.get_traceback_limit())
        tracemalloc.stop()
    if torch.are_deterministic_algorithms_enabled():
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        _undo.callback(torch.use_deterministic_algorithms, True, warn_only=warns)
        torch.use_deterministic_algorithms(False)


def disable() -> None:
    _undo.close()


def install(_: bool) -> None:
    at_first_pass(lambda _: enable())


def propose(job: Surveyed) -> Iterator[Proposal]:
    """The script probably reads the profile later, so its author must take it out."""
    if where := job.suspicion("debug_modes"):
        yield Proposal(0.5, [Change("debug_modes", False, f"{where}: {FIX}", risk="arithmetic")])
