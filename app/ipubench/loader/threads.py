"""Thread workers, and the background prefetcher, which is one of them without a worker's identity."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import dataclasses
import queue
import threading
import time
from typing import Callable

import torch

from ipubench.loader.buffers import Allocate
from ipubench.loader.crew import Crew, Outcome
from ipubench.loader.failures import WorkerError
from ipubench.loader.fetch import Fetcher, Job, PassStart, Task
from ipubench.loader.worker_info import announce_thread


class ThreadCrew(Crew):
    def __init__(self, job: Job, seed: int, allocator: Callable[[], Allocate]) -> None:
        super().__init__(job)
        self._allocator = allocator
        workers = range(len(self.pending))
        self._inboxes: list[queue.SimpleQueue[PassStart | Task | None]] = [
            queue.SimpleQueue() for _ in workers
        ]
        self._outboxes: list[queue.SimpleQueue[Outcome]] = [queue.SimpleQueue() for _ in workers]
        self._ready: list[Outcome] = []
        # Daemons, so that a sample which never returns cannot keep the program from exiting.
        self._threads = [
            threading.Thread(target=self._work, args=(job, n, seed + n), name=f"loader-{n}", daemon=True)
            for n in workers
        ]
        for thread in self._threads:
            thread.start()

    def _work(self, job: Job, worker: int, seed: int) -> None:
        _use_one_core()
        # An iterable dataset holds a position, and worker_init_fn may narrow it to this worker's part.
        own_copy = job.iterable and job.config.num_workers > 1
        if own_copy:
            job = dataclasses.replace(job, dataset=copy.copy(job.dataset))
        fetcher = Fetcher(job, worker)
        if job.config.num_workers:
            announce_thread(worker, job.config.num_workers, seed, job.dataset)
            fetcher.initialise_worker()
        while (message := self._inboxes[worker].get()) is not None and not self.stopped:
            if isinstance(message, Task):
                self._outboxes[worker].put(self._attempt(fetcher, message))
                continue
            if own_copy:
                fetcher.set_dataset_epoch(message)
            fetcher.begin(message)

    def _attempt(self, fetcher: Fetcher, task: Task) -> Outcome:
        try:
            return fetcher.fetch(task, self._allocator())
        except BaseException as error:
            return error

    def _send(self, worker: int, message: PassStart | Task) -> None:
        self._inboxes[worker].put(message)

    def _wait(self, worker: int, seconds: float) -> bool:
        try:
            self._ready.append(self._outboxes[worker].get(timeout=seconds))
        except queue.Empty:
            return False
        return True

    def _collect(self, worker: int) -> Outcome:
        return self._ready.pop()

    def _check_alive(self) -> None:
        for worker, thread in enumerate(self._threads):
            if not thread.is_alive():
                raise WorkerError(f"DataLoader {self._name(worker)} exited unexpectedly")

    def _name(self, worker: int) -> str:
        return f"worker {worker} (a thread)"

    def _stop(self, deadline: float) -> None:
        for inbox in self._inboxes:
            inbox.put(None)
        for thread, outbox in zip(self._threads, self._outboxes):
            # The garbage collector can close a loader from any thread.
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
            while not outbox.empty():
                outbox.get()


def _use_one_core() -> None:
    """Or every worker would start a team of OpenMP threads, and the teams would fight for the cores.

    OpenMP's own setting belongs to the calling thread. torch.set_num_threads would reach others too.
    """
    torch.get_num_threads()  # torch sets a thread's count on first use, which must not come later
    with contextlib.suppress(OSError, AttributeError):  # a torch built without OpenMP
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
