"""Recognise calls from Lightning's Trainer and from Accelerate, where the right answer depends on the caller.

Neither has a hook for a loader of another class, so this module reads the call stack. It imports neither
and changes nothing in them.
"""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any, Callable, Iterator

_ACCELERATE = "accelerate.data_loader"
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def framework_epoch_reader() -> Callable[[], int] | None:
    """Return a function that reads the epoch of the framework that is calling the loader, if one is.

    Counting calls of `iter()` would go wrong: after a resume the count starts again, and Lightning calls
    `iter()` before it tells the sampler the epoch, and sometimes twice for one epoch.
    """
    for frame in _callers():
        module = _module(frame)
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
    for frame in _callers():
        if _module(frame) != _ACCELERATE:
            return None
        if frame.f_code.co_name in ("prepare_data_loader", "skip_first_batches"):
            return frame.f_code.co_name
    return None


def _lightning_epoch(progress: Any) -> int:
    """The number that Lightning gives to samplers. `Trainer.current_epoch` lags behind it during a resume."""
    return int(progress.current.processed)


def _callers() -> Iterator[FrameType]:
    """Yield the frames that led to this call, innermost first, starting outside the loader's package."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _module(frame).startswith("ipubench.loader."):
        frame = frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
