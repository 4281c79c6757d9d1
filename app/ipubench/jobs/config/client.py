"""A trial in one long-lived process: the client's end of the trial protocol."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import signal
import time
from dataclasses import fields
from typing import Any

from ipubench.host.machine import peak_memory_bytes
from ipubench.jobs.config.forking import ForkServer
from ipubench.jobs.config.trial_protocol import PROTOCOL, send
from ipubench.jobs.process import ProcessGroup
from ipubench.jobs.trial import (
    KEPT_LOSSES,
    Exclusive,
    Observed,
    OutOfTime,
    TrialInfo,
    TrialSpec,
    Turn,
    error_from,
)
from ipubench.probe.costs import Cost

_POLL_SECONDS = 0.2
_EXIT_SECONDS = 5
_WAKE_SECONDS = 0.005
"""More than it usually takes to wake a process and to read its answer."""


class LiveTrial:
    """One process that stays warm. Between its turns it is frozen, and so are its workers."""

    def __init__(self, spec: TrialSpec) -> None:
        self.name, self.info = spec.name, TrialInfo()
        self.stride, self.step_seconds = 1, 0.0
        self.longest_answer = 0.0
        self._device_memory: int | None = None
        self._losses: list[float] = []
        self._group = ProcessGroup(spec)
        self._connection, self._far_end = multiprocessing.Pipe()

    def start(self, fork_server: ForkServer | None, deadline: float) -> None:
        with self._far_end:
            descriptor = self._far_end.fileno()
            if not (fork_server and fork_server.fork(self._group, descriptor, deadline)):
                self._group.start_python(["-m", "ipubench.trial", str(descriptor)], [descriptor])

    def warm_up(self, deadline: float) -> None:
        spec = self._group.spec
        ready = self._ask(
            deadline, protocol=PROTOCOL, config=str(spec.config), overrides=dict(spec.overrides)
        )
        if ready.get("exclusive"):
            raise Exclusive
        self.stride, self.step_seconds = ready["stride"], ready["step_seconds"]
        self.info = TrialInfo(**{field.name: ready.get(field.name) for field in fields(TrialInfo)})

    def turn(self, steps: int, deadline: float, profile: str | None = None) -> Turn:
        start = time.monotonic()
        answer = self._ask(deadline, steps=steps, **({"profile": profile} if profile else {}))
        self.step_seconds = answer["seconds"] / steps
        untimed = answer.get("untimed_seconds")
        if untimed is None:
            # An older trial does not say. If it discards batches, it also takes two untimed steps.
            untimed = time.monotonic() - start - answer["seconds"]
            untimed *= untimed > self.step_seconds + _WAKE_SECONDS
        return Turn(
            answer["samples"],
            answer["seconds"],
            answer["loader_seconds"],
            steps,
            untimed,
            latencies=answer.get("latencies", ()),
            costs=[Cost(*cost) for cost in answer.get("costs", ())],
        )

    def observed(self) -> Observed:
        assert self._group.leader
        return Observed(peak_memory_bytes(self._group.leader.pid), self._device_memory, self._losses)

    def processor_seconds(self) -> float:
        return self._group.processor_seconds()

    def close(self) -> None:
        self._group.close()
        self._connection.close()
        self._far_end.close()

    def _ask(self, deadline: float, **request: Any) -> Any:
        with contextlib.suppress(OSError):  # a dead process is reported below
            send(self._connection, **request)
        start = time.monotonic()
        if start > deadline:
            raise OutOfTime(self.name, 0.0)
        self._group.signal(signal.SIGCONT)
        while not self._connection.poll(_POLL_SECONDS):
            if self._group.exit_code() is not None and not self._connection.poll():
                raise self._group.failure()
            if time.monotonic() > deadline:
                raise OutOfTime(self.name, time.monotonic() - start)
        self.longest_answer = max(self.longest_answer, time.monotonic() - start)
        try:
            message = self._connection.recv_bytes()
        except (EOFError, OSError):
            self._group.wait(time.monotonic() + _EXIT_SECONDS)
            self._group.signal(signal.SIGKILL)
            raise self._group.failure() from None
        self._group.signal(signal.SIGSTOP)
        answer = json.loads(message)
        if "error" in answer:
            raise error_from(self.name, answer)
        self._device_memory = answer.get("device_memory_bytes")
        self._losses = [*self._losses, *answer.get("losses", ())][:KEPT_LOSSES]
        return answer
