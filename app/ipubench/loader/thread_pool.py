"""A pool of worker threads. The background prefetcher is a pool of one that sets no worker info."""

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
from ipubench.loader.errors import WorkerError
from ipubench.loader.fetch import EpochStart, Fetcher, Task, WorkerSpec
from ipubench.loader.worker_info import may_ask_for_worker_info, set_thread_worker_info
from ipubench.loader.worker_pool import Reply, WorkerPool


class ThreadPool(WorkerPool):
    def __init__(self, spec: WorkerSpec, seed: int, allocator: Callable[[], Allocate]) -> None:
        super().__init__(spec)
        self._allocator = allocator
        workers = range(len(self.pending))
        self._inboxes: list[queue.SimpleQueue[EpochStart | Task | None]] = [
            queue.SimpleQueue() for _ in workers
        ]
        self._outboxes: list[queue.SimpleQueue[Reply]] = [queue.SimpleQueue() for _ in workers]
        self._ready: list[Reply] = []
        # Daemons, so that a sample which never returns cannot keep the program from exiting.
        self._threads = [
            threading.Thread(
                target=self._worker_loop, args=(spec, n, seed + n), name=f"loader-{n}", daemon=True
            )
            for n in workers
        ]
        for thread in self._threads:
            thread.start()

    def _worker_loop(self, spec: WorkerSpec, worker: int, seed: int) -> None:
        _use_one_core()
        # An iterable dataset holds a position, and worker_init_fn may narrow it to this worker's part.
        own_copy = spec.iterable and spec.config.num_workers > 1
        if own_copy:
            spec = dataclasses.replace(spec, dataset=copy.copy(spec.dataset))
        fetcher = Fetcher(spec, worker)
        if spec.config.num_workers and (spec.worker_init_fn or may_ask_for_worker_info(spec.dataset)):
            set_thread_worker_info(worker, spec.config.num_workers, seed, spec.dataset)
            fetcher.initialise_worker()
        while (message := self._inboxes[worker].get()) is not None and not self.stopped:
            if isinstance(message, Task):
                self._outboxes[worker].put(self._run_task(fetcher, message))
                continue
            if own_copy:
                fetcher.set_dataset_epoch(message)
            fetcher.begin(message)

    def _run_task(self, fetcher: Fetcher, task: Task) -> Reply:
        try:
            return fetcher.fetch(task, self._allocator())
        except BaseException as error:
            return error

    def _send(self, worker: int, message: EpochStart | Task) -> None:
        self._inboxes[worker].put(message)

    def _wait(self, worker: int, seconds: float) -> bool:
        try:
            self._ready.append(self._outboxes[worker].get(timeout=seconds))
        except queue.Empty:
            return False
        return True

    def _collect(self, worker: int) -> Reply:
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
    """Limit this thread to one OpenMP thread, or the workers' OpenMP threads would oversubscribe the cores.

    OpenMP's own setting is per thread, whereas torch.set_num_threads would affect other threads too.
    """
    torch.get_num_threads()  # torch sets a thread's count on first use, which must not come later
    with contextlib.suppress(OSError, AttributeError):  # a torch built without OpenMP
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
