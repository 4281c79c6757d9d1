"""Time operators and modules with torch's profiler."""

from __future__ import annotations

import gc
import re
import threading
from collections import defaultdict
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .costs import Cost, CostKind

_MODULE = "module "
_BACKWARD = "autograd::engine::evaluate_function"
_GPU_RUNTIME = re.compile(r"^(cu|cuda|hip)[A-Z]|^(Activity|Command) Buffer|^Buffer Flush| Loading$")
"""In these the host launches kernels or waits for them, and the kernels' time is already their operators'."""
_NOT_OPERATORS = (
    _MODULE,
    "autograd::engine",
    "Optimizer.",
    "enumerate(",
    "step",
    "wait for loader",
    "ipubench",
    "[",
)


class OperatorProfiler:
    """A module is charged for its forward and backward pass, without its submodules."""

    def __init__(self, with_modules: bool, model: torch.nn.Module | None = None) -> None:
        """Hooks would make a compiled model compile again, so it is profiled without modules."""
        self._model = model
        self.profile = torch.profiler.profile()
        self._with_modules = with_modules
        self._paths: dict[int, str] = {}
        self._handles: list[Any] = []
        self._open: list[tuple[int, Any]] = []

    def start(self) -> None:
        modules = _live_modules() if self._with_modules else []
        if modules and not any(map(_is_compiled, modules)):
            self._paths = _paths_of(list(self._model.modules()) if self._model is not None else modules)
            self._handles = [
                register_module_forward_pre_hook(self._enter),
                register_module_forward_hook(self._leave),
            ]
        self.profile.start()
        # By this event, a later run knows that it may replace the trace.
        with torch.profiler.record_function("ipubench"):
            pass

    def stop(self) -> list[Cost]:
        for handle in self._handles:
            handle.remove()
        while self._open:
            self._open.pop()[1].__exit__(None, None, None)
        self.profile.stop()
        events = [
            event
            for event in self.profile.events()
            if event.device_type.name == "CPU" and not _GPU_RUNTIME.search(event.name)
        ]
        seconds: dict[tuple[CostKind, str], float] = defaultdict(float)
        owners: dict[int, str | None] = {}
        makers: dict[int, str | None] = {}
        for event in sorted(events, key=lambda event: (event.time_range.start, -event.time_range.end)):
            owner = owners.get(id(event.cpu_parent))
            if event.name.startswith(_MODULE):
                owner = event.name[len(_MODULE) :]
            elif event.name.startswith(_BACKWARD):
                owner = makers.get(event.sequence_nr)
            elif event.sequence_nr >= 0 and not event.fwd_thread:
                # Of the forward operators with this number, the last one made the backward node.
                makers[event.sequence_nr] = owner
            owners[id(event)] = owner
            if owner:
                seconds["module", owner] += _own_seconds(event)
            if not event.name.startswith(_NOT_OPERATORS):
                seconds["operator", event.name] += _own_seconds(event)
        return [Cost(kind, name, total) for (kind, name), total in seconds.items()]

    def _enter(self, module: torch.nn.Module, _inputs: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            span = torch.profiler.record_function(
                _MODULE + self._paths.get(id(module), type(module).__name__)
            )
            self._open.append((id(module), span.__enter__()))

    def _leave(self, module: torch.nn.Module, _inputs: Any, _output: Any) -> None:
        if self._open and self._open[-1][0] == id(module):
            self._open.pop()[1].__exit__(None, None, None)


def _own_seconds(event: Any) -> float:
    """The host and a GPU work side by side, so the longer of their times counts."""
    on_device = sum(kernel.duration for kernel in event.kernels)
    return float(max(event.self_cpu_time_total, on_device)) / 1e6


def _live_modules() -> list[torch.nn.Module]:
    """The garbage collector finds even a root that is never called, such as a LightningModule."""
    return [
        thing
        for thing in gc.get_objects()
        if issubclass(type(thing), torch.nn.Module) and "_modules" in vars(thing)
    ]


def _is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def _paths_of(modules: list[torch.nn.Module]) -> dict[int, str]:
    """Each module's path, as in `named_modules`. Outside the largest model it starts with a class name."""
    children = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in children]
    roots.sort(key=lambda root: -sum(weight.numel() for weight in root.parameters() if weight.requires_grad))
    paths: dict[int, str] = {}
    for root in roots:
        for path, module in root.named_modules():
            # A bare number, as in an nn.Sequential, would say nothing.
            name = (
                path
                if root is roots[0] and path[:1].isidentifier()
                else f"{type(root).__name__}.{path}".rstrip(".")
            )
            paths.setdefault(id(module), name)
    return paths
