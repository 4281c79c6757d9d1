"""The client of `fork_server.py`, which starts a trial in milliseconds instead of seconds."""

from __future__ import annotations

import json
import multiprocessing
import signal
import time
from dataclasses import dataclass, replace
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Sequence

from ipubench.jobs.config.trial_protocol import send
from ipubench.jobs.process import ProcessGroup
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import OutOfTime

_SCRIPT = Path(__file__).resolve().parent / "fork_server.py"
_LIBRARIES = ("numpy", "psutil", "pydantic.main", "yaml")


class ForkServer:
    def __init__(self, jobs: Sequence[Job]) -> None:
        """The jobs must share their Python and their cores."""
        first = jobs[0]
        # Libraries read variables such as OMP_NUM_THREADS when they are imported.
        common = {
            name: value
            for name, value in first.variables.items()
            if all(job.variables.get(name) == value for job in jobs)
        }
        has_own_ipubench = any((path / "ipubench").exists() for job in jobs for path in job.imports)
        modules = _LIBRARIES if has_own_ipubench else ["ipubench.jobs.config.server"]
        self._group = ProcessGroup(replace(first, imports=(), variables=common))
        self._connection, far_end = multiprocessing.Pipe()
        self._awaits_answer = False
        with far_end:
            self._group.start_python([str(_SCRIPT), str(far_end.fileno()), *modules], [far_end.fileno()])

    def fork(self, group: ProcessGroup, descriptor: int, deadline: float) -> bool:
        """Start a trial server as the group's leader. Returns False if the fork server is not running."""
        job, start = group.job, time.monotonic()
        if self._awaits_answer:
            return False
        try:
            self._awaits_answer = True
            send(
                self._connection,
                folder=str(job.folder),
                variables=group.variables,
                imports=[str(path) for path in job.imports],
                log=str(group.log),
            )
            send_handle(self._connection, descriptor, None)
            if not self._connection.poll(min(max(deadline - start, 0), 1e6)):
                raise OutOfTime(job.name, time.monotonic() - start)
            group.leader = _Forked(self, json.loads(self._connection.recv_bytes()))
        except (EOFError, OSError):
            return False
        self._awaits_answer = False
        return True

    def exit_code(self, pid: int) -> int | None:
        # After an interrupted request, answers no longer match their requests; the caller is cleaning up.
        if self._awaits_answer:
            return -signal.SIGKILL
        try:
            self._awaits_answer = True
            send(self._connection, poll=pid)
            code: int | None = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            return -signal.SIGKILL  # trials end with their parent
        self._awaits_answer = False
        return code

    def close(self) -> None:
        self._group.close()
        self._connection.close()


@dataclass
class _Forked:
    server: ForkServer
    pid: int
    code: int | None = None

    def poll(self) -> int | None:
        if self.code is None:
            self.code = self.server.exit_code(self.pid)
        return self.code
