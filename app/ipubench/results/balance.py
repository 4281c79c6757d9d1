"""How evenly the ranks share the work. Ranks in lockstep all show one rate; the slow one waits least."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
from numpy.typing import NDArray

from ipubench.results.rank import RankRecord
from ipubench.results.result import Balance

UNEVEN_PERCENT = 10
"""From this gain of an even job, ranks that take turns at being slowest are worth a mention."""
_PHASE_NAMES = {
    "loader_wait": "in loading",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "other": "outside loading and the passes",
    "device": "outside loading",
}
_GROSS_RATIO, _MOSTLY = 1.2, 0.8
"""A rank is a straggler if its work takes this many times as long, and it causes this share of the waiting."""
_FEWEST_STEPS = 10
"""For the finer test, and for setting a single stall aside."""
_SMALLEST_SHARE_OF_STEP = 0.025
_STEADY_RATIO = 1.15
"""Two ranks of the ordinary image classifier were seen to differ by up to 13% for a whole run, by chance."""
_LARGE_PHASE = 0.1
_FALSE_ALARMS = 0.001

Seconds = NDArray[np.float64]


def own_work(rank: RankRecord) -> dict[str, Seconds]:
    """Each step's seconds by phase, without the waits for other ranks. Empty if those are unknown."""
    if any(step.peer_seconds is None for step in rank.steps):
        return {}
    own = np.array([step.seconds - (step.peer_seconds or 0.0) for step in rank.steps])
    if all(step.work for step in rank.steps):
        loading, forward, backward = np.array([step.work for step in rank.steps]).T
        rest = own - loading - forward - backward
        return {"loader_wait": loading, "forward": forward, "backward": backward, "other": rest.clip(0)}
    loading = np.array([step.loader_seconds for step in rank.steps])
    return {"loader_wait": loading, "device": (own - loading).clip(0)}


def find_balance(ranks: Sequence[RankRecord], work: Sequence[dict[str, Seconds]]) -> Balance | None:
    """`work` is each rank's `own_work`. None for a single rank, or where the waits are unknown."""
    if len(ranks) < 2 or not work[0] or any(own.keys() != work[0].keys() for own in work):
        return None
    count = min(len(rank.steps) for rank in ranks)
    phases = {name: np.array([own[name][:count] for own in work]) for name in work[0]}
    own: Seconds = np.sum(list(phases.values()), axis=0)
    step_seconds = max(rank.seconds / len(rank.steps) for rank in ranks)
    straggler, phase = _gross(own, phases) or _steady(own, phases, step_seconds) or (None, None)
    others = own if straggler is None else np.delete(own, straggler, axis=0)
    waits = np.array([[step.peer_seconds for step in rank.steps[:count]] for rank in ranks])
    # The rank that arrives last waits for nobody, so what it still waits is communication.
    communication = float(waits.min(axis=0).mean()) / step_seconds
    if not waits.any():  # ranks that never wait, as in inference, are only compared over the whole run
        own = own.mean(axis=1, keepdims=True)
    lost = float(np.mean(own.max(axis=0) - others.mean(axis=0)))
    return Balance(
        straggler=straggler,
        host=None if straggler is None else ranks[straggler].host,
        phase=phase,
        communication_fraction=None if "device" in phases else communication,
        even_gain_percent=100 * lost / max(step_seconds - lost, float(others.mean()), 1e-9),
    )


def straggler_place(balance: Balance) -> str | None:
    if balance.phase is None:
        return None
    return f"rank {balance.straggler} on {balance.host}, {_PHASE_NAMES[balance.phase]}"


def _excess(seconds: Seconds, rank: int) -> tuple[Seconds, Seconds]:
    """In each step, what the rank took beyond the others' median, and that median."""
    usual = np.median(np.delete(seconds, rank, axis=0), axis=0)
    return seconds[rank] - usual, usual


def _gross(own: Seconds, phases: dict[str, Seconds]) -> tuple[int, str] | None:
    """A rank that is far slower on average, even if only in some steps, as when it alone saves checkpoints."""
    if own.shape[1] >= _FEWEST_STEPS:
        stall = int(np.argmax(own.max(axis=0) - own.mean(axis=0)))
        own, phases = (
            np.delete(own, stall, 1),
            {name: np.delete(part, stall, 1) for name, part in phases.items()},
        )
    means = own.mean(axis=1)
    rank = int(means.argmax())
    lost = own.max(axis=0) - own.mean(axis=0)
    is_mostly_it = lost[own.argmax(axis=0) == rank].sum() >= _MOSTLY * lost.sum()
    if not (is_mostly_it and means[rank] > _GROSS_RATIO * np.median(np.delete(means, rank))):
        return None
    return rank, max(phases, key=lambda name: _excess(phases[name], rank)[0].mean())


def _steady(own: Seconds, phases: dict[str, Seconds], step_seconds: float) -> tuple[int, str] | None:
    """A rank that is slower in most steps: in all of its work, or in one phase beyond what the others explain."""
    ranks, steps = own.shape
    rank = int(np.median(own - np.median(own, axis=0), axis=1).argmax())
    excess, usual = _excess(own, rank)
    if steps < _FEWEST_STEPS or np.median(excess) < _SMALLEST_SHARE_OF_STEP * step_seconds:
        return None
    by_phase = {name: _excess(seconds, rank) for name, seconds in phases.items()}
    phase = max(by_phase, key=lambda name: np.median(by_phase[name][0]))
    in_phase, usual_in_phase = by_phase[phase]
    # A slower core, or a process that takes more page faults, stretches other phases too.
    stretches = [
        float(np.median(extra) / np.median(base))
        for name, (extra, base) in by_phase.items()
        if name != phase and np.median(base) > _LARGE_PHASE * np.median(usual)
    ]
    stretch = max([0.0, *stretches])
    # Hoeffding's bound for the signs, which also allows for this being the slowest of many ranks.
    needed = 0.5 + math.sqrt(math.log(ranks / _FALSE_ALARMS) / (2 * steps))
    for extra, base in ((excess, usual), (in_phase - stretch * usual_in_phase, usual_in_phase)):
        is_large = np.median(extra) > max(
            (_STEADY_RATIO - 1) * float(np.median(base)), _SMALLEST_SHARE_OF_STEP * step_seconds
        )
        if is_large and np.mean(extra > 0) >= needed:
            return rank, phase
    return None
