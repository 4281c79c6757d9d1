"""Give both sides of a gate the same number of micro-batches in a pass.

A backend may choose that number from the free memory, and the side that starts second sees less of it.

The matrix library needs no such pinning. Its choice depends only on the processor, the config, torch and the
code, so the sides agree unless their own difference changes it, and pinning would hide that from the gate.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

from ipubench.config import flatten
from ipubench.jobs.config.whole_runs import WholeRuns
from ipubench.jobs.trial import TrialInfo, TrialSpec

_KEY = "benchmark.micro_batches_per_pass"


@dataclass(frozen=True)
class Agreement:
    specs: tuple[TrialSpec, TrialSpec]
    infos: tuple[TrialInfo, TrialInfo]
    """With what a side of an older revision left out, and the size that each side now has."""

    @property
    def sizes(self) -> list[int | None]:
        return [info.micro_batches_per_pass for info in self.infos]


def pin_pass_size(specs: Sequence[TrialSpec], seen: Sequence[TrialInfo], deadline: float) -> Agreement:
    """`seen` is what a first pair reported. Sides whose configs differ may rightly choose different sizes."""
    old, new = (flatten(info.config) for info in seen)
    sizes = {info.micro_batches_per_pass for info in seen}
    reported = all(info.run_steps for info in seen)
    infos = list(seen)
    if all(new.get(key, value) == value for key, value in old.items()):
        infos = [
            info if info.run_steps else _ask_alone(spec, info, deadline) for spec, info in zip(specs, seen)
        ]
        smallest = min(info.micro_batches_per_pass or 0 for info in infos) or None
        infos = [replace(info, micro_batches_per_pass=smallest) for info in infos]
    elif len(sizes) > 1 or not reported:
        infos = [_ask_alone(spec, info, deadline) for spec, info in zip(specs, seen)]
    base, candidate = (
        replace(spec, overrides={**spec.overrides, _KEY: info.micro_batches_per_pass})
        if info.micro_batches_per_pass and config.get(_KEY) is None
        else spec
        for spec, info, config in zip(specs, infos, (old, new))
    )
    return Agreement((base, candidate), (infos[0], infos[1]))


def _ask_alone(spec: TrialSpec, seen: TrialInfo, deadline: float) -> TrialInfo:
    """Run one step with the machine to itself. Any revision's result has the pass size and the epoch's length."""
    run = WholeRuns(
        replace(spec, overrides={**spec.overrides, "benchmark.warmup_steps": 0}, whole_run_steps=1)
    )
    run.turn(1, deadline)
    config = flatten(seen.config)
    steps = (
        seen.run_steps or config["benchmark.steps"] or config["trainer.num_epochs"] * run.info.steps_per_epoch
    )
    return replace(run.info, config=seen.config, run_steps=steps)
