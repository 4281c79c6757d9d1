"""Turn stop signals into exceptions, so that child processes and temporary files are cleaned up."""

from __future__ import annotations

import contextlib
import signal
import sys
from typing import Any, Iterator

_deferred: list[KeyboardInterrupt] = []


class Terminated(KeyboardInterrupt):
    """Its argument is the signal's number."""


@contextlib.contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Handle SIGTERM (a cancelled CI job) and SIGHUP (a closed terminal) like Ctrl-C."""

    def interrupt(number: int, _frame: object) -> None:
        raise Terminated(number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


@contextlib.contextmanager
def defer_ignored_interrupts() -> Iterator[None]:
    """Python ignores an exception raised in `__del__` or a fork hook. Save such an interrupt for later."""

    def defer(ignored: Any) -> None:
        if isinstance(ignored.exc_value, KeyboardInterrupt):
            _deferred.append(ignored.exc_value)
        else:
            previous(ignored)

    previous, sys.unraisablehook = sys.unraisablehook, defer
    try:
        yield
    finally:
        sys.unraisablehook = previous
        raise_deferred_interrupt()


def raise_deferred_interrupt() -> None:
    """Called at every training step and every progress report."""
    if _deferred:
        interrupt = _deferred[0]
        _deferred.clear()
        raise interrupt
