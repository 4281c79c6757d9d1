"""The probe's end of the conversation in messages.py, in a process of the user's script."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import json
import math
import os
import platform
import resource
import sys
import threading
import time
from dataclasses import replace
from multiprocessing.connection import Client
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from .allocator import has_own_allocator, keep_freed_memory
from .device import Mark, clock_in_use, keep_peaks_across_resets
from .facts import Seeding
from .hooks.fetches import time_fetches
from .hooks.loader import LoaderHooks
from .hooks.model import ModelHooks
from .hooks.poptorch_model import watch_poptorch
from .hooks.prediction import TaskFinder
from .hooks.ranks import RankHooks
from .hooks.step_finder import StepFinder
from .hooks.timeline import Timeline
from .hooks.torch_internals import changed_internal
from .memory.limits import is_out_of_memory
from .messages import Answer, Introduction, MatmulPeak, Progress, StepRecord, receive, send
from .patching import around
from .profiling.costs import Profiler
from .profiling.counters import Counters
from .profiling.flops import FlopCounter
from .profiling.inspector import Inspector
from .profiling.matmul import measure_peak, tf32_flags
from .profiling.operators import OperatorProfiler
from .profiling.places import stack_of
from .profiling.profilers import Surveyor, anomaly_detection_site, note_origins, profiler_named
from .ranks.meeting import after_process_group, has_process_group, meet
from .seeding import isolate_native_loader, seed_script
from .settings import Settings
from .spans import LOADER_KINDS
from .speedups import install_in_script
from .stop import STATUS, Stop, refuse
from .uncaught import keep_first_uncaught
from .whole_run import checkpoints, monitor, status
from .whole_run.outbox import Outbox
from .whole_run.rehearsal import Rehearsal

if TYPE_CHECKING:
    from .memory.tracker import MemoryTracker

_PROGRESS_SECONDS = 1.0
_FOLLOWING_SECONDS = 2.0
"""Between two answers in a real run. Each waits once for a GPU."""
_NOT_THE_MODEL = (*LOADER_KINDS, "optimizer")
_RANK_WORDS = ("RANK", "SIZE", "SLURM_", "POPDIST_", "TORCHELASTIC_RUN_ID", "PMI_", "MP_", "MPIRUN_", "ALPS_")
_LIBRARIES = ("torch", "numpy", "poptorch", "transformers", "accelerate", "lightning", "pytorch_lightning")


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.timeline = Timeline()
        self.finder = StepFinder(self.timeline, self._step_ended)
        self.model = ModelHooks(self.timeline, self.finder.updated)
        self.loaders = LoaderHooks(self.timeline, self.model.inputs, settings)
        self._rehearsal = Rehearsal(self.loaders, samples=not settings.memory_limit)
        self._connection: Any = None
        self._wanted: float = 1
        self._steps: list[StepRecord] = []
        """Their times are still marks of the clock."""
        self._start: Mark = None
        self._reported = 0.0
        self._profiler: Profiler | None = None
        self._flop_counter: FlopCounter | None = None
        self._counters: Counters | None = None
        self._keeps_trace = False
        self._has_met = False
        self._inspector = Inspector(self.timeline) if settings.inspects else None
        self.fingerprints: list[int] = []
        self._backend = "cpu"
        self._tracker: MemoryTracker | None = None
        self._looks_at_memory = False

    def install(self) -> None:
        if changed := changed_internal():
            if self.settings.follows:
                return
            reason = f"ipubench cannot observe torch {torch.__version__}, in which {changed} has changed"
            refuse(self.settings, f"{reason}; use another version of either")
        if self.settings.seeding is not None:
            seed_script(Seeding(*self.settings.seeding), self.fingerprints)
        self.model.install()
        self.timeline.before_span.append(self.finder.before_span)
        self.loaders.watch_torch()
        self._rehearsal.install()
        around(torch, "save", self.timeline.time_save)
        tasks = TaskFinder(self.settings, self.timeline, self.model, self.finder)
        keep_peaks_across_resets()
        note_origins()
        if self.settings.is_paired:
            time_fetches(self.settings.fetch_log)
        if self._inspector:
            self._inspector.install()
            around(torch, "save", checkpoints.note_save)
            tasks.before_step = self._inspector.note_first_step
        install_in_script(self.settings.speedups)
        if torch.distributed.is_available():
            after_process_group(self._join_other_ranks)
        os.register_at_fork(after_in_child=self._after_fork)
        keep_first_uncaught(self.settings.error_file, self._explain_if_out_of_memory)
        self.model.keeps_call = not self.settings.follows
        if self.settings.tracks_memory:
            from .memory.tracker import MemoryTracker

            self._tracker = MemoryTracker(self.timeline)
            self._tracker.start()

    def _explain_if_out_of_memory(self, error: BaseException) -> None:
        if is_out_of_memory(error):
            from .memory.exhaustion import explain

            self.timeline.is_on = False
            with open(self.settings.exhaustion_file, "x") as file:
                may_run, model = not self.settings.follows, self.model
                json.dump(explain(error, may_run, model.first_call, model.compute_dtype), file)

    def _join_other_ranks(self) -> None:
        is_one_of_several = has_process_group() and torch.distributed.get_world_size() > 1
        if is_one_of_several and not (self.model.rank_hooks or self._connection):
            self.model.rank_hooks = RankHooks(self.timeline)
        if not (self._has_met or self.settings.follows) and (is_one_of_several or self.settings.tasks > 1):
            self._has_met = True
            meet(self.settings)

    def _step_ended(self, end: Mark, span_count: int) -> None:
        timeline = self.timeline
        if not timeline.is_on:
            return
        is_last = len(self._steps) + 1 >= self._wanted
        is_last |= self.settings.follows and time.monotonic() > self._reported + _FOLLOWING_SECONDS
        if end is None:
            # After the last step, other streams may still be at work.
            end = timeline.clock.synchronize() if is_last else timeline.clock.mark()
        self._steps.append(self._record(end, span_count))
        self._start = end
        timeline.status[status.STEPS] += 1
        timeline.status[status.PEAK_BYTES] = _peak_bytes()
        # In the second step the optimizer's state is there too. After that, a smaller batch is seldom the cure.
        self.model.keeps_call &= timeline.status[status.STEPS] < 2
        self.model.first_call = None
        if self._tracker:
            self._tracker.step_ended()
        try:
            if is_last:
                self._pause()
            elif self.settings.follows:
                self._connection.go_on()
            elif time.monotonic() > self._reported + _PROGRESS_SECONDS:
                self._send(Progress(len(self._steps)))
        except (EOFError, OSError):
            timeline.is_on = False
            if not self.settings.follows:
                raise Stop from None

    def _record(self, end: Mark, span_count: int) -> StepRecord:
        timeline, samples = self.timeline, self._rehearsal.finish()
        if start_up := monitor.start_up:
            monitor.start_up = None
            start_up.stop()
            samples = start_up.take(stack_of(sys._getframe()))
        record = StepRecord(
            self._start, end, timeline.take(span_count), timeline.waits, timeline.saves, samples
        )
        timeline.waits, timeline.saves = [], []
        return record

    def _resolved(self, step: StepRecord) -> StepRecord:
        clock = self.timeline.clock
        self.timeline.resolve([*step.spans, *step.waits, *step.saves])
        return replace(step, start=step.start and clock.seconds(step.start), end=clock.seconds(step.end))

    def _pause(self) -> None:
        """Answer, and wait for the next request. The wait is cut out of the step that may already have begun."""
        timeline = self.timeline
        paused = timeline.clock.synchronize()
        start = timeline.clock.seconds(self._start)
        timeline.resolve(timeline.spans)
        if not self._connection:
            self._connect()
        if self.settings.follows:
            self._wanted = math.inf
            self._answer(outline=self._rehearsal.outline(may_run_code=False))
        else:
            self._answer()
            self._await_steps()
        waited = timeline.clock.restart() - paused
        self._start = start + waited
        for span in timeline.spans:
            span.start, span.end = span.start + waited, span.end + waited

    def _answer(self, **fields: Any) -> None:
        clock = self.timeline.clock
        profiler, self._profiler = self._profiler, None
        costs = profiler.stop() if profiler else []
        if isinstance(profiler, OperatorProfiler) and self._keeps_trace:
            profiler.profile.export_chrome_trace(f"{self.settings.trace_file}.{os.getpid()}")
        counter, self._flop_counter = self._flop_counter, None
        counted = counter.stop() if counter else None
        steps, self._steps = [*map(self._resolved, self._steps)], []
        survey = profiler.survey if isinstance(profiler, Surveyor) else None
        if survey and self._inspector:
            survey.script = self._inspector.facts(
                self._backend, self.loaders.loaders, anomaly_detection_site()
            )
        if self._tracker and self._looks_at_memory and steps:
            self._tracker.leaks.look()
        answer = Answer(
            steps=steps,
            costs=costs,
            parameters=sum(size for size, _, _ in self.finder.weights.values()) or None,
            peak_memory_bytes=_peak_bytes(),
            device_memory_bytes=clock.peak_memory(),
            device_memory_share=clock.memory_share(),
            device_total_bytes=clock.total_memory(),
            loaders=self.loaders.loaders,
            flops=counted.flops if counted else None,
            flops_note=counted.note if counted else None,
            survey=survey,
            counters=self._counters.read() if self._counters else {},
            fingerprints=self.fingerprints,
            other_threads=sum("tqdm" not in type(thread).__module__ for thread in threading.enumerate()) - 1,
            schedule=self._rehearsal.schedule(),
            resumed=profiler.outcome if isinstance(profiler, checkpoints.Resume) else None,
            saved=checkpoints.saved,
            held_back=self._rehearsal.held_back,
            memory=self._tracker.report()._replace(was_compiled=self.model.uses_compile)
            if self._tracker
            else None,
            **fields,
        )
        self._send(answer)
        self.fingerprints.clear()

    def _await_steps(self) -> None:
        while (request := receive(self._connection)) and not request.steps:
            if request.profile == "peak":
                self._answer(peak=self._measure_peak())
            else:
                self._answer(outline=self._rehearsal.outline(may_run_code=True))
        if request is None:
            raise EOFError
        self._wanted = request.steps
        if request.keeps_freed_memory:
            keep_freed_memory()
        if request.replay:
            self.loaders.replay(request.replay)
        self._keeps_trace, self._looks_at_memory = request.profile == "trace", request.profile == "memory"
        if request.profile in ("operators", "trace"):
            # This is inside the optimizer's step, which an earlier profile may have begun to record. Ending
            # that record under a new profile would write to freed memory.
            profiler = OperatorProfiler(with_modules=not self.model.uses_compile)
            self.timeline.at_next_span = functools.partial(self._start_profiler, profiler)
        elif request.profile == "sources":
            self._start_profiler(self.loaders.tracer)
        elif request.profile == "flops":
            self._flop_counter = FlopCounter(
                lambda: self.timeline.innermost not in _NOT_THE_MODEL, uncompile=True
            )
            self._flop_counter.start()
        elif request.profile and request.profile.startswith("reach "):
            _, event, seconds = request.profile.split()
            self._rehearsal.reach(event, float(seconds))
        elif request.profile and request.profile.startswith("resume ") and self._inspector:
            _, own, other, folder = request.profile.split(maxsplit=3)
            self._start_profiler(checkpoints.Resume(self._inspector.trained(), folder, own, other))
        elif request.profile and not self._looks_at_memory:
            self._start_profiler(profiler_named(request.profile, self.timeline.clock))
        self._reported = time.monotonic()

    def _measure_peak(self) -> MatmulPeak | None:
        is_gpu = self.timeline.clock.is_asynchronous
        device = next((device for _, device, _ in self.finder.weights.values() if device.type != "cpu"), None)
        device = device or (torch.empty(0, device="cuda").device if is_gpu else torch.device("cpu"))
        try:
            with torch.autocast(device.type, enabled=False):
                peak = measure_peak(
                    device, self._compute_dtype() or torch.float32, convolves=self.model.convolves
                )
        except RuntimeError:  # the script has left too little of the device's memory
            return None
        return MatmulPeak(*peak, tf32_flags(device))

    def _compute_dtype(self) -> torch.dtype | None:
        return self.model.compute_dtype or next((dtype for _, _, dtype in self.finder.weights.values()), None)

    def _start_profiler(self, profiler: Profiler) -> None:
        self._profiler = profiler
        profiler.start()

    def _connect(self) -> None:
        self._join_other_ranks()
        socket = self.settings.socket
        self._connection = Outbox(socket) if self.settings.follows else Client(socket, "AF_UNIX")
        so_far, self.timeline.status = (
            self.timeline.status,
            status.mapped_status(self.settings.status_file(os.getpid())),
        )
        for field, value in enumerate(so_far):
            self.timeline.status[field] = value
        self._rehearsal.find_trainer()
        self._counters = Counters()
        atexit.register(self._at_exit)
        devices = [device for _, device, _ in self.finder.weights.values()]
        clock = self.timeline.clock = clock_in_use(devices)
        backend = next((device.type for device in devices if device.type != "cpu"), "cpu")
        self._backend = "ipu" if self.finder.is_poptorch else "cuda" if clock.is_asynchronous else backend
        dtype = self._compute_dtype()
        group = torch.distributed
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        introduction = Introduction(
            pid=os.getpid(),
            rank=(group.get_rank(), group.get_world_size()) if has_process_group() else None,
            variables={
                key: value for key, value in os.environ.items() if any(word in key for word in _RANK_WORDS)
            },
            program=os.path.basename(sys.argv[0]),
            backend=self._backend,
            device=clock.device_name,
            compute_dtype=str(dtype).rpartition(".")[2].upper() if dtype else None,
            uses_compile=self.model.uses_compile,
            threads=torch.get_num_threads(),
            versions={"python": platform.python_version(), **{k: str(v) for k, v in versions.items() if v}},
            has_own_allocator=has_own_allocator(),
            layout=self.model.rank_hooks.layout() if self.model.rank_hooks and has_process_group() else None,
            task="inference" if self.timeline.predicts else "train",
        )
        self._send(introduction)

    def _send(self, message: object) -> None:
        send(self._connection, message)
        self._reported = time.monotonic()

    def _at_exit(self) -> None:
        if self.settings.discards_writes:
            # This saves the second that Python spends on collecting torch's modules, in every pair. It also skips
            # the finalizers of objects in reference cycles, which may have files to write.
            gc.freeze()
        if self.timeline.is_on:
            self._profiler, self._wanted, self._reported = None, math.inf, time.monotonic()
            self.model.updates.look_for_change()
            self.finder.finish()
            end = self.timeline.clock.synchronize()
            # A wrapper must not go on to publish a model whose training was cut short. ipubench freezes it first.
            awaits_stop = self._rehearsal.has_begun and not self._rehearsal.has_failed
            with contextlib.suppress(OSError):
                ending = self._resolved(self._record(end, len(self.timeline.spans)))
                self._answer(ending=ending, awaits_stop=awaits_stop)
                if self.settings.follows:
                    self._connection.flush()
            if awaits_stop:
                receive(self._connection)
                os._exit(STATUS)

    def _after_fork(self) -> None:
        """A worker must not hold the connection open. Before there is one, the child may be a rank."""
        if self._connection:
            self.timeline.is_on = False
            self._connection.close()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


_session: Session | None = None


def attach(module: ModuleType, settings: str | None) -> None:
    """Hook a library that the script has just imported. torch is always the first."""
    global _session
    if module.__name__ == "torch" and settings:
        _session = Session(Settings(**json.loads(settings)))
        _session.install()
    elif _session and module.__name__ == "safetensors.torch":
        around(module, "save_file", _session.timeline.time_save)
        if _session.settings.inspects:
            around(module, "save_file", checkpoints.note_save)
    elif _session:
        _session.loaders.watch_subclass(module.DataLoader)
        if module.__name__ == "ipubench.loader" and _session.settings.inspects:
            isolate_native_loader(module, _session.fingerprints)
        if module.__name__ == "poptorch":
            watch_poptorch(module, _session.timeline, _session.model.inputs, _session.finder.updated)
