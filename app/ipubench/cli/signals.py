"""Stopping when asked to, by way of an exception, so that processes and temporary files are cleared up."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from typing import Any, Iterator

_RETRY_SECONDS = 0.05


class _Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def signal_of(interrupt: KeyboardInterrupt) -> int:
    return interrupt.number if isinstance(interrupt, _Terminated) else signal.SIGINT


@contextlib.contextmanager
def interrupts_kept() -> Iterator[None]:
    """Python drops what a finaliser or a fork hook raises, so a signal that lands in one is sent again."""
    usual = sys.unraisablehook

    def send_again(dropped: Any) -> None:
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), signal_of(dropped.exc_value))).start()
        else:
            usual(dropped)

    sys.unraisablehook = send_again
    try:
        yield
    finally:
        sys.unraisablehook = usual


@contextlib.contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """A cancelled CI job or a closed terminal then clears up as Ctrl-C does."""

    def interrupt(number: int, _frame: object) -> None:
        raise _Terminated(number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield
