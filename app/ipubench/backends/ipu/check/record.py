"""The stored record of `ipubench check`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional, Tuple

from pydantic import Field

from ipubench.results.records import JobRecord, Part


class Problem(Part):
    what: str
    where: str
    """The module with the file and line, or a config key."""
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.what}\n    in {self.where}" + (f"\n    {self.fix}" if self.fix else "")


@dataclass(frozen=True)
class Problems:
    """Collects the problems of one check, in the order in which they are found."""

    certain: List[Problem] = field(default_factory=list)
    unconfirmed: List[Problem] = field(default_factory=list)

    def add(self, what: str, where: str, fix: str = "", *, is_certain: bool = False) -> None:
        (self.certain if is_certain else self.unconfirmed).append(Problem(what=what, where=where, fix=fix))


class MemoryUse(Part):
    """Lower bounds, in bytes on the chip."""

    weights: int
    accumulators: int
    optimizer_state: int
    stash: int

    @property
    def total(self) -> int:
        return self.weights + self.accumulators + self.optimizer_state + self.stash


class Stage(Part):
    start: str
    """The path of the module that starts it; empty for the first stage."""
    ipu: int
    flops: int
    """Of one micro-batch: the forward pass, and in training the backward pass too."""
    parameters: int
    memory: MemoryUse


class Ipu(Part):
    """The sums over an IPU's stages."""

    index: int
    flops: int
    memory: MemoryUse
    memory_bytes: int
    cannot_fit: bool


class Check(JobRecord):
    kind: str = "check"
    model: str
    problems: List[Problem]
    """Each of these certainly stops the model."""
    unconfirmed: List[Problem]
    traced: bool
    """The forward pass was traced to its end. Otherwise there are no stages."""
    ipu_bytes: int = Field(gt=0)
    stages: List[Stage] = Field(default=[])
    """Those of the proposed pipeline where `--ipus` was given, and otherwise those of the config."""
    ipus: List[Ipu] = Field(default=[])
    balance: Optional[float] = None
    """The mean IPU's FLOPs divided by the busiest one's."""
    configured_balance: Optional[float] = None
    """With `--ipus`, the balance of the config's own cuts, if they use as many IPUs."""
    fill_share: Optional[float] = None
    """The share of a step's time that is lost to filling and draining the pipeline."""
    proposed_pipeline: Optional[List[Tuple[str, int]]] = None
    proposed_options: Dict[str, Any] = Field(default={})
    """Other keys of `ipu_options` that must change with the proposed pipeline."""
    fewest_ipus: Optional[int] = None
    """Where memory is short: the fewest IPUs that are not ruled out, which the proposed pipeline then uses."""
    notes: List[str] = Field(default=[])
    config: Dict[str, Any] = Field(default={})
