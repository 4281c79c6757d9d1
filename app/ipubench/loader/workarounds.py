"""Everything in which the loader depends on another library's internals, because that library has no hook.

- Lightning's Trainer and Accelerate do not tell a loader its epoch, or that they are about to rebuild it as
  torch's class. So their calls are recognised on the call stack.
- torch keeps one `WorkerInfo` for each process. While worker threads run, the code of `get_worker_info` is
  replaced, so that each gets its own.

Any release can break these, so using one with a version that is not tested gives a warning.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import sys
import threading
import traceback
import warnings
from types import FrameType
from typing import Any, Callable, Iterator

from torch.utils.data._utils import worker as torch_worker

# The oldest and the newest release that the tests run with.
TESTED_VERSIONS = {
    "torch": ((2, 0), (2, 13)),
    "accelerate": ((1, 0), (1, 16)),
    **dict.fromkeys(("lightning", "pytorch_lightning"), ((2, 3), (2, 6))),
}
_ACCELERATE = "accelerate.data_loader"
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")

_thread = threading.local()
_TORCH_CODE = torch_worker.get_worker_info.__code__
_worker_threads: set[int] = set()
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.lru_cache(maxsize=None)
def warn_if_untested(package: str) -> None:
    version = getattr(sys.modules[package], "__version__", "of an unknown version")
    oldest, newest = TESTED_VERSIONS[package]
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        tested = "{}.{} to {}.{}".format(*oldest, *newest)
        warnings.warn(
            f"ipubench relies on internals of {package} {tested}, and is untested with {package} {version}",
            stacklevel=2,
        )


def framework_epoch_reader() -> Callable[[], int] | None:
    """Return a function that reads the epoch of the framework that is calling the loader, if one is.

    Counting calls of `iter()` would go wrong: after a resume the count starts again, and Lightning calls
    `iter()` before it tells the sampler the epoch, and sometimes twice for one epoch.
    """
    for module, frame in _callers():
        if module == _ACCELERATE:
            epoch: int | None = getattr(frame.f_locals.get("self"), "iteration", None)
            return None if epoch is None else functools.partial(int, epoch)
        if not module.startswith(_LIGHTNING):
            # A subclass or wrapper may be passing the call on. Any other code is running a loop of its own.
            if frame.f_code.co_name not in ("__iter__", "load_state_dict"):
                return None
        elif ".loops." in module and (trainer := getattr(frame.f_locals.get("self"), "trainer", None)):
            return functools.partial(_lightning_epoch, trainer.fit_loop.epoch_progress)
    return None


def accelerate_rebuilder() -> str | None:
    """Return the name of Accelerate's function that is building torch's loader from this one's attributes."""
    for module, frame in _callers():
        if module != _ACCELERATE:
            return None
        if frame.f_code.co_name in ("prepare_data_loader", "skip_first_batches"):
            return frame.f_code.co_name
    return None


def _lightning_epoch(progress: Any) -> int:
    """The number that Lightning gives to samplers. `Trainer.current_epoch` lags behind it during a resume."""
    return int(progress.current.processed)


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Yield each calling frame with its module's name, innermost first, starting outside the loader's package."""
    stack = (
        (str(frame.f_globals.get("__name__")), frame) for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    for module, frame in itertools.dropwhile(lambda caller: caller[0].startswith("ipubench.loader."), stack):
        if (package := module.partition(".")[0]) in TESTED_VERSIONS and package != "torch":
            warn_if_untested(package)
        yield module, frame


def set_process_worker_info(worker: int, workers: int, seed: int, dataset: Any) -> None:
    vars(_thread).clear()  # inherited if a worker thread forked this process
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker, num_workers=workers, seed=seed, dataset=dataset
    )


@contextlib.contextmanager
def thread_worker_info(worker: int, workers: int, seed: int, dataset: Any) -> Iterator[None]:
    """Make `get_worker_info()` describe this thread. torch's code is put back when the last such thread ends."""
    # Datasets import the function by name, so replacing the module's attribute would not reach them.
    function = torch_worker.get_worker_info
    _thread.info = torch_worker.WorkerInfo(id=worker, num_workers=workers, seed=seed, dataset=dataset)
    with _lock:
        _worker_threads.add(threading.get_ident())
        function.__defaults__, function.__code__ = (_thread,), _get_worker_info.__code__
    try:
        yield
    finally:
        with _lock:
            _worker_threads.remove(threading.get_ident())
            if not _worker_threads:
                function.__code__, function.__defaults__ = _TORCH_CODE, None


def call_without_worker_info(function: Callable[[Any], Any], argument: Any) -> Any:
    """Hide a thread's worker info during a call, or torch's `default_collate` would stack into /dev/shm."""
    info = vars(_thread).pop("info", None)
    try:
        return function(argument)
    finally:
        _thread.info = info


def _get_worker_info(thread: Any = None) -> Any:
    # This runs with the globals of torch's module, whose value takes priority in torch's own workers.
    return globals()["_worker_info"] or getattr(thread, "info", None)
