"""An assembled run, ready to take steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator

from ipubench.backends.batches import sample_count
from ipubench.backends.protocol import Executor
from ipubench.config import Config
from ipubench.launch.group import Group
from ipubench.measure.loop import Device, Step, timed_steps
from ipubench.measure.window import check_loss
from ipubench.planning.plan import Plan, prefetch


@dataclass(frozen=True)
class Job:
    config: Config
    plan: Plan
    group: Group
    backend_name: str | None
    loader_name: str
    backend: Executor | None
    device: Device
    """What takes the steps: the backend, if there is one."""
    batches: Iterator[Any]
    parameters: int | None
    first_batch_seconds: float
    compile_seconds: float
    no_effect: list[str]
    notes: list[str]

    @property
    def batches_ahead(self) -> int:
        """The most that the loader can have ready."""
        return (
            0 if self.config.benchmark.mode == "device" else prefetch(self.config, self.loader_name).batches
        )

    def steps(self, batches: Iterator[Any] | None = None) -> Iterator[Step]:
        for step in timed_steps(batches or self.batches, self.device, sample_count):
            check_loss(step)
            yield step
