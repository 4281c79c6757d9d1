"""Errors of user code reach the caller with their own type, their traceback and the place they arose."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import Any, Iterator, NamedTuple


class WorkerError(RuntimeError):
    """A worker died or timed out. Unlike an error in a sample, this ends the pass."""


class Origin(Exception):
    """Shown as the cause of an error, to say what the error itself cannot."""


def locate(error: Exception, place: str) -> Exception:
    """Add `place` to an error's message, keeping its type and attributes."""
    note = f"while loading {place}"
    if isinstance(error, StopIteration):
        # Passed on as it is, it would end the epoch in silence.
        replacement = RuntimeError(f"StopIteration was raised {note}")
        replacement.__cause__ = error
        return replacement
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f" ({note})"
        error.args = (error.errno, error.strerror)
    elif len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0]} ({note})",)
    elif type(error).__str__ in (BaseException.__str__, KeyError.__str__, OSError.__str__):
        error.args = (*error.args, note)
    if note not in str(error):
        origin = Origin(note)
        origin.__cause__ = error.__cause__ or error.__context__
        error.__cause__ = origin
    return error


def name_samples(indices: Any) -> str:
    if not isinstance(indices, list):
        return f"sample {indices!r}"
    shown = ", ".join(map(str, indices[:32]))
    return f"samples [{shown}{', ...' if len(indices) > 32 else ''}]"


class RemoteError(NamedTuple):
    """An exception in a form that can always cross between processes."""

    pickled: bytes | None
    lineage: list[tuple[str, str]]
    message: str
    trace: str

    @classmethod
    def of(cls, error: BaseException, worker: int) -> RemoteError:
        pickled = None
        # Many exceptions do not survive pickling: those with their own __init__, for a start.
        for form in (error, _WithoutInit(error)):
            with contextlib.suppress(Exception):
                attempt = pickle.dumps(form)
                if str(pickle.loads(attempt)) == str(error):
                    pickled = attempt
                    break
        lineage = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
        trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        return cls(pickled, lineage, str(error), f"in DataLoader worker {worker}\n{trace.rstrip()}")

    def rebuild(self) -> BaseException:
        error: BaseException = RuntimeError(self.message)
        for attempt in (self._unpickle, self._look_up):
            with contextlib.suppress(Exception):
                candidate = attempt()
                str(candidate)  # its __str__ may need attributes that did not arrive
                error = candidate
                break
        error.__cause__ = Origin(self.trace)
        return error

    def _unpickle(self) -> BaseException:
        error: BaseException = pickle.loads(self.pickled or b"")
        return error

    def _look_up(self) -> BaseException:
        """Finds even a class defined inside a function, or else its nearest base."""
        known = {(kind.__module__, kind.__qualname__): kind for kind in _family(BaseException)}
        return _assemble(next(known[name] for name in self.lineage if name in known), (self.message,), {})


class _WithoutInit:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, (type(self._error), self._error.args, vars(self._error))


def _assemble(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _family(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
