"""Time the main thread's Python code by sampling its stack, and time each garbage collection.

Unlike cProfile, sampling costs the same whatever the code does, so many small calls are not made to look slow.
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
from collections import Counter
from types import FrameType
from typing import Any, Callable, Iterator

from .places import Stack, owner_of, phase_of, stack_of, users_statement
from .survey import Timed

_SIGEV_THREAD_ID = 4
_INTERVAL_SECONDS = 0.0037
"""A sample costs about 1% of this. It is no round number, so that it does not keep pace with a periodic loop."""


def hidden_from_compiler(function: Callable[..., None]) -> Callable[..., None]:
    """A callback can run inside a compiled function, where torch.compile would try to compile it too."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.disable(function) if dynamo and hasattr(dynamo, "disable") else function


class StackSampler:
    def __init__(self, at_each_sample: Callable[[], None]) -> None:
        self._at_each_sample = at_each_sample
        self._samples: list[tuple[Stack, float]] = []
        self._collections: list[tuple[Stack, float]] = []
        self._on_collection = hidden_from_compiler(self._time_collection)
        self._last = self._collection_start = 0.0
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        self._samples.append((stack_of(sys._getframe()), 0.0))
        self._last = time.perf_counter()
        gc.callbacks.append(self._on_collection)
        if sys.platform == "linux":
            self._undo.enter_context(_timer(hidden_from_compiler(self._sample)))
            # The script may end before `stop`. Python then removes the handler, and the signal would kill it.
            atexit.register(self._undo.close)

    def stop(self) -> list[Timed]:
        self._undo.close()
        gc.callbacks.remove(self._on_collection)
        loop_depth = self._loop_depth()
        seconds: Counter[Any] = Counter()
        for stack, length in self._samples[1:]:
            phase = phase_of(stack)
            seconds[(phase, *owner_of(stack, loop_depth, phase))] += length  # type: ignore[assignment]
        for stack, length in self._collections:
            seconds["garbage_collection", users_statement(stack), False] += length  # type: ignore[assignment]
        return [Timed(phase, place, total, in_torch) for (phase, place, in_torch), total in seconds.items()]

    def _sample(self, _number: int, frame: FrameType | None) -> None:
        """Python runs this when a call into C returns, so the stack is charged for all the time since the last."""
        now = time.perf_counter()
        seconds, self._last = now - self._last, now
        stack = stack_of(frame)
        if seconds > 0 and not any(code.co_filename == __file__ for code, _ in stack):
            self._samples.append((stack, seconds))
        self._at_each_sample()

    def _time_collection(self, moment: str, _details: Any) -> None:
        now = time.perf_counter()
        if moment == "start":
            self._collection_start = now
        elif self._collection_start:
            self._collections.append((stack_of(sys._getframe()), now - self._collection_start))
            self._last = min(self._last + now - self._collection_start, now)

    def _loop_depth(self) -> int:
        """How many outer frames all the stacks share: the training loop and whatever called it."""
        depth = 0
        for frames in zip(*(stack for stack, _ in self._samples)):
            if any(code is not frames[0][0] for code, _ in frames):
                break
            depth += 1
        return depth


@contextlib.contextmanager
def _timer(handler: Callable[..., None]) -> Iterator[None]:
    """A POSIX timer with a signal of its own, because scripts use Python's only one, SIGALRM, for timeouts."""
    number, library, timer = signal.SIGRTMAX - 3, ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    signal.signal(number, handler)
    signal.siginterrupt(number, False)
    event = struct.pack("Piii44x", 0, number, _SIGEV_THREAD_ID, threading.get_native_id())
    is_made = library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    if is_made:
        library.timer_settime(timer, 0, struct.pack("4l", *[0, int(1e9 * _INTERVAL_SECONDS)] * 2), None)
    try:
        yield
    finally:
        if is_made:
            library.timer_delete(timer)
        signal.signal(number, lambda *_: None)  # by default, a signal that is still on its way would kill
