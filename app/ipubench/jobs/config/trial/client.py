"""A trial in one long-lived process: the client's end of the trial protocol."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import signal
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, Sequence

from pydantic import TypeAdapter

from ipubench.backends.registry import all_backends
from ipubench.errors import Failure
from ipubench.host.machine import peak_memory_bytes
from ipubench.host.memory import has_room_for_copy
from ipubench.jobs.config.trial.process import ConfigProcess
from ipubench.jobs.config.trial.protocol import PROTOCOL, send
from ipubench.jobs.forking.client import ForkServer
from ipubench.jobs.trial import (
    KEPT_LOSSES,
    Exclusive,
    Observed,
    OutOfTime,
    Trial,
    TrialInfo,
    TrialInputError,
    TrialRunError,
    Turn,
    error_from,
)
from ipubench.probe import import_hook
from ipubench.probe.memory.records import MemoryReport
from ipubench.probe.profiling.costs import Cost
from ipubench.probe.profiling.findings import Survey
from ipubench.results.rank import GeneratedBatch

if TYPE_CHECKING:
    from ipubench.jobs.config.job import ConfigJob

_POLL_SECONDS = 0.2


def _fork_server(jobs: Sequence[ConfigJob]) -> ForkServer:
    # Libraries read variables such as OMP_NUM_THREADS when they are imported.
    common = {
        name: value
        for name, value in jobs[0].variables.items()
        if all(job.variables.get(name) == value for job in jobs) and name != import_hook.VARIABLE
    }
    has_own_ipubench = any((path / "ipubench").exists() for job in jobs for path in job.imports)
    modules = (
        ["numpy", "pydantic.main", "yaml"] if has_own_ipubench else ["ipubench.jobs.config.trial.server"]
    )
    process = ConfigProcess(replace(jobs[0], imports=(), variables=common))
    return ForkServer(process, process.order([]), [f"import {name}" for name in modules])


class LiveTrials:
    """Starts the trials of configs, by forking them from one server where it can."""

    def __init__(self, jobs: Sequence[ConfigJob]) -> None:
        # A server for each of two environments would give each side an offset that all of its trials share.
        can_fork = sys.platform == "linux" and len({job.python for job in jobs}) == 1
        self._fork_server = _fork_server(jobs) if can_fork else None

    def start(
        self, jobs: Sequence[ConfigJob], deadline: float, adopt: Callable[[Trial], object]
    ) -> list[LiveTrial]:
        # They import side by side, but only one at a time takes the device and warms up.
        trials = [LiveTrial(job) for job in jobs]
        for trial in trials:
            adopt(trial)
            trial.start(self._fork_server, deadline)
        for trial in trials:
            if trial is not trials[0] and trials[0].pid and not has_room_for_copy([trials[0].pid]):
                raise Exclusive
            try:
                trial.warm_up(deadline)
            except TrialRunError:
                # An earlier trial may hold GPU memory that this one needs. If it fails alone too, that is reported.
                if trials[0].holds_device_memory:
                    raise Exclusive from None
                raise
        return trials

    def close(self) -> None:
        if self._fork_server:
            self._fork_server.close()


class LiveTrial(Trial):
    """One process that stays warm. Between its turns it is frozen, and so are its workers."""

    def __init__(self, job: ConfigJob) -> None:
        super().__init__(job.name)
        self._job = job
        self._device_memory: int | None = None
        self._losses: list[float] = []
        self._memory: MemoryReport | None = None
        self._process = ConfigProcess(job)
        self._connection, self._far_end = multiprocessing.Pipe()

    @property
    def holds_device_memory(self) -> bool:
        return any(
            backend.name == self.info.backend and not backend.computes_on_host for backend in all_backends()
        )

    def start(self, fork_server: ForkServer | None, deadline: float) -> None:
        with self._far_end:
            descriptor = self._far_end.fileno()
            order = self._process.order(["-m", "ipubench.trial", str(descriptor)], [descriptor])
            if fork_server:
                fork_server.start(self.name, self._process, order, deadline)
            else:
                self._process.spawn(order)
        self.pid = self._process.pid

    def warm_up(self, deadline: float) -> None:
        job = self._job
        ready = self._ask(deadline, config=str(job.file), overrides=dict(job.overrides), alone=job.is_alone)
        if ready.get("exclusive"):
            raise Exclusive
        self.stride, self.step_seconds = ready["stride"], ready["step_seconds"]
        self.info = TrialInfo(**ready["info"])

    def turn(self, steps: int, deadline: float, profile: str | None = None) -> Turn:
        answer = self._ask(deadline, steps=steps, profile=profile)
        self.step_seconds = answer["seconds"] / steps
        self._device_memory = answer["device_memory_bytes"]
        self._memory = answer["memory"] and TypeAdapter(MemoryReport).validate_python(answer["memory"])
        costs = [Cost(*cost) for cost in answer["costs"]]
        return Turn(
            answer["samples"],
            answer["seconds"],
            answer["loader_seconds"],
            steps,
            answer["untimed_seconds"],
            latencies=answer["latencies"],
            costs=costs,
            phases={cost.name: cost.seconds for cost in costs if cost.kind == "phase"},
            counts=answer["counts"],
            survey=answer["survey"] and TypeAdapter(Survey).validate_python(answer["survey"]),
            generated=[GeneratedBatch(*batch) for batch in answer["generated"]],
        )

    def observed(self) -> Observed:
        return Observed(
            peak_memory_bytes(self._process.pid), self._device_memory, self._losses, memory=self._memory
        )

    def processor_seconds(self) -> float:
        return self._process.processor_seconds()

    def close(self) -> None:
        self._process.close()
        self._connection.close()
        self._far_end.close()

    def _ask(self, deadline: float, **request: Any) -> Any:
        with contextlib.suppress(OSError):  # a dead process is reported below
            send(self._connection, **request)
        start = time.monotonic()
        if start > deadline:
            raise OutOfTime(self.name, 0.0)
        self._process.signal(signal.SIGCONT)
        while not self._connection.poll(_POLL_SECONDS):
            if self._process.exit_code() is not None and not self._connection.poll():
                raise self._process.failure()
            if time.monotonic() > deadline:
                raise OutOfTime(self.name, time.monotonic() - start)
        self.longest_answer = max(self.longest_answer, time.monotonic() - start)
        try:
            message = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._process.failure() from None
        self._process.signal(signal.SIGSTOP)
        answer = json.loads(message)
        if answer.get("protocol") != PROTOCOL:
            raise TrialInputError(
                self.name,
                "this revision's ipubench speaks another trial protocol than the one that is running, so the two "
                "cannot take turns; store results of each with `ipubench train`, and use `ipubench compare`",
            )
        if "failure" in answer:
            raise error_from(self.name, Failure(**answer["failure"]))
        self._losses = [*self._losses, *answer.get("losses", ())][:KEPT_LOSSES]
        return answer
