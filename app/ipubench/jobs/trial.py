"""What a trial is: a job in other processes that takes a number of steps on request."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Mapping, Protocol, Sequence

from ipubench.errors import InputError, RunError
from ipubench.probe.costs import Cost
from ipubench.probe.files.rules import FileRules
from ipubench.results.statistics import Percentiles

KEPT_LOSSES = 20
"""A trial reports the losses of its first steps only, since rounding errors grow as training goes on."""
LOADER_MATTERS = 0.5
"""From this ratio of loading time to step time, batches prefetched between turns could change the rate."""


@dataclass(frozen=True)
class Script:
    """A user's training command, and how to measure it."""

    command: Sequence[str]
    steps: int | None = None
    warmup_steps: int | None = None
    samples_per_step: int | None = None
    replays_batches: bool = False
    loads_in_process: bool = False
    before_start: Callable[[], None] | None = None
    files: FileRules | None = None
    """None lets it change files in place."""


@dataclass(frozen=True)
class TrialSpec:
    """A job to measure, and how to start it."""

    name: str
    config: Path | None
    """None for a script."""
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
    script: Script | None = None

    @property
    def config_file(self) -> Path:
        assert self.config, "a script has no config"
        return self.config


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
    workers: int | None = None
    """The processes or threads that load in the background."""
    matmul_library: str | None = None


@dataclass(frozen=True)
class Observed:
    """What a trial's job has shown besides its speed."""

    peak_memory_bytes: int | None = None
    peak_device_memory_bytes: int | None = None
    losses: Sequence[float] = ()
    """Of its first steps."""
    validates: bool = False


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
    costs: Sequence[Cost] = ()
    """What the profiler found, if one was asked for."""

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

    def turn(self, steps: int, deadline: float, profile: str | None = None) -> Turn:
        """Raises OutOfTime at the deadline, which is a `time.monotonic()`, and TrialError if the job fails.

        `profile` is `phases`, `functions` or `operators`. A trial that cannot profile returns no costs.
        """

    def observed(self) -> Observed: ...

    def processor_seconds(self) -> float: ...

    def close(self) -> None: ...


class OutOfTime(Exception):
    """The deadline came after `waited` seconds of waiting for the trial `name`."""

    def __init__(self, name: str, waited: float) -> None:
        self.name, self.waited = name, waited


class Exclusive(Exception):
    """No second process could hold this job's device."""


class JobEnded(Exception):
    """A script reached its end during a turn. `error` is for where it took too few steps to measure."""

    def __init__(self, error: TrialError) -> None:
        self.error = error


class TrialError(Exception):
    """A trial failed. The message is the trial's name and then `reason`."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.name, self.reason = name, reason


class TrialInputError(TrialError, InputError):
    pass


class TrialRunError(TrialError, RunError):
    pass


def error_from(name: str, message: Mapping[str, Any]) -> TrialError:
    """The exception for an error message of the trial protocol."""
    return (TrialInputError if message["bad_input"] else TrialRunError)(name, message["error"])
