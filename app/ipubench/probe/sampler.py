"""Time the main thread's Python code by sampling its stack, and time each garbage collection.

Unlike cProfile, sampling costs the same whatever the code does, so many small calls are not made to look slow.
"""

from __future__ import annotations

import gc
import signal
import sys
import time
from collections import Counter
from types import FrameType
from typing import Any, Callable

from .places import Stack, owner_of, phase_of, stack_of, users_statement
from .survey import Timed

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
        self._is_sampling = False

    def start(self) -> None:
        """A script that uses the timer's signal itself is not sampled."""
        self._samples.append((stack_of(sys._getframe()), 0.0))
        self._is_sampling = signal.getsignal(signal.SIGALRM) in (signal.SIG_DFL, _ignore)
        self._last = time.perf_counter()
        gc.callbacks.append(self._on_collection)
        if self._is_sampling:
            signal.signal(signal.SIGALRM, hidden_from_compiler(self._sample))
            signal.siginterrupt(signal.SIGALRM, False)
            signal.setitimer(signal.ITIMER_REAL, _INTERVAL_SECONDS, _INTERVAL_SECONDS)

    def stop(self) -> list[Timed]:
        if self._is_sampling:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, _ignore)  # by default, a signal that is still on its way would kill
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


def _ignore(_number: int, _frame: FrameType | None) -> None:
    pass
