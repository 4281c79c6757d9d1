"""An exception as plain data, which can leave a worker process and be reported without a traceback."""

from __future__ import annotations

import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Sequence

from ipubench.errors import InputError, RunError

_LIBRARY_PATHS = (
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<",  # such as <frozen importlib._bootstrap>
)


@dataclass(frozen=True)
class Failure:
    bad_input: bool
    message: str
    user_frame: str | None = None
    """The innermost line of the user's own code that the exception passed through."""

    @classmethod
    def of(cls, error: BaseException, user_modules: Sequence[str]) -> Failure:
        # ipubench's loader adds the worker's traceback to the message, and keeps the original in this attribute.
        message = getattr(error, "worker_message", str(error)).strip()
        if isinstance(error, (InputError, RunError)):
            return cls(isinstance(error, InputError), message)
        if isinstance(error, SyntaxError):
            return cls(False, f"SyntaxError: {error.msg}", f"{error.filename}, line {error.lineno}")
        return cls(False, f"{type(error).__name__}: {message}", _user_frame(error, user_modules))

    def __str__(self) -> str:
        return f"{self.message}\n  at {self.user_frame}" if self.user_frame else self.message

    def as_error(self) -> InputError | RunError:
        return (InputError if self.bad_input else RunError)(str(self))


def _user_frame(error: BaseException, user_modules: Sequence[str]) -> str | None:
    # The user's package may be installed among the libraries.
    user_files = {getattr(sys.modules.get(name), "__file__", None) for name in user_modules}
    for frame in _frames_from_innermost(error) if user_modules else ():
        if frame.filename in user_files or not frame.filename.startswith(_LIBRARY_PATHS):
            return f"{frame.filename}, line {frame.lineno}, in {frame.name}"
    return None


def _frames_from_innermost(error: BaseException) -> Iterator[traceback.FrameSummary]:
    yield from reversed(getattr(error, "worker_frames", ()))
    yield from reversed(traceback.extract_tb(error.__traceback__))
    if error.__cause__:
        yield from _frames_from_innermost(error.__cause__)
