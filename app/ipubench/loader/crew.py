"""What thread workers and process workers have in common: a queue of tasks each, answered in order."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Union

from ipubench.loader.failures import WorkerError, name_samples
from ipubench.loader.fetch import Batch, Job, PassStart, Task

# How long workers get to finish the sample in hand when they are told to stop.
GRACE_SECONDS = 1.0
_TICK_SECONDS = 0.2

# None says that the worker's iterable dataset has run out.
Outcome = Union[Batch, BaseException, None]


class Crew(ABC):
    def __init__(self, job: Job) -> None:
        self.pending: list[deque[Task]] = [deque() for _ in range(job.config.producers)]
        self.stopped = False
        self._timeout = job.config.timeout
        self._checked = time.monotonic()

    def begin(self, start: PassStart) -> None:
        """Start a pass, first discarding what an abandoned one left, so that its buffers are free."""
        for worker, tasks in enumerate(self.pending):
            while tasks:
                self.receive(worker)
            self._send(worker, start)

    def submit(self, worker: int, task: Task) -> None:
        self.pending[worker].append(task)
        self._send(worker, task)

    def receive(self, worker: int) -> Outcome:
        """The outcome of the worker's oldest task."""
        waited = 0.0
        while not self.stopped:
            before = time.monotonic()
            if before - self._checked >= _TICK_SECONDS:
                self._check_alive()
                self._checked = before
            if self._timeout and waited >= self._timeout:
                indices = self.pending[worker][0].indices
                raise WorkerError(
                    f"DataLoader timed out after {self._timeout:g} seconds: {self._name(worker)} has not "
                    f"delivered {'its next batch' if indices is None else name_samples(indices)} "
                    "within the timeout"
                )
            tick = min(_TICK_SECONDS, self._timeout - waited) if self._timeout else _TICK_SECONDS
            if self._wait(worker, tick):
                self.pending[worker].popleft()
                return self._collect(worker)
            # Time for which the whole job was suspended (Ctrl-Z, SIGSTOP) is not the worker's fault.
            waited += min(time.monotonic() - before, 2 * tick)
        raise WorkerError("the DataLoader was closed during this pass")

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            self._stop(time.monotonic() + GRACE_SECONDS)

    @abstractmethod
    def _send(self, worker: int, message: PassStart | Task) -> None:
        """Never blocks."""

    @abstractmethod
    def _wait(self, worker: int, seconds: float) -> bool:
        """Whether an outcome is ready, after waiting that long at the most."""

    @abstractmethod
    def _collect(self, worker: int) -> Outcome: ...

    @abstractmethod
    def _check_alive(self) -> None: ...

    @abstractmethod
    def _name(self, worker: int) -> str: ...

    @abstractmethod
    def _stop(self, deadline: float) -> None: ...
