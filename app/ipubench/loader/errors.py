"""Report errors from user code with their original type, the failing sample and the worker's stack.

Every error that a dataset, a `collate_fn` or a `worker_init_fn` raises reaches the caller with two more
attributes, whichever thread or process it came from:

- `worker_message`: the original `str(error)`, before the sample's index was added.
- `worker_frames`: its stack as a list of `traceback.FrameSummary`, outermost first.
"""

from __future__ import annotations

import contextlib
import importlib
import pickle
import traceback
from typing import Any, Iterator, NamedTuple

import numpy as np


class WorkerError(RuntimeError):
    """A worker died or timed out. Unlike an error in a sample, this ends the iteration."""


class ErrorContext(Exception):
    """Attached as an error's `__cause__` to show the failing sample or the worker's traceback."""


def add_location(error: Exception, place: str) -> Exception:
    """Add `place` to an error's message, keeping its type and attributes."""
    note = f"while loading {place}"
    if isinstance(error, StopIteration):
        # Raised unchanged, it would silently end the epoch.
        replacement = RuntimeError(f"StopIteration was raised {note}")
        replacement.__cause__ = error
        vars(replacement).update(worker_message="StopIteration was raised", worker_frames=_frames(error))
        return replacement
    vars(error).setdefault("worker_message", str(error))
    vars(error)["worker_frames"] = _frames(error)
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f" ({note})"
        error.args = (error.errno, error.strerror)
    elif len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0]} ({note})",)
    elif type(error).__str__ in (BaseException.__str__, KeyError.__str__, OSError.__str__):
        error.args = (*error.args, note)
    if note not in str(error):
        context = ErrorContext(note)
        context.__cause__ = error.__cause__ or error.__context__
        error.__cause__ = context
    return error


def describe_samples(indices: Any) -> str:
    if isinstance(indices, np.ndarray):
        indices = indices.tolist()
    if not isinstance(indices, list):
        return f"sample {indices!r}"
    shown = ", ".join(map(str, indices[:32]))
    return f"samples [{shown}{', ...' if len(indices) > 32 else ''}]"


class RemoteError(NamedTuple):
    """A worker process's exception as plain data, which can always be sent to the main process."""

    classes: list[tuple[str, str]]  # module and qualified name of its class, then of each base class
    message: str
    worker_message: str
    worker_frames: list[traceback.FrameSummary]
    formatted: str  # the traceback as Python prints it, with any chained exceptions
    pickled: bytes | None  # the exception itself, if it survives pickling
    attributes: dict[str, bytes | None]  # otherwise its `args` and attributes, pickled one by one

    @classmethod
    def of(cls, error: BaseException, worker: int) -> RemoteError:
        pickled = _pickle(error)
        if pickled and str(pickle.loads(pickled)) != str(error):
            pickled = None  # its __init__ built another message from the pickled arguments
        attributes = {} if pickled else {"args": error.args, **vars(error)}
        formatted = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        return cls(
            classes=[(kind.__module__, kind.__qualname__) for kind in type(error).__mro__],
            message=str(error),
            worker_message=vars(error).get("worker_message", str(error)),
            worker_frames=vars(error).get("worker_frames") or _frames(error),
            formatted=f"in DataLoader worker {worker}\n{formatted.rstrip()}",
            pickled=pickled,
            attributes={name: _pickle(value) for name, value in attributes.items()},
        )

    def rebuild(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled) if self.pickled else self._from_fields()
            str(error)  # its __str__ may need an attribute that could not be sent
        except Exception:
            error = RuntimeError(self.message)
        vars(error).update(worker_message=self.worker_message, worker_frames=self.worker_frames)
        error.__cause__ = ErrorContext(self.formatted)
        return error

    def _from_fields(self) -> BaseException:
        """Create the exception without calling its `__init__`, whose arguments are unknown."""
        kind = next(filter(None, (_find_class(*name) for name in self.classes)))
        error = kind.__new__(kind)
        error.args = (self.message,)
        for name, value in self.attributes.items():
            if value is not None:
                object.__setattr__(error, name, pickle.loads(value))
        return error


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    # New summaries, because from Python 3.13 the extracted ones hold code objects, which cannot be pickled.
    return [
        traceback.FrameSummary(frame.filename, frame.lineno, frame.name, line=frame.line)
        for frame in traceback.extract_tb(error.__traceback__)
    ]


def _pickle(value: object) -> bytes | None:
    """Return None if `value` cannot be pickled and loaded again."""
    try:
        pickled = pickle.dumps(value)
        str(pickle.loads(pickled))
    except Exception:
        return None
    return pickled


def _find_class(module: str, name: str) -> type[BaseException] | None:
    """Search all exception classes, because one defined inside a function cannot be imported by name."""
    with contextlib.suppress(ImportError):
        module = importlib.import_module(module).__name__  # perhaps only the worker has imported it
    return {(kind.__module__, kind.__qualname__): kind for kind in _subclasses(BaseException)}.get(
        (module, name)
    )


def _subclasses(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _subclasses(child)
