"""What a trial is: a job in other processes that takes a number of steps on request."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, Protocol, Sequence

from ipubench.errors import InputError, RunError
from ipubench.measure.statistics import Percentiles


@dataclass(frozen=True)
class TrialSpec:
    """A job to measure, and how to start it."""

    name: str
    config: Path
    overrides: Mapping[str, Any]
    folder: Path = field(default_factory=Path.cwd)
    imports: Sequence[Path] = ()
    """Folders to import from before any other."""
    variables: Mapping[str, str] = field(default_factory=dict)
    instances: int = 1
    launcher: Sequence[str] = ()
    cores: Sequence[int] = ()
    """The cores to pin it to, if any."""
    python: str = sys.executable
    whole_run_steps: int | None = None
    """If the trial turns out to need whole runs, their length in place of the config's."""


@dataclass(frozen=True)
class TrialInfo:
    """What a trial says about its job. None means that it does not know, or is too old to say."""

    backend: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    """With every default filled in."""
    run_steps: int | None = None
    """The length of the configured run."""
    steps_per_epoch: int | None = None
    micro_batches_per_pass: int | None = None


@dataclass(frozen=True)
class Turn:
    """Steps that a trial took on one request."""

    samples: int
    seconds: float
    loader_seconds: float
    steps: int = 1
    untimed_seconds: float = 0.0
    """Time in which the job ran but was not timed, such as to discard prefetched batches."""
    error: float = 0.0
    """For a whole run, the relative standard error of its rate, from the scatter of its steps."""
    latencies: Sequence[float] = ()
    """In inference, of each batch."""
    latency_percentiles: Percentiles | None = None
    """In their place, for a whole run."""

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


def total(turns: Sequence[Turn]) -> Turn:
    return Turn(
        sum(turn.samples for turn in turns),
        sum(turn.seconds for turn in turns),
        sum(turn.loader_seconds for turn in turns),
        sum(turn.steps for turn in turns),
        sum(turn.untimed_seconds for turn in turns),
        latencies=[latency for turn in turns for latency in turn.latencies],
    )


class Trial(Protocol):
    """All that pairs and their statistics need. Between turns, a trial must use no processor time."""

    name: str
    info: TrialInfo
    stride: int
    """A turn should be a multiple of this many steps, because loader workers deliver in bursts."""
    step_seconds: float
    """The latest estimate; infinite if every turn is a whole run, whatever steps are asked for."""

    def turn(self, steps: int, deadline: float) -> Turn:
        """Raises OutOfTime at the deadline, which is a `time.monotonic()`, and TrialError if the job fails."""

    def processor_seconds(self) -> float: ...

    def close(self) -> None: ...


class OutOfTime(Exception):
    """The deadline came after `waited` seconds of waiting for the trial `name`."""

    def __init__(self, name: str, waited: float) -> None:
        self.name, self.waited = name, waited


class TrialError(Exception):
    """A trial failed. The message is the trial's name and then `reason`."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.reason = reason


class TrialInputError(TrialError, InputError):
    pass


class TrialRunError(TrialError, RunError):
    pass


def error_from(name: str, message: Mapping[str, Any]) -> TrialError:
    """The exception for an error message of the trial protocol."""
    return (TrialInputError if message["bad_input"] else TrialRunError)(name, message["error"])
