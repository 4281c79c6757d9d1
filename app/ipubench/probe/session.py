"""The probe's end of the conversation in messages.py, in a process of the user's script."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import platform
import resource
import sys
import time
import traceback
from multiprocessing.connection import Client, Connection
from types import ModuleType
from typing import Any

import torch

from .costs import Profiler
from .functions import FunctionProfiler
from .loader_hooks import LoaderHooks, time_fetches
from .messages import Answer, Introduction, Progress, Refusal, StepRecord, receive, send
from .model_hooks import ModelHooks
from .operators import OperatorProfiler
from .poptorch_hooks import watch_poptorch
from .settings import Settings
from .spans import Span
from .step_finder import StepFinder, parameters_of
from .stop import Stop
from .timeline import Timeline
from .torch_internals import changed_internal

_PROGRESS_SECONDS = 1.0
_RANK_WORDS = ("RANK", "SIZE", "SLURM_", "POPDIST_", "TORCHELASTIC_RUN_ID", "PMI_", "MP_", "MPIRUN_", "ALPS_")
_LIBRARIES = ("torch", "numpy", "poptorch", "transformers", "accelerate", "lightning", "pytorch_lightning")


class Session:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.timeline = Timeline()
        self.loaders = LoaderHooks(self.timeline, settings)
        self.model = ModelHooks(self.timeline, self.updated)
        self._connection: Connection | None = None
        self._wanted = 1
        self._steps: list[tuple[Any, Any, list[Span]]] = []
        self._start: Any = None
        self._reported = 0.0
        self._profiler: Profiler | None = None
        self._gpu: torch.device | None = None
        self._finder = StepFinder()

    def install(self) -> None:
        if changed := changed_internal():
            reason = f"ipubench cannot observe torch {torch.__version__}, in which {changed} has changed"
            send(
                Client(self._settings.socket, "AF_UNIX"), Refusal(f"{reason}; use another version of either")
            )
            raise Stop
        self.model.install()
        self.loaders.watch_torch()
        if self._settings.is_paired:
            time_fetches(self._settings.fetch_log)
        os.register_at_fork(after_in_child=self._after_fork)
        with contextlib.suppress(OSError):
            open(self._settings.error_file, "a").close()
        sys.excepthook = functools.partial(self._keep_traceback, sys.excepthook)

    def updated(self, optimizer: Any) -> None:
        if not self.timeline.is_on or not self._finder.ends_step(optimizer, self.loaders.has_drawn):
            return
        self.loaders.has_drawn = False
        start, self._start = self._start, self.timeline.mark()
        self._steps.append((start, self._start, self.timeline.take()))
        try:
            if len(self._steps) >= self._wanted:
                if not self._connection:
                    self._connect(optimizer)
                self._answer()
                self._await_steps()
            elif time.monotonic() > self._reported + _PROGRESS_SECONDS:
                self._send(Progress(len(self._steps)))
        except (EOFError, OSError):
            self.timeline.is_on = False
            raise Stop from None

    def _answer(self, ended: bool = False) -> None:
        timeline = self.timeline
        timeline.synchronize()
        profiler, self._profiler = self._profiler, None
        costs = profiler.stop() if profiler else []
        steps = []
        for start, end, spans in self._steps:
            timeline.resolve(spans)
            steps.append(StepRecord(start and timeline.seconds(start), timeline.seconds(end), spans))
        self._steps = []
        answer = Answer(
            steps=steps,
            costs=costs,
            parameters=sum(self._finder.sizes.values()) or None,
            peak_memory_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            * (1 if sys.platform == "darwin" else 1024),
            device_memory_bytes=torch.cuda.max_memory_allocated(self._gpu) if self._gpu else None,
            loaders=self.loaders.loaders,
            draws_in_background=self.loaders.draws_in_background,
            ended=ended,
        )
        self._send(answer)

    def _await_steps(self) -> None:
        assert self._connection
        request = receive(self._connection)
        if request is None:
            raise EOFError
        self._wanted = request.steps
        if request.replay:
            self.loaders.replay(request.replay)
        if request.profile == "functions":
            self._start_profiler(FunctionProfiler())
        elif request.profile == "operators":
            # This is inside the optimizer's step, which an earlier profile may have begun to record. Ending
            # that record under a new profile would write to freed memory.
            profiler = OperatorProfiler(with_modules=not self.model.uses_compile)
            self.timeline.at_next_span = functools.partial(self._start_profiler, profiler)
        self._reported = time.monotonic()
        self._start = self.timeline.restart()

    def _start_profiler(self, profiler: Profiler) -> None:
        self._profiler = profiler
        profiler.start()

    def _connect(self, optimizer: Any) -> None:
        self._connection = Client(self._settings.socket, "AF_UNIX")
        atexit.register(self._at_exit)
        parameters = parameters_of(optimizer)
        devices = [parameter.device for parameter in parameters if parameter.device.type != "cpu"]
        if not devices and torch.cuda.is_initialized() and torch.cuda.max_memory_allocated():
            devices = [torch.device("cuda", torch.cuda.current_device())]  # the optimizer is offloaded
        backend = "ipu" if not hasattr(optimizer, "param_groups") else devices[0].type if devices else "cpu"
        if backend == "cuda":
            self._gpu = devices[0]
            self.timeline.use_gpu(self._gpu)
        dtype = self.model.compute_dtype or (parameters[0].dtype if parameters else None)
        group = torch.distributed
        is_distributed = group.is_available() and group.is_initialized()
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        introduction = Introduction(
            pid=os.getpid(),
            rank=(group.get_rank(), group.get_world_size()) if is_distributed else None,
            variables={
                key: value for key, value in os.environ.items() if any(word in key for word in _RANK_WORDS)
            },
            program=os.path.basename(sys.argv[0]),
            backend=backend,
            device=torch.cuda.get_device_name(self._gpu) if self._gpu else None,
            compute_dtype=str(dtype).rpartition(".")[2].upper() if dtype else None,
            threads=torch.get_num_threads(),
            versions={"python": platform.python_version(), **{k: str(v) for k, v in versions.items() if v}},
        )
        self._send(introduction)

    def _send(self, message: object) -> None:
        assert self._connection
        send(self._connection, message)
        self._reported = time.monotonic()

    def _keep_traceback(self, show: Any, kind: Any, error: BaseException, frames: Any) -> None:
        """A launcher's own report of the failure would push this out of the end of the output."""
        with contextlib.suppress(OSError), open(self._settings.error_file, "a") as file:
            if not file.tell():
                traceback.print_exception(kind, error, frames, file=file)
        show(kind, error, frames)

    def _at_exit(self) -> None:
        if self.timeline.is_on:
            self._profiler = None
            with contextlib.suppress(OSError):
                self._answer(ended=True)

    def _after_fork(self) -> None:
        """A worker must not hold the connection open. Before there is one, the child may be a rank."""
        if self._connection:
            self.timeline.is_on = False
            self._connection.close()


_session: Session | None = None


def attach(module: ModuleType, settings: str | None) -> None:
    """Hook a library that the script has just imported. torch is always the first."""
    global _session
    if module.__name__ == "torch" and settings:
        _session = Session(Settings(**json.loads(settings)))
        _session.install()
    elif _session:
        _session.loaders.watch_subclass(module.DataLoader)
        if module.__name__ == "poptorch":
            watch_poptorch(module, _session.timeline, _session.updated)
