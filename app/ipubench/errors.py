"""The failures that a command reports in one message, and every exit code."""

from __future__ import annotations

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    REGRESSION = 1
    BAD_INPUT = 2
    INCONCLUSIVE = 3
    NOT_COMPARABLE = 4
    FAILED = 5


class InputError(ValueError):
    """Bad input or set-up; nothing ran."""


class RunError(RuntimeError):
    """The run failed or is invalid."""
