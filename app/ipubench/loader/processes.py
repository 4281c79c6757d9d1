"""Process workers, as the consumer sees them."""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import time
import weakref
from collections import deque
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from ipubench.loader.arena import Arena, Region
from ipubench.loader.buffers import Buffer, Pool
from ipubench.loader.channel import Channel
from ipubench.loader.crew import GRACE_SECONDS, Crew, Outcome
from ipubench.loader.failures import RemoteError, WorkerError
from ipubench.loader.fetch import Job, PassStart, Task
from ipubench.loader.wire import unpack
from ipubench.loader.worker import work

# A forked child that kept these open would hide the consumer's death from the workers.
_consumer_ends: weakref.WeakSet[Connection | socket.socket] = weakref.WeakSet()


def _close_consumer_ends() -> None:
    for end in list(_consumer_ends):
        end.close()


os.register_at_fork(after_in_child=_close_consumer_ends)


def resolve_context(context: Any) -> Any:
    if isinstance(context, str):
        methods = multiprocessing.get_all_start_methods()
        if context not in methods:
            raise ValueError(f"multiprocessing_context must be one of {', '.join(methods)}, not {context!r}")
        return multiprocessing.get_context(context)
    if context is not None and not isinstance(context, multiprocessing.context.BaseContext):
        raise TypeError(f"multiprocessing_context must be a start method or a context, not {context!r}")
    return context


@dataclass(frozen=True)
class _Worker:
    process: BaseProcess
    channel: Channel
    lifeline: Connection
    offers: deque[dict[int, Buffer]] = field(default_factory=deque)


class ProcessCrew(Crew):
    def __init__(self, job: Job, seed: int, context: Any, arena: Arena, pool: Pool) -> None:
        super().__init__(job)
        self._arena = arena
        self._pool = pool
        self._workers: list[_Worker] = []
        try:
            for worker in range(len(self.pending)):
                self._workers.append(self._start(context or multiprocessing, job, worker, seed + worker))
        except BaseException:
            self.stop()
            raise

    def _start(self, context: Any, job: Job, worker: int, seed: int) -> _Worker:
        ours, theirs = socket.socketpair()
        watched, lifeline = multiprocessing.Pipe(duplex=False)
        _consumer_ends.update((ours, lifeline))
        arguments = (job, worker, seed, theirs, watched, self._arena.file)
        process = context.Process(target=work, args=arguments, name=f"loader-{worker}", daemon=True)
        with theirs, watched:
            try:
                process.start()
            except BaseException:
                ours.close()
                lifeline.close()
                raise
        return _Worker(process, Channel(ours), lifeline)

    def _send(self, worker: int, message: PassStart | Task) -> None:
        offered = {}
        if isinstance(message, Task):
            offered = self._pool.take_one_of_each()
            self._workers[worker].offers.append(offered)
        regions = {slot: Region(buffer.offset, buffer.span.size) for slot, buffer in offered.items()}
        self._workers[worker].channel.send((message, regions))

    def _wait(self, worker: int, seconds: float) -> bool:
        try:
            return self._workers[worker].channel.wait(seconds)
        except EOFError:
            if self.stopped:
                return False
            self._workers[worker].process.join(GRACE_SECONDS)
            raise self._death(worker) from None

    def _collect(self, worker: int) -> Outcome:
        parcel, appended = self._workers[worker].channel.take()
        try:
            outcome = unpack(
                parcel, appended, self._workers[worker].offers.popleft(), self._arena, self._pool
            )
        except Exception as error:
            return error
        return outcome.rebuild() if isinstance(outcome, RemoteError) else outcome

    def _check_alive(self) -> None:
        for worker, member in enumerate(self._workers):
            if member.process.exitcode is not None:
                raise self._death(worker)

    def _death(self, worker: int) -> WorkerError:
        code = self._workers[worker].process.exitcode
        if code is None:
            cause = "it closed its connection"
        elif code >= 0:
            cause = f"exit code {code}"
        else:
            name = next((known.name for known in signal.Signals if known == -code), "unnamed")
            cause = f"killed by signal {-code} ({name})"
            if -code == signal.SIGKILL:
                cause += ", which is also how the system ends a process when memory runs out"
        return WorkerError(f"DataLoader {self._name(worker)} exited unexpectedly: {cause}")

    def _name(self, worker: int) -> str:
        return f"worker {worker} (pid {self._workers[worker].process.pid})"

    def _stop(self, deadline: float) -> None:
        try:
            for member in self._workers:
                member.channel.hang_up()
            for member in self._workers:
                member.process.join(max(0.0, deadline - time.monotonic()))
        finally:
            for member in self._workers:
                member.process.kill()
                member.lifeline.close()
        for member in self._workers:
            member.process.join(GRACE_SECONDS)
            # A worker that has not died yet could still write to the buffers it was offered.
            if member.process.exitcode is not None:
                member.process.close()
                for offered in member.offers:
                    while offered:
                        self._pool.give_back(offered.popitem()[1])
            member.offers.clear()
