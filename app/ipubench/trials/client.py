"""Jobs in fresh processes, measured a turn at a time."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import psutil

from ipubench.config import as_text
from ipubench.errors import Exit, InputError, RunError
from ipubench.host.signals import how_it_ended
from ipubench.launch.children import child_variables
from ipubench.measure.records import read_record
from ipubench.measure.result import Result
from ipubench.trials.protocol import ERROR_FILE, PROTOCOL, send

_POLL_SECONDS = 0.2
_LOG_LINES = 12


class OutOfTime(Exception):
    def __init__(self, name: str, waited: float) -> None:
        self.name, self.waited = name, waited


class TrialError(Exception):
    """A trial failed. The message is the trial's name and then `reason`."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.reason = reason


class TrialInputError(TrialError, InputError):
    pass


class TrialRunError(TrialError, RunError):
    pass


def _error_from(name: str, message: Mapping[str, Any]) -> TrialError:
    return (TrialInputError if message["bad_input"] else TrialRunError)(name, message["error"])


class Exclusive(Exception):
    """No second process could hold this job's device."""


@dataclass(frozen=True)
class TrialSpec:
    """A job to measure."""

    name: str
    config: Path
    overrides: Mapping[str, Any]
    folder: Path = field(default_factory=Path.cwd)
    imports: Sequence[Path] = ()
    """Folders to import from before any other."""
    variables: Mapping[str, str] = field(default_factory=dict)
    instances: int = 1
    launcher: Sequence[str] = ()
    cores: Sequence[int] = ()
    """The cores to pin it to, if any."""


@dataclass(frozen=True)
class Turn:
    samples: int
    seconds: float
    loader_seconds: float

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


def total(turns: Sequence[Turn]) -> Turn:
    return Turn(
        sum(turn.samples for turn in turns),
        sum(turn.seconds for turn in turns),
        sum(turn.loader_seconds for turn in turns),
    )


class _Child:
    """A process and its descendants, as a process group. There is no `setsid`, so that the kernel
    wakes and ends the group should this process be killed while it is frozen."""

    def __init__(self, spec: TrialSpec, arguments: Sequence[str], keep: Sequence[int] = ()) -> None:
        self._name, self._cores = spec.name, spec.cores
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._folder = tempfile.TemporaryDirectory(prefix="ipubench-trial-")
        self._error_file = Path(self._folder.name, "error.json")
        command = [*spec.launcher, sys.executable, "-m", *arguments]
        earlier = psutil.Process().children()
        try:
            self.process = subprocess.Popen(
                command,
                cwd=spec.folder,
                env={
                    **os.environ,
                    **child_variables(*spec.imports),
                    **spec.variables,
                    ERROR_FILE: str(self._error_file),
                },
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=keep,
                preexec_fn=os.setpgrp,
            )
        except OSError as error:
            self._log.close()
            raise InputError(f"cannot start {command[0]}: {error.strerror}") from None
        except KeyboardInterrupt:
            # It may have started, though Popen had not yet returned it.
            _kill(child for child in psutil.Process().children() if child not in earlier)
            raise

    def pin(self) -> None:
        if self._cores:
            os.sched_setaffinity(self.process.pid, self._cores)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self.process.poll() is None:
                leader = psutil.Process(self.process.pid)
                return [leader, *leader.children(recursive=True)]
        return []

    def failure(self) -> Exception:
        code = self.process.wait()
        with contextlib.suppress(OSError, ValueError):
            return _error_from(self._name, json.loads(self._error_file.read_bytes()))
        # A crash leaves no error file, and neither does an older revision.
        self._log.seek(0)
        tail = "\n".join(self._log.read().rstrip().splitlines()[-_LOG_LINES:])
        kind = TrialInputError if code == Exit.BAD_INPUT else TrialRunError
        return kind(self._name, f"the process {how_it_ended(code)}\n{tail}".rstrip())

    def close(self) -> None:
        # Launchers put their instances in groups of their own.
        family = self.family()
        self.signal(signal.SIGKILL)
        _kill(family)
        self.process.wait()
        self._log.close()
        self._folder.cleanup()


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


class LiveTrial:
    """One process that stays warm, and is frozen, workers and all, whenever it is not its turn."""

    def __init__(self, spec: TrialSpec) -> None:
        self.spec = spec
        self.stride, self.step_seconds = 1, 0.0
        self.backend: str | None = None
        self.config: dict[str, Any] = {}
        self.longest_answer = 0.0
        self._connection, far_end = multiprocessing.Pipe()
        with far_end:
            self._child = _Child(spec, ["ipubench.trial", str(far_end.fileno())], [far_end.fileno()])

    def warm(self, deadline: float) -> None:
        self._child.pin()
        spec = self.spec
        ready = self._ask(
            deadline, protocol=PROTOCOL, config=str(spec.config), overrides=dict(spec.overrides)
        )
        if ready.get("exclusive"):
            raise Exclusive
        self.stride, self.step_seconds = ready["stride"], ready["step_seconds"]
        self.backend, self.config = ready["backend"], ready["config"]

    def turn(self, steps: int, deadline: float) -> Turn:
        answer = self._ask(deadline, steps=steps)
        self.step_seconds = answer["seconds"] / steps
        return Turn(answer["samples"], answer["seconds"], answer["loader_seconds"])

    def processor_seconds(self) -> float:
        seconds = 0.0
        for member in self._child.family():
            with contextlib.suppress(psutil.Error):
                seconds += sum(member.cpu_times()[:4])
        return seconds

    def close(self) -> None:
        self._child.close()
        self._connection.close()

    def _ask(self, deadline: float, **request: Any) -> dict[str, Any]:
        with contextlib.suppress(OSError):  # a dead process is reported below
            send(self._connection, **request)
        self._child.signal(signal.SIGCONT)
        start = time.monotonic()
        while not self._connection.poll(_POLL_SECONDS):
            if self._child.process.poll() is not None and not self._connection.poll():
                raise self._child.failure()
            if time.monotonic() > deadline:
                raise OutOfTime(self.spec.name, time.monotonic() - start)
        self.longest_answer = max(self.longest_answer, time.monotonic() - start)
        try:
            answer: dict[str, Any] = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.process.wait(5)
            self._child.signal(signal.SIGKILL)
            raise self._child.failure() from None
        self._child.signal(signal.SIGSTOP)
        if "error" in answer:
            raise _error_from(self.spec.name, answer)
        return answer


class WholeRuns:
    """Each turn is a whole `ipubench train`, of the config's own length."""

    stride, step_seconds = 1, float("inf")

    def __init__(self, spec: TrialSpec) -> None:
        self.spec = spec
        self.backend: str | None = None
        self.config: dict[str, Any] = {}
        self.longest_answer = 0.0

    def turn(self, steps: int, deadline: float) -> Turn:
        spec, start = self.spec, time.monotonic()
        overrides = [f"--{key}={as_text(value)}" for key, value in spec.overrides.items()]
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "result.json")
            flags = [f"--config={spec.config}", f"--output={output}", f"--instances={spec.instances}"]
            with contextlib.closing(_Child(spec, ["ipubench", "train", *flags, *overrides])) as child:
                child.pin()
                try:
                    if child.process.wait(max(deadline - time.monotonic(), 0)):
                        raise child.failure()
                except subprocess.TimeoutExpired:
                    raise OutOfTime(spec.name, time.monotonic() - start) from None
            self.longest_answer = max(self.longest_answer, time.monotonic() - start)
            result = read_record(output, Result)
        self.backend, self.config = result.backend, result.config
        return Turn(result.samples, result.seconds, result.seconds * result.loader_wait_fraction)

    def processor_seconds(self) -> float:
        return 0.0  # between turns there is no process

    def close(self) -> None:
        pass
