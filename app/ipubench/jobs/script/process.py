"""A script's processes: start them with the probe, exchange messages with every rank, and end them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import socket
import textwrap
import time
import uuid
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any, Callable

from ipubench.backends.registry import all_backends, backend_named
from ipubench.errors import Failure, InputError
from ipubench.host.memory import free_bytes, memory_kills, size
from ipubench.host.process_tree import EXIT_SECONDS
from ipubench.host.scratch import check_space
from ipubench.host.signals import how_it_ended
from ipubench.jobs.forking.client import ForkServer
from ipubench.jobs.script import out_of_memory
from ipubench.jobs.script.hosts import Hosts
from ipubench.jobs.script.isolation import discarded, remote
from ipubench.jobs.script.isolation.tree import ProtectedTree
from ipubench.jobs.script.slices import is_in_parallel_operator, without_pauses
from ipubench.jobs.script.whole_run.hangs import Stillness, hang_report
from ipubench.jobs.trial import (
    KilledForMemory,
    OnlyPredicts,
    OutOfTime,
    TrialError,
    TrialInputError,
    TrialRunError,
)
from ipubench.launch.pmi import pmi_descriptor
from ipubench.launch.rank import rank_from
from ipubench.probe import startup
from ipubench.probe.messages import Answer, Introduction, Progress, Refusal, Request, Roster, receive, send
from ipubench.probe.settings import Settings
from ipubench.probe.uncaught import EARLY_VARIABLE, Uncaught, read_uncaught
from ipubench.probe.whole_run.status import Status, read_status
from ipubench.results.formatting import counted

if TYPE_CHECKING:
    from ipubench.jobs.script.job import ScriptJob

TIMEOUT = 900
"""The default for `watch`."""
_MEETING_SHARE = 0.2
"""Of the timeout. A host without ipubench never reports, and the others should not need all of it to say so."""
_NCCL_TIMEOUT = "Watchdog caught collective operation timeout"
"""NCCL's watchdog aborts the process from C++, so there is no exception, and only the output tells."""
_POLL_SECONDS, _SLICE_POLL_SECONDS = 0.2, 0.002
_LATEST_RANK_SECONDS = 60
_TRACEBACK_LINES = 12
_REPORTED_SECONDS = 5.0
"""A shorter wait is the end of a budget, and no hang."""


@dataclass(frozen=True)
class Rank:
    index: int
    world_size: int
    launcher: str | None
    connection: Connection
    introduction: Introduction


class ScriptProcess:
    tree_class = ProtectedTree

    def __init__(self, script: ScriptJob, is_paired: bool, silence_seconds: float = math.inf) -> None:
        self.name = script.name
        self.ranks: list[Rank] = []
        self.progressed: Callable[[int], None] = lambda steps: None
        self.silence_seconds = silence_seconds
        """How long to wait for any message, where that ends before the deadline."""
        self.notices_hangs = False
        """Whether to give up sooner than that, once the job has been still for far longer than ever before."""
        self.started = 0.0
        """By `time.perf_counter`."""
        self.held_back: str | None = None
        """What a rehearsal kept it from doing."""
        self.hosts = Hosts()
        self.while_waiting: Callable[[], None] = lambda: None
        """Called several times a second. It raises to end the wait."""
        self._script = script
        self._tree = self.tree_class(script, script.files)
        self._tree.lists_writes = not is_paired
        self.settings = Settings(
            str(self._tree.folder),
            is_paired,
            script.loads_in_process,
            script.speedups,
            script.seeding,
            watcher=uuid.uuid4().hex,
            tasks=script.launch.world_size,
            meeting_seconds=_MEETING_SHARE * (silence_seconds if math.isfinite(silence_seconds) else TIMEOUT),
            discards_writes=bool(script.files and not script.share),
            task=script.task,
            samples_start_up=script.samples_start_up,
            tracks_memory=script.tracks_memory,
            memory_limit=script.memory_limit,
        )
        self._kills_before = memory_kills()
        self._early_error_file = f"{self.settings.error_file}.early"
        self._listener = socket.socket(socket.AF_UNIX)
        self._slices: list[tuple[float, float]] = []
        self._sliced_answer: Answer | None = None
        self._is_closed = False

    def start(self, fork_server: ForkServer | None = None, deadline: float = math.inf) -> None:
        try:
            self._listener.bind(self.settings.socket)
        except OSError as error:
            raise InputError(
                f"cannot make {self.settings.socket}: {error}; set TMPDIR to a shorter path"
            ) from None
        self._listener.listen(socket.SOMAXCONN)
        job, probe_folder = self._script, self._tree.folder / "startup"
        startup.write_startup(str(probe_folder))
        path = filter(
            None,
            [probe_folder, *job.imports, job.variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))],
        )
        self._tree.variables = {
            # So that the end of its output is there to be shown, even if it is killed.
            "PYTHONUNBUFFERED": "1",
            "PWD": str(job.folder),
            **(_own_port() if self.settings.is_paired else {}),
            **job.variables,
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            EARLY_VARIABLE: self._early_error_file,
            startup.VARIABLE: json.dumps(asdict(self.settings)),
        }
        if self._script.before_start:
            self._script.before_start()
        # A script that uses MPI speaks to mpiexec over this socket.
        descriptor = pmi_descriptor() if job.launch.launcher else None
        order = self._tree.order(job.command, [] if descriptor is None else [descriptor])
        order = order._replace(standard_input=job.standard_input)
        if fork_server:
            fork_server.start(self.name, self._tree, order, deadline)
        else:
            self._tree.spawn(order)
        self.started = time.perf_counter() - (fork_server.import_seconds if fork_server else 0)

    def await_ranks(self, deadline: float) -> None:
        """Wait until every rank of this host has made its first weight update."""
        start = first = time.monotonic()
        while not self.ranks or len(self.ranks) < self._expected_ranks():
            self.hosts.check()
            self.while_waiting()
            if wait([self._listener], _POLL_SECONDS):
                first = first if self.ranks else time.monotonic()
                self._accept()
            elif self._tree.exit_code() is not None or remote.blocked(self._tree.folder):
                raise self.failure(steps=0)
            elif self.ranks and time.monotonic() > first + _LATEST_RANK_SECONDS:
                raise self._refusal(
                    f"only {len(self.ranks)} of its {self._expected_ranks()} ranks made a weight update on this "
                    "host. For a job on several hosts, start `ipubench watch` on each, or in each task as in "
                    "`srun ipubench watch -- python train.py`"
                )
            elif time.monotonic() > min(deadline, start + self.silence_seconds):
                raise self._late(time.monotonic() - start)
        self.ranks.sort(key=lambda rank: rank.index)
        # A rank that waits in NCCL keeps a core busy. Alone, a busy script is at work, perhaps on a metric.
        spins = (
            backend_named(self.ranks[0].introduction.backend).is_asynchronous and self.ranks[0].world_size > 1
        )
        self._stillness = Stillness(time.perf_counter() - self.started, spins)

    def ask(self, deadline: float, request: Request) -> list[Answer | None]:
        """Each rank's answer, or None for one that has gone without a word."""
        if self._slices:
            slices, self._slices = self._slices, []
            if not self._sliced_answer or self._sliced_answer.ended:
                self._tree.signal(signal.SIGCONT)  # so that it can exit
            return [self._sliced_answer and without_pauses(self._sliced_answer, slices)]
        start = heard = time.monotonic()
        if start > deadline:
            raise OutOfTime(self.name, 0.0)
        for rank in self.ranks:
            with contextlib.suppress(OSError):  # it is found dead below
                send(rank.connection, request)
        self._tree.signal(signal.SIGCONT)
        self._stillness.restart()
        answers: dict[Any, Answer | None] = {}
        while waiting := [rank.connection for rank in self.ranks if rank.connection not in answers]:
            for ready in wait([*waiting, self._listener], _POLL_SECONDS):
                if not isinstance(ready, Connection):
                    self._accept()
                    continue
                message, heard = receive(ready), time.monotonic()
                if not isinstance(message, Progress):
                    answers[ready] = message
                    self.held_back = self.held_back or (message and message.held_back)
                elif ready is self.ranks[0].connection:
                    self.progressed(message.steps)
            self.hosts.check()
            self.while_waiting()
            if None in answers.values() or self._tree.exit_code():
                break  # the other ranks may wait for the dead one for ever
            is_late = time.monotonic() > min(deadline, heard + self.silence_seconds)
            if len(answers) < len(self.ranks) and self.notices_hangs and self.hangs():
                raise OutOfTime(self.name, time.monotonic() - heard, self.where())
            if len(answers) < len(self.ranks) and is_late:
                raise self._late(time.monotonic() - (heard if self.notices_hangs else start))
        return [answers.get(rank.connection) for rank in self.ranks]

    def run_slice(self, request: Request, seconds: float, deadline: float) -> bool:
        """Let the only rank work for about this long. Once this returns True, `ask` has the request's answer."""
        connection, pid = self.ranks[0].connection, self.ranks[0].introduction.pid
        if not self._slices:
            with contextlib.suppress(OSError):  # it is found dead below
                send(connection, request)
        start, is_answered = time.perf_counter(), False
        self._tree.signal(signal.SIGCONT)
        while not is_answered:
            if connection.poll(max(start + seconds - time.perf_counter(), _SLICE_POLL_SECONDS)):
                self._sliced_answer = receive(connection)
                is_answered = not isinstance(self._sliced_answer, Progress)
            elif time.monotonic() > deadline:
                raise self._late(
                    sum(end - begin for begin, end in self._slices) + time.perf_counter() - start
                )
            elif is_in_parallel_operator(pid):
                break
        self._slices.append((start, time.perf_counter()))
        self.freeze()
        return is_answered

    def freeze(self) -> None:
        self._tree.signal(signal.SIGSTOP)

    def kill(self) -> None:
        self._tree.stop()

    def processor_seconds(self) -> float:
        return self._tree.processor_seconds()

    def hangs(self) -> bool:
        return self._stillness.is_due and self._stillness.is_hang(self._statuses(), self._tree.members())

    def where(self) -> str:
        """Each rank's step and phase, and the stacks of all processes."""
        ranks = {
            rank.index: (rank.introduction.pid, status) for rank, status in zip(self.ranks, self._statuses())
        }
        return hang_report(ranks, self._tree.members(), self.settings.stack_file)

    def has_failed(self) -> bool:
        """Call this once the script has stopped taking steps."""
        return bool(self._tree.wait(time.monotonic() + EXIT_SECONDS))

    def failure(self, steps: int) -> TrialError:
        """Why the script ended after that many steps."""
        check_space(self._tree.folder)
        if program := remote.blocked(self._tree.folder):
            return TrialInputError(self.name, remote.refusal(program))
        if self.has_failed():
            status = min(self._statuses(), default=Status())
            steps = max(steps, status.steps)
            when = f"after step {steps:,}" if steps else "before its first step"
            if steps and not self._uncaught():
                when += f", {status.phase_name}, when its memory had reached {size(status.peak_bytes)}"
            ending = f"it {how_it_ended(self._tree.exit_code() or 0)} {when}"
            if lines := out_of_memory.explanation(
                self.settings.exhaustion_file, steps + 1, self._script.memory_limit
            ):
                text = "\n".join(lines)
                return TrialRunError(self.name, self.with_output(text), Failure("MemoryError", text))
            failure = self._reported_failure(steps, ending)
            if failure.kind == "RunError" and memory_kills() > self._kills_before:
                text = f"{ending}. The kernel ran out of memory; {size(free_bytes())} are free without it"
                return KilledForMemory(self.name, self.with_output(text), Failure("MemoryError", text))
            reason = self.with_output(ending)
            hint = discarded.failure_hint(self._tree.rules, reason) if self._tree.rules else ""
            return TrialRunError(self.name, reason + hint, failure)
        if steps:
            return self._refusal(f"it ended after only {counted(steps, 'step')}; let it train for longer")
        if os.path.exists(self.settings.predicted_file):
            reason = "it called a model, but never updated its weights; give --task inference to measure that"
            return OnlyPredicts(self.name, self.with_output(reason))
        if os.path.exists(self.settings.error_file):
            why = "A step is a change of the weights, made on the main thread."
        else:
            why = (
                "The probe never saw torch being imported. It reaches Python through PYTHONPATH, so the command "
                "must not reset that variable, use python -E, -I or -S, or start a container."
            )
        return self._refusal(f"it ended and never took a step. {why}")

    def with_output(self, reason: str) -> str:
        tail = self._tree.log_tail()
        error = self._uncaught()
        if error and (lines := error.traceback.splitlines())[-1] not in tail:
            tail = "\n".join([*lines[-_TRACEBACK_LINES:], "...", *tail.splitlines()[-_TRACEBACK_LINES:]])
        # Indented and without Python's heading, so that it does not read as a crash of ipubench's own.
        tail = textwrap.indent(tail.replace("Traceback (most recent call last):\n", ""), "  | ")
        return f"{reason}\nThe end of its output:\n{tail}" if tail else reason

    def has_lost_a_peer(self) -> bool:
        """Whether it failed in a collective, as it does when a rank on another host has gone."""
        error = self._uncaught()
        return bool(error and error.is_lost_peer) or _NCCL_TIMEOUT in self._tree.log_tail()

    def collectives(self) -> list[tuple[int, int]]:
        """How many collectives each rank has entered, and the rank."""
        return [(status.collectives, rank.index) for rank, status in zip(self.ranks, self._statuses())]

    @property
    def notes(self) -> list[str]:
        """On what the script wrote. They are known after `close`."""
        return self._tree.notes

    def close(self) -> None:
        """The probe raises SystemExit in each rank. Then everything that the command started is killed."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self._tree.end_ranks({rank.introduction.pid: rank.connection for rank in self.ranks})
        finally:
            self._tree.close()
            self._listener.close()
            for rank in self.ranks:
                rank.connection.close()

    def _statuses(self) -> list[Status]:
        return [read_status(self.settings.status_file(rank.introduction.pid)) for rank in self.ranks]

    def _late(self, waited: float) -> OutOfTime:
        is_reported = waited >= min(_REPORTED_SECONDS, self.silence_seconds)
        return OutOfTime(self.name, waited, self.where() if is_reported else "")

    def _uncaught(self) -> Uncaught | None:
        """The first exception in any rank."""
        return next(iter(read_uncaught(self.settings.error_file)), None)

    def _reported_failure(self, steps: int, ending: str) -> Failure:
        error = self._uncaught()
        if not (error or steps):
            # The last one, because a wrapper may have gone on after an earlier program of its own had failed.
            error = next(reversed(read_uncaught(self._early_error_file)), None)
        if not error:
            # A program that exits by itself, as argparse does, usually gives its reason last.
            last_line = self._tree.log_tail().rpartition("\n")[2].strip()
            return Failure("RunError", f"{ending}; its last output: {last_line}" if last_line else ending)
        if error.kind == "ChildFailedError":  # torchrun's report of a rank that left no exception
            return Failure("RunError", ending)
        return Failure(error.kind, error.message, error.user_frame)

    def _expected_ranks(self) -> int:
        hosts = self.hosts
        return len(hosts.watchers[hosts.index][1]) if hosts.are_several else self.ranks[0].world_size

    def _meet(self, roster: Roster, connection: Connection) -> None:
        """A command that starts several distributed programs, one after another, meets its hosts only once."""
        with connection:
            if not self.hosts.are_several:
                self.hosts.connect(roster, lambda address: send(connection, address), self.silence_seconds)
            with contextlib.suppress(OSError):
                send(connection, None)

    def _accept(self) -> None:
        connection = Connection(self._listener.accept()[0].detach())
        self._tree.hold(connection.fileno())
        message = receive(connection)
        if message is None:
            return
        if isinstance(message, Refusal):
            raise TrialInputError(self.name, message.reason)
        if isinstance(message, Roster):
            return self._meet(message, connection)
        launched = rank_from(message.variables) if message.rank is None else None
        index, size = (launched.index, launched.world_size) if launched else message.rank
        is_other_job = any(rank.index == index or rank.world_size != size for rank in self.ranks)
        launcher = launched.launcher if launched else "torch.distributed"
        self.ranks.append(Rank(index, size, launcher, connection, message))
        self._tree.add_group_of(message.pid)
        if is_other_job:
            raise self._refusal(
                "several of its processes update weights, but they are not the ranks of one job"
            )
        if message.backend not in [backend.name for backend in all_backends()]:
            raise self._refusal(
                f"it trains on {message.backend}, and ipubench can time only CPUs, CUDA and IPUs"
            )

    def _refusal(self, reason: str) -> TrialError:
        return TrialInputError(self.name, self.with_output(reason))


def _own_port() -> dict[str, str]:
    """Two copies of a distributed script would otherwise meet on torch's default port."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    return {"PET_MASTER_PORT": port, **({"MASTER_PORT": port} if "MASTER_PORT" in os.environ else {})}
