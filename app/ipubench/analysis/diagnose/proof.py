"""Measure what a cause costs, by switching it off and on again in one process, turn after turn."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, replace

from ipubench.jobs.trial import JobEnded, Trial, Turn
from ipubench.trials.turns import Pair, Round, steps_for

SMALLEST_SHARE = 0.03
"""A cause that costs less of a step than this is left out."""
_TURN_SECONDS, _MOST_SECONDS = 0.1, 8.0
_FEWEST_ROUNDS = 6
_CLEAR_ERRORS = 4
"""Standard errors. It is this many because the estimate is checked after every round, for several switches."""
_PRECISE_ENOUGH = 0.15


@dataclass(frozen=True)
class Saving:
    """The share of a step that a speed-up saved, and its standard error."""

    share: float = 0.0
    error: float = math.inf

    @property
    def is_clear(self) -> bool:
        return self.share > max(SMALLEST_SHARE, _CLEAR_ERRORS * self.error)

    @property
    def is_ruled_out(self) -> bool:
        return self.share + 2 * self.error < SMALLEST_SHARE


def measure_saving(trial: Trial, speedup: str, deadline: float, steps: int | None = None) -> Saving:
    """`steps` is for a cost that comes once in so many steps. Then slow turns are not taken for noise."""
    end, saving = min(time.monotonic() + _MOST_SECONDS * (2 if steps else 1), deadline), Saving()
    length, fewest = steps or steps_for([trial], _TURN_SECONDS), 3 if steps else _FEWEST_ROUNDS
    taken: list[Round] = []

    def turn(is_on: bool) -> Turn:
        done = trial.turn(length, deadline, f"with {speedup}" if is_on else None)
        # Batches of padded text differ much in length, and their time goes with it.
        return replace(done, samples=int(done.counts.get("padded_tokens") or done.samples))

    if time.monotonic() + (2 * fewest + 1) * length * trial.step_seconds > (end if steps else deadline):
        return saving
    with contextlib.suppress(JobEnded):
        turn(True)  # the change itself may cost something, once
        while len(taken) < fewest or time.monotonic() + 2 * length * trial.step_seconds < end:
            turns = {is_on: turn(is_on) for is_on in ((True, False) if len(taken) % 2 else (False, True))}
            taken.append((turns[False], turns[True]))
            if len(taken) >= fewest:
                pair = Pair.of(taken)
                change = pair.overall if steps else pair.typical
                saving = Saving(-math.expm1(-change), pair.typical_error * math.exp(-change))
                if saving.is_ruled_out or (saving.is_clear and saving.error < _PRECISE_ENOUGH * saving.share):
                    break
    return saving
