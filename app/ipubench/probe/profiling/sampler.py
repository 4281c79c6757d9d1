"""Time the main thread's Python code by sampling its stack. This needs Linux; elsewhere it takes no samples.

Unlike tracing, sampling costs the same whatever the code does, so many small calls are not made to look slow.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import signal
import struct
import sys
import threading
import time
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any, Callable, Iterator

from ..device import is_waiting
from .costs import Cost
from .findings import Place, Timed
from .places import (
    Stack,
    charged_function,
    frames_of,
    function_place,
    owner_of,
    phase_of,
    stack_of,
    statement_place,
    users_statement,
)

_SIGEV_THREAD_ID = 4
# Neither is a round number, so that it does not keep pace with a periodic loop.
_SURVEY_INTERVAL = 0.0037
"""Seconds. A survey runs in steps that are being timed, and a sample costs about 1% of this."""
_FUNCTIONS_INTERVAL = 0.00047
"""Seconds. A gate must see a change of a few per cent in under a second, which takes over a thousand samples."""


def _hidden_from_compiler(function: Callable[..., None]) -> Callable[..., None]:
    """A callback can run inside a compiled function, where torch.compile would try to compile it too."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.disable(function) if dynamo and hasattr(dynamo, "disable") else function


class _Sampler:
    """Calls `record` with the running frame and the seconds since the last sample."""

    def __init__(self, interval: float, record: Callable[[FrameType | None, float], None]) -> None:
        self._interval, self._record = interval, record
        self._start = self._last = 0.0
        self._is_busy = False
        """While it records or stops, so that it does not sample itself."""
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        self._start = self._last = time.perf_counter()
        self._is_busy = False
        if sys.platform == "linux":
            self._start = self._undo.enter_context(
                _timer(self._interval, _hidden_from_compiler(self._sample))
            )
            # The script may end before `stop`. Python then removes the handler, and the signal would kill it.
            atexit.register(self._undo.close)

    def stop(self) -> None:
        self._is_busy = True
        self._undo.close()
        atexit.unregister(self._undo.close)

    def leave_out(self, seconds: float) -> None:
        """Do not charge the next sample for this much of the time that has just passed."""
        self._last = min(self._last + seconds, time.perf_counter())

    def _sample(self, _number: int, frame: FrameType | None) -> None:
        """Python runs this when a call into C returns, so the stack is charged for every tick since the last.

        It is not charged up to now, since a long call would then take time from the Python code before it.
        """
        if self._is_busy:
            return
        self._is_busy = True
        try:
            now = time.perf_counter()
            tick = max(now - (now - self._start) % self._interval, self._last)
            seconds, self._last = tick - self._last, tick
            self._record(frame, seconds)
        finally:
            self._is_busy = False


class FunctionProfiler:
    """For a comparison of two revisions: the time of each function that `charged_function` names."""

    def __init__(self) -> None:
        self._sampler = _Sampler(_FUNCTIONS_INTERVAL, self._record)
        self._loop: list[FrameType] = []
        """The frames that have been running since the start: the training loop and its callers."""
        self._seconds: dict[tuple[CodeType, int | None], float] = defaultdict(float)
        """For each function, or each line of the loop."""

    def start(self) -> None:
        self._loop = frames_of(sys._getframe())
        self._sampler.start()

    def stop(self) -> list[Cost]:
        self._sampler.stop()
        self._loop = []
        costs = []
        for (code, line), seconds in self._seconds.items():
            place = function_place(code) if line is None else statement_place(code, line)
            costs.append(Cost("function", place.name, seconds, place.file, place.line))
        return costs

    def _record(self, frame: FrameType | None, seconds: float) -> None:
        frames = frames_of(frame)
        self._loop = [running for running, now in zip(self._loop, frames) if running is now]
        if any(is_waiting(frame.f_code) for frame in frames):
            return
        if charged := charged_function(frames, len(self._loop)):
            self._seconds[charged] += seconds


class PhaseSampler:
    """For a survey: the time of each phase by place, with each garbage collection timed by itself."""

    def __init__(self, at_each_sample: Callable[[], None]) -> None:
        self._sampler = _Sampler(_SURVEY_INTERVAL, self._record)
        self._at_each_sample = at_each_sample
        self._samples: list[tuple[Stack, float]] = []
        self._collections: list[tuple[Stack, float]] = []
        self._on_collection = _hidden_from_compiler(self._time_collection)
        self._collection_start = 0.0

    def start(self) -> None:
        self._samples.append((stack_of(sys._getframe()), 0.0))
        gc.callbacks.append(self._on_collection)
        self._sampler.start()

    def stop(self) -> list[Timed]:
        self._sampler.stop()
        gc.callbacks.remove(self._on_collection)
        loop_depth = self._loop_depth()
        seconds: dict[tuple[str, Place, bool], float] = defaultdict(float)
        for stack, length in self._samples[1:]:
            phase = phase_of(stack)
            seconds[(phase, *owner_of(stack, loop_depth, phase))] += length
        for stack, length in self._collections:
            seconds["garbage_collection", users_statement(stack), False] += length
        return [Timed(phase, place, total, in_torch) for (phase, place, in_torch), total in seconds.items()]

    def _record(self, frame: FrameType | None, seconds: float) -> None:
        stack = stack_of(frame)
        # The signal is handled as a collection ends, perhaps in the compiler's wrapper around our callback.
        if (
            seconds > 0
            and not self._collection_start
            and not any(code.co_filename == __file__ or is_waiting(code) for code, _ in stack)
        ):
            self._samples.append((stack, seconds))
        self._at_each_sample()

    def _time_collection(self, moment: str, _details: Any) -> None:
        now = time.perf_counter()
        if moment == "start":
            self._collection_start = now
        elif self._collection_start:
            self._collections.append((stack_of(sys._getframe()), now - self._collection_start))
            self._sampler.leave_out(now - self._collection_start)
            self._collection_start = 0.0

    def _loop_depth(self) -> int:
        """How many outer frames all the stacks share: the training loop and whatever called it."""
        depth = 0
        for frames in zip(*(stack for stack, _ in self._samples)):
            if any(code is not frames[0][0] for code, _ in frames):
                break
            depth += 1
        return depth


@contextlib.contextmanager
def _timer(interval: float, handler: Callable[..., None]) -> Iterator[float]:
    """Yields when it began. It has a signal of its own, because scripts use Python's SIGALRM for timeouts."""
    number, library, timer = signal.SIGRTMAX - 3, ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    signal.signal(number, handler)
    signal.siginterrupt(number, False)
    event = struct.pack("Piii44x", 0, number, _SIGEV_THREAD_ID, threading.get_native_id())
    is_made = library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    start = time.perf_counter()
    if is_made:
        library.timer_settime(timer, 0, struct.pack("4l", *[0, int(1e9 * interval)] * 2), None)
    try:
        yield start
    finally:
        if is_made:
            library.timer_delete(timer)
        signal.signal(number, lambda *_: None)  # by default, a signal that is still on its way would kill
