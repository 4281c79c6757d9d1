"""Learn a script's settings, and which of its lines make its model, its loader and its optimizer."""

from __future__ import annotations

import importlib.util
import inspect
import os
import re
import sys
from pathlib import Path
from types import FrameType
from typing import Any, Iterator, Mapping

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from .. import speedups
from ..facts import LoaderFacts, ModelFacts, ScriptFacts, Site
from ..hooks.timeline import Timeline
from ..memory.limits import fullest_gpu
from ..messages import LoaderInfo
from ..speedups import tf32
from ..speedups.hooks import WRAPPERS, after_init
from ..whole_run.trainers import FRAMEWORKS
from . import script_settings
from .places import PROBE_FOLDER, frames_of, is_users, users_files


class Inspector:
    """It watches the script until its first backward pass, and costs nothing after that."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._is_watching = True
        self._modules: dict[int, tuple[nn.Module, FrameType | None, int]] = {}
        """Each module, with the user's frame that made it and that frame's line then."""
        self._loaders: list[tuple[Any, Site | None]] = []
        self._optimizers: list[tuple[Any, Site | None]] = []
        self._passes: list[tuple[int, list[Site]]] = []
        """For each forward pass with gradients, its place among the spans, and the user's lines that led to it."""
        self._framework: str | None = None
        self._stack: list[Site] = []
        self._model: nn.Module | None = None
        self._model_site: Site | None = None
        self._call: Site | None = None
        self._dataset = 0
        self._config_files: list[str] = []
        self._random_state: list[torch.Tensor] = []
        self._draws_random_numbers = False

    def install(self) -> None:
        after_init(nn.Module, self._note_module)
        after_init(DataLoader, lambda loader: self._note_call(self._loaders, loader))
        after_init(torch.optim.Optimizer, lambda optimizer: self._note_call(self._optimizers, optimizer))
        self._timeline.before_span.append(self._before_span)

    def facts(self, device: str, loaders: Mapping[int, LoaderInfo], anomaly: Site | None) -> ScriptFacts:
        group = torch.distributed
        modules = [name for name in speedups.names() if name in sys.modules]
        if importlib.util.find_spec("ipubench"):
            modules.append("ipubench")
        return ScriptFacts(
            device=device,
            torch_version=tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])),
            ranks=group.get_world_size() if group.is_available() and group.is_initialized() else 1,
            stack=self._stack,
            import_folder=self._import_folder(),
            framework=self._framework,
            model=self._model_facts(self._model) if self._model is not None else None,
            loader=self._loader_facts(loaders),
            unfused_optimizer=self._unfused_optimizer(),
            anomaly_detection=anomaly,
            flags={
                "cudnn.benchmark": torch.backends.cudnn.benchmark,
                "tf32": tf32.is_on(),
            },
            modules=modules,
            flags_of_script=list(script_settings.flags()),
            arguments=sys.argv[1:],
            config_files=self._config_files,
            source_files=[os.path.realpath(file) for file in users_files()],
        )

    def trained(self) -> list[Any]:
        """The model and its optimizers: what a checkpoint holds."""
        return [] if self._model is None else [self._model, *(optimizer for optimizer, _ in self._optimizers)]

    def _note_module(self, module: nn.Module) -> None:
        if self._is_watching:
            frame = next((frame for frame in _callers_of(module) if is_users(frame.f_code.co_filename)), None)
            self._modules[id(module)] = module, frame, frame.f_lineno if frame else 0

    def _note_call(self, made: list[tuple[Any, Site | None]], thing: Any) -> None:
        if self._is_watching:
            frame = next(_callers_of(thing), None)
            is_direct = frame and is_users(frame.f_code.co_filename)
            made.append((thing, _site(frame, type(thing).__name__) if frame and is_direct else None))

    def _before_span(self, kind: str) -> None:
        if not self._is_watching:
            return
        if kind == "forward" and (torch.is_grad_enabled() or self._timeline.predicts):
            if not self._passes:
                self._random_state = _random_state()
            self._passes.append((len(self._timeline.spans), self._users_stack()))
        elif kind in ("backward", "device"):
            self.note_first_step()

    def note_first_step(self) -> None:
        """A script that only predicts has no backward pass, so this is also called at the end of its step."""
        if not self._is_watching:
            return
        self._is_watching = False
        spans = self._timeline.spans
        self._stack, self._config_files = self._users_stack(), list(script_settings.config_files)
        self._dataset = next((span.dataset for span in reversed(spans) if span.kind == "batch"), 0)
        self._draws_random_numbers = not all(map(torch.equal, self._random_state, _random_state()))
        for at, stack in self._passes:
            model = self._modules.get(spans[at].model, (None,))[0] if at < len(spans) else None
            while isinstance(model, WRAPPERS):
                model = model.module
            model = getattr(model, "_orig_mod", model)
            if model is not None and any(
                weight.requires_grad or self._timeline.predicts for weight in model.parameters()
            ):
                self._model, self._model_site = model, self._assignment(model)
                self._call = stack[-1] if stack and not self._framework else None
                break
        self._modules.clear()

    def _users_stack(self) -> list[Site]:
        """The callbacks that a framework's loop calls are left out."""
        sites = []
        for frame in frames_of(sys._getframe()):
            file = frame.f_code.co_filename
            if framework := next((name for name, path in FRAMEWORKS.items() if path.search(file)), None):
                self._framework = framework
                break
            if is_users(file):
                sites.append(_site(frame))
        return sites

    def _assignment(self, model: nn.Module) -> Site | None:
        """The site's name lists every variable of the frame that now holds the model, or a wrapper of it."""
        _, frame, line = self._modules.get(id(model), (None, None, 0))
        if frame is None:
            return None
        variables = dict(frame.f_locals)
        owner = getattr(variables.get("self"), "__dict__", {})
        variables.update(
            (f"self.{name}", value) for name, value in {**owner, **owner.get("_modules", {})}.items()
        )
        names = [
            re.escape(name)
            for name, value in variables.items()
            if issubclass(type(value), nn.Module)
            and (value is model or any(value._modules.get(key) is model for key in ("module", "_orig_mod")))
        ]
        return Site(os.path.realpath(frame.f_code.co_filename), line, "|".join(names)) if names else None

    def _model_facts(self, model: nn.Module) -> ModelFacts:
        layers = list(model.modules())
        kernels = [layer.weight for layer in layers if isinstance(layer, nn.Conv2d)]
        # transformers' Conv1D, which GPT-2 uses, is a linear layer.
        linear = [
            layer for layer in layers if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
        ]
        return ModelFacts(
            site=self._model_site,
            call=self._call,
            has_conv2d=bool(kernels),
            is_channels_last=any(not kernel.is_contiguous() for kernel in kernels),
            largest_linear=max(
                (weight.numel() for layer in linear for weight in layer.parameters()), default=0
            ),
            is_float32=all(weight.dtype == torch.float32 for weight in model.parameters()),
            draws_random_numbers=self._draws_random_numbers,
        )

    def _loader_facts(self, loaders: Mapping[int, LoaderInfo]) -> LoaderFacts | None:
        # Accelerate and Lightning make a second loader from the user's.
        made = [pair for pair in self._loaders if id(getattr(pair[0], "dataset", None)) == self._dataset]
        if not made or self._dataset not in loaders:
            return None
        info, loader = loaders[self._dataset], made[-1][0]
        return LoaderFacts(
            site=next((site for _, site in reversed(made) if site), None),
            kind=info.kind,
            workers=info.workers,
            prefetch_factor=info.prefetched // max(info.workers, 1),
            is_persistent=info.persistent_workers,
            pins_memory=loader.pin_memory,
            is_stream=isinstance(loader.dataset, IterableDataset),
            has_own_worker_init=_is_users_function(made[0][0].worker_init_fn),
        )

    def _import_folder(self) -> str:
        """The nearest one above the main file. What the script puts on the path itself comes after its imports."""
        folders = [os.path.realpath(folder) for folder in sys.path]
        above = (str(parent) for site in self._stack[:1] for parent in Path(site.file).parents)
        return next((folder for folder in above if folder in folders), folders[0])

    def _unfused_optimizer(self) -> Site | None:
        for optimizer, site in self._optimizers:
            kind = type(optimizer)
            can_fuse = kind.__module__.startswith("torch.") and "fused" in inspect.signature(kind).parameters
            if can_fuse and not (optimizer.defaults.get("fused") or optimizer.defaults.get("foreach")):
                return site or Site("", 0)
        return None


def _callers_of(thing: Any) -> Iterator[FrameType]:
    """The frames outside its own constructors, and outside their wrappers such as Lightning's and ours."""
    is_inside = True
    for frame in reversed(frames_of(sys._getframe())):
        code = frame.f_code
        is_own = (
            code.co_name == "__init__"
            and code.co_argcount
            and frame.f_locals.get(code.co_varnames[0]) is thing
        )
        is_wrapper = code.co_filename.startswith(PROBE_FOLDER) or code.co_name == "wrapper"
        is_inside = is_inside and bool(is_own or is_wrapper)
        if not is_inside:
            yield frame


def _is_users_function(function: Any) -> bool:
    """Frameworks give each worker a seed of its own, and do nothing else."""
    module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))
    return function is not None and is_users(getattr(module, "__file__", None) or "script")


def _site(frame: FrameType, name: str = "") -> Site:
    return Site(os.path.realpath(frame.f_code.co_filename), frame.f_lineno, name)


def _random_state() -> list[torch.Tensor]:
    gpus = [fullest_gpu()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
