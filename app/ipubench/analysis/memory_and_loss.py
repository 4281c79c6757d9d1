"""What else may have got worse between two sides: peak memory, and the losses of their first steps."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations, product
from statistics import fmean, median
from typing import Literal, Sequence

from ipubench.analysis.records import Comparison, LossChange, MemoryChange
from ipubench.jobs.trial import Observed

_ROUNDING_PERCENT = 1e-3
"""About what FLOAT32 sums in another order do to a loss within twenty steps."""
_BEYOND_SAME_CODE = 2
"""Losses differ if the sides are this many times further apart than any two runs of one side."""


@dataclass(frozen=True)
class Limits:
    """In per cent. Without a limit, a change is shown but fails nothing."""

    memory: float | None = None
    loss: float | None = None


def with_memory_and_loss(
    found: Comparison, base: Sequence[Observed], candidate: Sequence[Observed], limits: Limits
) -> Comparison:
    """A limit that is exceeded makes a regression. One that cannot be checked does not allow a pass."""
    memory, loss = _memory(base, candidate), _loss(base, candidate)
    failed = ["throughput"] * (found.verdict == "regression")
    if limits.memory is not None and any(one.change_percent > limits.memory for one in memory.values()):
        failed.append("memory")
    if limits.loss is not None and loss and loss.differs and loss.difference_percent > limits.loss:
        failed.append("loss")
    unchecked = []
    if limits.memory is not None and not memory:
        unchecked.append("--memory-threshold could not be checked, because a side's peak memory is unknown.")
    if limits.loss is not None and not loss:
        unchecked.append(
            "--loss-tolerance could not be checked, because the sides have no losses of the same steps."
        )
    elif (
        limits.loss is not None and loss and not loss.differs and (loss.same_code_percent or 0) > limits.loss
    ):
        unchecked.append(
            f"--loss-tolerance could not be checked, because runs of one side differ by "
            f"{loss.same_code_percent:.3g}%; seed the job, or raise the tolerance."
        )
    verdict = "regression" if failed else "inconclusive" if unchecked else found.verdict
    notes = [*found.notes, *([_loss_note(loss)] if loss and loss.differs else []), *unchecked]
    return found.model_copy(
        update={"verdict": verdict, "memory": memory, "loss": loss, "failed": failed, "notes": notes}
    )


def _memory(
    base: Sequence[Observed], candidate: Sequence[Observed]
) -> dict[Literal["host", "device"], MemoryChange]:
    found: dict[Literal["host", "device"], MemoryChange] = {}
    for where, field in (("host", "peak_memory_bytes"), ("device", "peak_device_memory_bytes")):
        peaks = [[peak for run in runs if (peak := getattr(run, field))] for runs in (base, candidate)]
        if all(peaks):
            before, after = (int(median(side)) for side in peaks)
            change = MemoryChange(
                base_bytes=before, candidate_bytes=after, change_percent=100 * (after / before - 1)
            )
            found["host" if where == "host" else "device"] = change
    return found


def _loss(base: Sequence[Observed], candidate: Sequence[Observed]) -> LossChange | None:
    # A few runs show the noise as well as many, and the number of their combinations stays small.
    sides = [[run.losses for run in runs if run.losses][:8] for runs in (base, candidate)]
    if not all(sides):
        return None
    steps = min(len(losses) for side in sides for losses in side)
    sizes = [fmean(abs(loss) for losses in side for loss in losses[:steps]) for side in sides]

    def apart(one: Sequence[float], other: Sequence[float]) -> float:
        return (
            100
            * fmean(abs(ours - theirs) for ours, theirs in zip(one[:steps], other))
            / (sizes[0] or sizes[1] or 1)
        )

    between = fmean(apart(*both) for both in product(*sides))
    within = max((apart(*both) for side in sides for both in combinations(side, 2)), default=None)
    differs = between > max(_ROUNDING_PERCENT, _BEYOND_SAME_CODE * (within or 0.0))
    return LossChange(steps=steps, difference_percent=between, same_code_percent=within, differs=differs)


def _loss_note(loss: LossChange) -> str:
    start = f"The losses differ by {loss.difference_percent:.3g}%"
    if loss.same_code_percent is None:
        return f"{start}. With one run a side, it is unknown how much two runs of the same code differ."
    same = f"differ by {loss.same_code_percent:.3g}%" if loss.same_code_percent else "agree exactly"
    return f"{start}, where runs of the same code {same}, so the two sides do not compute the same thing."
