"""Makes `torch.utils.data.get_worker_info()` answer in this loader's workers."""

from __future__ import annotations

import threading
from typing import Any, Callable

from torch.utils.data._utils import worker as torch_worker

_thread = threading.local()


def announce_process(worker: int, workers: int, seed: int, dataset: Any) -> None:
    vars(_thread).clear()  # inherited if a thread worker forked this process
    torch_worker._worker_info = _info(worker, workers, seed, dataset)


def announce_thread(worker: int, workers: int, seed: int, dataset: Any) -> None:
    # torch keeps one answer per process, and datasets import the function by name, so only a new body
    # for that very function reaches them. Every other thread gets the answer it got before.
    torch_worker.get_worker_info.__defaults__ = (_thread,)
    torch_worker.get_worker_info.__code__ = _get_worker_info.__code__
    _thread.info = _info(worker, workers, seed, dataset)


def call_unannounced(function: Callable[[Any], Any], argument: Any) -> Any:
    """In a thread that it takes for a worker, torch's `default_collate` would fill /dev/shm."""
    info = vars(_thread).pop("info", None)
    try:
        return function(argument)
    finally:
        _thread.info = info


def _info(worker: int, workers: int, seed: int, dataset: Any) -> torch_worker.WorkerInfo:
    return torch_worker.WorkerInfo(id=worker, num_workers=workers, seed=seed, dataset=dataset)


def _get_worker_info(thread: Any = None) -> Any:
    # Runs with the globals of torch's module. Those come first for torch's own forked workers.
    return globals()["_worker_info"] or getattr(thread, "info", None)
