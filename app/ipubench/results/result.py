"""The stored result of a run. docs/measurement.md explains each field."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Tuple

from pydantic import Field, PositiveFloat, PositiveInt

from ipubench.planning.plan import Plan
from ipubench.probe.costs import CostKind
from ipubench.results.records import Part, Record


class Commit(Part):
    hash: str
    subject: str
    time: int
    dirty: bool


class Environment(Part):
    host: str
    cpu: str
    cores: int
    memory_bytes: int
    device: Optional[str]
    threads: int
    launcher: Optional[str]
    platform: str
    versions: Dict[str, str]
    commit: Optional[Commit]


class Instance(Part):
    index: int
    host: str
    samples: int
    seconds: float
    samples_per_sec: float
    loader_wait_seconds: float
    peer_wait_seconds: Optional[float]


class Speech(Part):
    padding_share: float
    served_from_cache: bool
    filtered: Dict[str, int]
    unreadable: Dict[str, int]


class OptimizerUse(Part):
    name: str
    first_learning_rate: float
    last_learning_rate: float
    """In the first and the last measured step."""


class ProfileRow(Part):
    name: str
    kind: CostKind
    ms: float
    """Milliseconds a step."""


class Timing(Part):
    """The fields of a result that come from the measured steps."""

    samples: PositiveInt
    seconds: PositiveFloat
    samples_per_sec: PositiveFloat
    interval: Tuple[float, float]
    loader_wait_fraction: float
    step_time_percentiles: Dict[str, float]
    latency_percentiles: Optional[Dict[str, Optional[float]]] = None
    updates_applied: int
    updates_skipped: int
    instances: List[Instance]
    straggler: Optional[int]
    losses: List[float]
    step_seconds: List[PositiveFloat] = Field(min_length=1)
    loader_seconds: List[float]


class Result(Timing, Record, extra="allow"):
    """A workload may add fields of its own."""

    kind: str = "train"
    started: str
    task: str = "train"
    mode: str
    backend: Optional[str]
    loader: str
    data: str
    path: Optional[str]
    compute_dtype: Optional[str]
    parameters: Optional[int]
    micro_batches_per_pass: Optional[int]
    optimizer: Optional[OptimizerUse] = None
    plan: Plan
    compile_seconds: Optional[float]
    first_batch_seconds: Optional[float]
    """For a script, both are part of the warm-up."""
    warmup_seconds: float
    peak_memory_bytes: int
    peak_device_memory_bytes: Optional[int]
    audio_seconds_per_sec: Optional[float] = None
    real_time_factor: Optional[float] = None
    tokens_per_sec: Optional[float] = None
    padded_tokens_per_sec: Optional[float] = None
    flops_per_sample: Optional[int] = None
    tflops: Optional[float]
    matmul_tflops: Optional[float]
    matmul_peak_library: Optional[str] = None
    """The library that reached `matmul_tflops`. None in older results, whose peak is that of `torch.mm`."""
    matmul_library: Optional[str] = None
    """The library that ran the model's large matrix products."""
    tf32: Optional[Dict[str, bool]] = None
    """On a GPU that has TF32, whether FLOAT32 `matmul` and `convolution` may use it."""
    speech: Optional[Speech] = None
    phases: Optional[Dict[str, float]] = None
    """The mean seconds of a step in each phase."""
    validation_seconds: Optional[float] = None
    """A script's validation passes between the measured steps, which `seconds` leaves out."""
    profile: List[ProfileRow] = Field(default_factory=list)
    steps_before: Optional[int] = None
    """The steps that came before the measured ones."""
    notes: List[str]
    no_effect: List[str]
    environment: Environment
    config: Dict[str, Any]

    def with_notes(self, *notes: str) -> Result:
        return self.model_copy(update={"notes": [*self.notes, *notes]})


class Compilation(Record):
    """What a compile-only run leaves in place of a result."""

    kind: str = "compile"
    compile_seconds: float
    plan: Plan
    environment: Environment
    config: Dict[str, Any]
