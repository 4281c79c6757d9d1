"""From every instance's measured steps to the figures of the whole job."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Mapping, Sequence

import numpy as np

from ipubench.errors import RunError
from ipubench.measure.loop import Step
from ipubench.measure.result import Instance, Speech
from ipubench.measure.statistics import rate_interval

Tallies = Sequence[Mapping[str, float]]
"""The speech pipeline's totals, one for each instance."""

_REAL_WAIT = 0.2
_STALL = 2
_STRAGGLES = 1.2
"""An instance straggles when its own work takes this many times as long as the others'."""


@dataclass(frozen=True)
class Window:
    """One instance's measured steps."""

    host: str
    steps: Sequence[Step]


def figures(windows: Sequence[Window]) -> dict[str, Any]:
    """The result's fields that come from the clock: all samples over the slowest instance's time."""
    instances = [_instance(index, window) for index, window in enumerate(windows)]
    slowest = max(instances, key=lambda instance: instance.seconds)
    steps = windows[slowest.index].steps
    step_seconds = [step.seconds for step in steps]
    samples = sum(instance.samples for instance in instances)
    rate = samples / slowest.seconds
    together = zip(*(window.steps for window in windows))
    losses = ([step.loss for step in across if step.loss is not None] for across in together)
    # Gradients hold instances in step, so the one that waits longest for data sets the job's wait.
    hungriest = max(instances, key=lambda instance: instance.loader_wait_seconds)
    return {
        "samples": samples,
        "seconds": slowest.seconds,
        "samples_per_sec": rate,
        "interval": rate_interval(rate, step_seconds),
        "loader_wait_fraction": hungriest.loader_wait_seconds / slowest.seconds,
        "step_time_percentiles": {f"p{at}": float(np.percentile(step_seconds, at)) for at in (50, 90, 99)},
        "updates_applied": sum(step.applied for step in steps),
        "updates_skipped": sum(step.skipped for step in steps),
        "instances": instances,
        "straggler": _straggler(instances),
        "losses": [fmean(across) for across in losses if across],
        "step_seconds": step_seconds,
        "loader_seconds": [step.loader_seconds for step in windows[hungriest.index].steps],
    }


def had_head_start(steps: Sequence[Step], workers: int, ahead: int, first_batch_seconds: float) -> bool:
    """Whether a loader that limits the job began with batches in hand, as it does after a long compilation.

    Workers deliver in bursts, so fewer free steps than workers are no head start.
    """
    # A wait far longer than the first batch took is a stall of the machine, and a far shorter one is jitter.
    waited = [min(step.loader_seconds, _STALL * first_batch_seconds) for step in steps]
    longest = max(waited)
    waits = [wait > _REAL_WAIT * max(step.seconds, longest) for wait, step in zip(waited, steps)]
    free = waits.index(True) if any(waits) else 0
    later = waited[free:]
    gained = min(free, ahead + 1) * fmean(later)
    is_steady = sum(waits) > len(later) / (2 * max(workers, 1))
    material = max(0.1, 0.05 * math.fsum(step.seconds for step in steps))
    return free >= max(workers, 1) and is_steady and gained > material


def check_loss(step: Step) -> None:
    if step.loss is not None and not math.isfinite(step.loss):
        raise RunError(
            f"invalid run: the loss became {step.loss}; lower optimizer.lr or optimizer.loss_scaling, "
            "or look for samples that the model cannot score"
        )


def check_updates(steps: Sequence[Step]) -> None:
    skipped = sum(step.skipped for step in steps)
    if skipped and not any(step.applied for step in steps):
        raise RunError(
            f"invalid run: all {skipped} weight updates overflowed and were skipped; lower optimizer.loss_scaling"
        )


def speech_figures(warmup: Tallies, measured: Tallies, seconds: float) -> dict[str, Any]:
    """The result's fields that describe real speech. Dropped utterances count from the start of the run."""
    totals, whole_run = _summed(measured), _summed([*warmup, *measured])

    def reasons(prefix: str) -> dict[str, int]:
        return {key[len(prefix) :]: int(count) for key, count in whole_run.items() if key.startswith(prefix)}

    speech = Speech(
        padding_share=1 - totals["frames"] / totals["padded_frames"],
        served_from_cache=totals["repeated"] > 0,
        filtered=reasons("filtered."),
        unreadable=reasons("unreadable."),
    )
    return {"speech": speech, "audio_seconds_per_sec": totals["audio_seconds"] / seconds}


def _summed(tallies: Tallies) -> Counter[str]:
    totals: Counter[str] = Counter()
    for tally in tallies:
        totals.update(tally)
    return totals


def _instance(index: int, window: Window) -> Instance:
    samples = sum(step.samples for step in window.steps)
    seconds = math.fsum(step.seconds for step in window.steps)
    return Instance(
        index=index,
        host=window.host,
        samples=samples,
        seconds=seconds,
        samples_per_sec=samples / seconds,
        loader_wait_seconds=math.fsum(step.loader_seconds for step in window.steps),
        peer_wait_seconds=math.fsum(step.peer_seconds for step in window.steps),
    )


def _straggler(instances: Sequence[Instance]) -> int | None:
    """Instances in step all show one rate; the straggler is the one that never has to wait for the rest."""
    *others, last = sorted(instances, key=_own_seconds)
    return (
        last.index if others and _own_seconds(last) > _STRAGGLES * median(map(_own_seconds, others)) else None
    )


def _own_seconds(instance: Instance) -> float:
    return instance.seconds - instance.peer_wait_seconds
