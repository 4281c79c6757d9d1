"""What gate, compare, bisect and tune store."""

from __future__ import annotations

from typing import Any, Dict, List, Literal, Optional, Tuple

from pydantic import Field

from ipubench.probe.costs import CostKind
from ipubench.results.diagnosis import Coverage
from ipubench.results.records import JobRecord, Part, Record
from ipubench.results.statistics import Percentiles

DEFAULT_THRESHOLD = 5.0
"""In per cent: the smallest change that matters, unless `--threshold` gives another."""

Verdict = Literal["pass", "regression", "inconclusive", "not_comparable"]
BisectOutcome = Literal["found", "spread", "ambiguous", "no_slowdown", "unconfirmed"]
TuneOutcome = Literal[
    "faster", "cheaper", "unchanged", "unconfirmed", "within_latency", "over_latency", "table"
]

Effect = Literal["identical", "rounding", "random order", "lower precision"]
"""What a change does to a script's losses."""


class Side(Part):
    label: str
    runs: int
    samples_per_sec: Optional[float]
    loader_wait_fraction: Optional[float]


class ExplanationRow(Part):
    """The milliseconds of a step that one part of the job takes on each side."""

    name: str
    kind: CostKind
    base_ms: float
    candidate_ms: float

    @property
    def change_ms(self) -> float:
        return self.candidate_ms - self.base_ms


class MemoryChange(Part):
    base_bytes: int
    candidate_bytes: int
    change_percent: float
    growth_bytes: Optional[Tuple[float, float]] = None
    """By how much the base's and the candidate's peaks rise with each step; None without runs of two lengths."""


class LossChange(Part):
    """The mean absolute difference between two runs' losses, as a share of the base's loss."""

    steps: int
    difference_percent: float
    same_code_percent: Optional[float]
    """Between runs of one side; None if each side has a single run."""
    differs: bool


class Comparison(JobRecord):
    kind: str = "comparison"
    verdict: Verdict
    change_percent: Optional[float]
    interval: Optional[Tuple[float, float]]
    threshold_percent: float
    detectable_percent: Optional[float]
    cause: Optional[Literal["loader", "device"]]
    method: Literal["turns", "whole runs", "stored results"]
    base: Side
    candidate: Side
    pair_changes_percent: List[float]
    differences: List[str]
    notes: List[str]
    coverage: Optional[Coverage] = None
    micro_batches_per_pass: Optional[int] = None
    """The pass size to which the gate pinned both sides."""
    matmul_libraries: Tuple[Optional[str], Optional[str]] = (None, None)
    """What ran the base's and the candidate's matrix products; None where a side does not say."""
    packages: List[str] = Field(default_factory=list)
    """The versions that differ between the sides' Python environments."""
    explanation: List[ExplanationRow] = Field(default_factory=list)
    """Largest change first. The kinds are different views of the same time, so they do not add up."""
    explained_percent: Dict[CostKind, float] = Field(default_factory=dict)
    """The share of the slowdown that the rows of each kind account for."""
    memory: Dict[Literal["host", "device"], MemoryChange] = Field(default_factory=dict)
    loss: Optional[LossChange] = None
    failed: List[Literal["throughput", "memory", "loss"]] = Field(default_factory=list)
    """What made the verdict a regression."""
    memory_threshold_percent: Optional[float] = None
    loss_tolerance_percent: Optional[float] = None
    seconds_needed: Optional[float] = None
    """For an inconclusive gate, about what `--max-seconds` would give a verdict."""
    seconds: Optional[float] = None
    measured_seconds: Optional[float] = None
    """What a gate took until its verdict, and how much of that the measured steps of both sides took."""
    pair_steps: List[int] = Field(default_factory=list)
    """The candidate's steps in each pair."""
    long_pairs: List[int] = Field(default_factory=list)
    """Their positions, from 0."""
    reason: Optional[str] = None
    """Why a gate is inconclusive. It is also among the notes."""
    commits: Optional[Tuple[str, str]] = None
    """The base's and the candidate's, if each side is a commit."""
    gate_arguments: List[str] = Field(default_factory=list)
    """The arguments that chose a gate's sides and limits."""


class BisectStep(Part):
    """One gate of a search. Commits are full hashes."""

    base: str
    commit: str
    label: str
    comparison: Optional[Comparison] = None
    error: Optional[str] = None
    """Why the commit does not run."""


class Bisection(JobRecord):
    kind: str = "bisection"
    outcome: BisectOutcome
    commit: Optional[str]
    candidates: List[str]
    """The commits that may hold the slowdown, oldest first."""
    labels: Dict[str, str]
    """The short hash and subject of each candidate."""
    overall: Comparison
    confirmation: Optional[Comparison]
    """The last suspect against its parent."""
    steps: List[BisectStep]
    notes: List[str]


class BisectState(Record):
    kind: str = "bisect_state"
    steps: List[BisectStep]


class SelfTest(JobRecord):
    kind: str = "self_test"
    verdict: Verdict
    can_gate: bool
    planted_percent: float
    unchanged: Comparison
    planted: Comparison


class JobFigures(Part):
    """A row's figures in a sweep over different jobs. Times are in seconds, and None is unknown."""

    tokens_per_sec: Optional[float] = None
    latency: float
    """The median of a batch in inference, and of a step in training."""
    time_to_first_token: Optional[float] = None
    decode_tokens_per_sec: Optional[float] = None
    mfu: Optional[float] = None
    """From 0 to 1."""
    intervals: Dict[str, Tuple[float, float]]
    """The 95% intervals of those and of `samples_per_sec`. They need two processes."""
    processes: int
    peak_memory_bytes: int
    peak_device_memory_bytes: Optional[int]


class Gain(Part):
    """A change to a script, against the best before it."""

    percent: float
    effect: Optional[Effect]
    """None if it was not checked, or is none of those."""
    is_kept: bool
    one_time_seconds: Optional[float] = None
    steps_to_repay: Optional[int] = None


class Work(Part):
    """What a script's row trains, by which a sweep tells different jobs apart."""

    samples_per_step: int
    tokens_per_sample: Optional[float]
    """With padding."""
    parameters: Optional[int]
    peak_memory_bytes: Optional[int]


class Instruction(Part):
    """A change that gained, and that the user must make by hand."""

    text: str
    gain_percent: float
    reason: str
    """Why it is not in the patch."""


class Lead(Part):
    """Something in a script that only its author can make cheaper."""

    what: str
    fix: str
    most_speedup: Optional[float]
    """The ratio of rates if it took no time at all; None if it takes nearly all of a step."""


class TrialRow(Part):
    settings: Dict[str, Any]
    """What differs from the starting config."""
    status: Literal["ok", "dropped", "failed", "timeout", "rejected"]
    samples_per_sec: Optional[float] = None
    loader_wait_fraction: Optional[float] = None
    backend: Optional[str] = None
    seconds: float
    error: Optional[str] = None
    latency_percentiles: Optional[Percentiles] = None
    """For inference, in seconds."""
    matmul_library: Optional[str] = None
    figures: Optional[JobFigures] = None
    tried: Dict[str, Any] = Field(default_factory=dict)
    """For a script, the settings that are new in this trial."""
    gain: Optional[Gain] = None
    work: Optional[Work] = None

    @property
    def p99(self) -> float | None:
        return (self.latency_percentiles or {}).get("p99")


class ScalingRow(Part):
    instances: int
    samples_per_sec: float
    efficiency: float


class Tuning(JobRecord):
    kind: str = "tuning"
    outcome: TuneOutcome
    best: Dict[str, Any]
    changes: Dict[str, Any]
    confirmation: Optional[Comparison]
    trials: List[TrialRow]
    scaling: List[ScalingRow]
    notes: List[str]
    max_latency_seconds: Optional[float] = None
    command: Optional[str] = None
    """The script's. This and the fields below are for a script alone."""
    patch: Optional[str] = None
    patch_file: Optional[str] = None
    effect: Optional[Effect] = None
    """Of the patch."""
    instructions: List[Instruction] = Field(default_factory=list)
    leads: List[Lead] = Field(default_factory=list)


class TuneState(Record):
    kind: str = "tune_state"
    search: str
    """A digest of the config, the machine and the searched values."""
    trials: List[TrialRow]
