"""Time the user's Python functions with cProfile.

A function is charged for its own code and for the libraries that it calls, but not for the user's other functions.
What runs in torch's layers, autograd and optimizers is left to the operator profile.
"""

from __future__ import annotations

import cProfile
import os
import re
import sysconfig
from collections import defaultdict
from typing import Any

import torch

from .costs import Cost

_TORCH = os.path.dirname(torch.__file__)
_PROBE = os.path.dirname(__file__)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LEFT_TO_OPERATORS = tuple(os.path.join(_TORCH, part) for part in ("nn/modules", "autograd", "optim"))


class FunctionProfiler:
    def __init__(self) -> None:
        self._profile = cProfile.Profile()

    def start(self) -> None:
        self._profile.enable()

    def stop(self) -> list[Cost]:
        self._profile.disable()
        entries = self._profile.getstats()
        graph = _CallGraph(entries)
        seconds: dict[Any, float] = defaultdict(float)
        for entry in entries:
            for owner, share in graph.owners(entry.code).items():
                seconds[owner] += share * entry.inlinetime
        return [_cost(code, total) for code, total in seconds.items() if not _is_harness(_file(code))]


class _CallGraph:
    """cProfile records callers but no stacks, so a library function's time is shared out as gprof does it."""

    def __init__(self, entries: list[Any]) -> None:
        self._totals = {entry.code: entry.totaltime for entry in entries}
        self._callers: dict[Any, list[tuple[Any, float]]] = defaultdict(list)
        self._owners: dict[Any, dict[Any, float]] = {}
        for entry in entries:
            for call in entry.calls or ():
                if call.code is not entry.code:
                    self._callers[call.code].append((entry.code, call.totaltime))

    def owners(self, code: Any) -> dict[Any, float]:
        """The functions that are charged for this one's own time, with their shares."""
        if code in self._owners:
            return self._owners[code]
        file = _file(code)
        self._owners[code] = {}  # ends a recursion
        if file.startswith((_PROBE, *_LEFT_TO_OPERATORS)):
            return {}
        shares: dict[Any, float] = defaultdict(float)
        # A module's `forward`, such as a transform's, stands for itself: its callers cannot be told apart.
        callers = [
            (caller, seconds)
            for caller, seconds in self._callers[code]
            if not (file and _file(caller).startswith(_PROBE))
            and not (
                getattr(code, "co_name", "") == "forward" and _file(caller).startswith(_LEFT_TO_OPERATORS)
            )
        ]
        whole = max(self._totals[code], sum(seconds for _, seconds in callers), 1e-12)
        for caller, seconds in () if _is_users(file) else callers:
            for owner, share in self.owners(caller).items():
                shares[owner] += share * seconds / whole
        # The loop that was already running when the profile began is not among the callers.
        uncalled = 1.0 if _is_users(file) else 1 - sum(seconds for _, seconds in callers) / whole
        if uncalled > 1e-3:
            shares[code] += uncalled
        self._owners[code] = shares
        return shares


def _file(code: Any) -> str:
    """Empty for a built-in function, which cProfile gives as text."""
    return str(getattr(code, "co_filename", ""))


def _is_harness(file: str) -> bool:
    """What a loader's iterator or ipubench's own loop waits for is already shown as a phase."""
    in_ipubench = re.search(r"/ipubench/(loader|jobs|results|backends|execution|measure|trials)/", file)
    return bool(in_ipubench) or file.endswith("torch/utils/data/dataloader.py")


def _is_users(file: str) -> bool:
    if "/ipubench/workloads/" in file:  # the bundled datasets and models stand where a user's would
        return True
    return bool(file) and not file.startswith(("<", _STANDARD_LIBRARY)) and "-packages" + os.sep not in file


def _cost(code: Any, seconds: float) -> Cost:
    if isinstance(code, str):
        return Cost("function", re.sub(r"^<built-in method (.*)>$", r"\1", code), seconds)
    file = os.path.abspath(code.co_filename)
    if "-packages" + os.sep in file:
        file = file.rpartition("-packages" + os.sep)[2]
    elif _is_users(file):
        file = min(file, os.path.relpath(file), key=len)
    return Cost("function", getattr(code, "co_qualname", code.co_name), seconds, file, code.co_firstlineno)
