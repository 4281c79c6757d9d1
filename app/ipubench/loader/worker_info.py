"""Make `torch.utils.data.get_worker_info()` work in this loader's workers."""

from __future__ import annotations

import threading
from typing import Any, Callable

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torch.utils.data._utils import worker as torch_worker

_thread = threading.local()


def set_process_worker_info(worker: int, workers: int, seed: int, dataset: Any) -> None:
    vars(_thread).clear()  # inherited if a thread worker forked this process
    torch_worker._worker_info = _info(worker, workers, seed, dataset)


def may_ask_for_worker_info(dataset: Any) -> bool:
    """Return False only if loading a sample certainly never calls `get_worker_info()`."""
    if type(dataset) is Subset:
        return may_ask_for_worker_info(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return any(map(may_ask_for_worker_info, dataset.datasets))
    if type(dataset) in (list, tuple, range, np.ndarray, np.memmap, torch.Tensor, TensorDataset):
        return False
    # Not inherited, because a subclass may add code that does ask.
    return vars(type(dataset)).get("uses_worker_info") is not False


def set_thread_worker_info(worker: int, workers: int, seed: int, dataset: Any) -> None:
    # torch stores one WorkerInfo per process, and datasets import the function by name, so the only way
    # to give each thread its own is to replace the function's code. Other threads see no change.
    torch_worker.get_worker_info.__defaults__ = (_thread,)
    torch_worker.get_worker_info.__code__ = _get_worker_info.__code__
    _thread.info = _info(worker, workers, seed, dataset)


def call_without_worker_info(function: Callable[[Any], Any], argument: Any) -> Any:
    """Hide the worker info during a call, or torch's `default_collate` would stack into /dev/shm."""
    info = vars(_thread).pop("info", None)
    try:
        return function(argument)
    finally:
        _thread.info = info


def _info(worker: int, workers: int, seed: int, dataset: Any) -> torch_worker.WorkerInfo:
    return torch_worker.WorkerInfo(id=worker, num_workers=workers, seed=seed, dataset=dataset)


def _get_worker_info(thread: Any = None) -> Any:
    # This runs with the globals of torch's module, whose value takes priority in torch's own workers.
    return globals()["_worker_info"] or getattr(thread, "info", None)
