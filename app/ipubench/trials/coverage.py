"""Make a measurement cover the whole job: costs that come once an epoch, or once in some hundred steps."""

from __future__ import annotations

from dataclasses import replace
from statistics import median
from typing import Sequence

from ipubench.jobs.trial import TrialInfo, Turn

_EXTRA_SHARE = 0.6
"""The part of the affordable steps to spend on anything but the whole configured run."""
_SCRIPT_STEPS = 600
"""For a script, whose length is unknown: enough to meet a cost that comes once in some hundred steps."""
_SLOW_SCRIPT_SHARE = 0.35
"""The part to spend where not even half of those fit. The time is then better spent on more pairs."""


def steps_to_cover(info: TrialInfo, affordable: float) -> int:
    """How many steps to measure, if there is time for `affordable`.

    That is the configured run, lengthened to one epoch if that is cheap; or else as many whole epochs as fit.
    Any window of whole epochs holds the same number of epoch starts, wherever the warm-up ended.
    """
    run, epoch, cheap = info.run_steps, info.steps_per_epoch, max(int(affordable * _EXTRA_SHARE), 1)
    if not run:
        is_slow = 2 * cheap < _SCRIPT_STEPS
        cheap = max(int(affordable * _SLOW_SCRIPT_SHARE), 1) if is_slow else min(cheap, _SCRIPT_STEPS)
    elif run <= affordable:
        return epoch if epoch and run < epoch <= cheap else run
    if epoch and epoch <= affordable:
        return epoch * max(cheap // epoch, 1)
    return cheap


def is_covered(info: TrialInfo, steps: int) -> bool:
    """Whether that many steps reach the end of the configured run, or of an epoch."""
    return any(length and steps >= length for length in (info.run_steps, info.steps_per_epoch))


def with_untimed_stalls(turns: Sequence[Turn]) -> Sequence[Turn]:
    """Count the stalls that fell between turns, while a trial was discarding prefetched batches.

    Such a trial loads more batches than it times. So every stall, timed or not, is weighted by the timed share.
    """
    usual = median(turn.seconds / turn.steps for turn in turns)
    untimed = median(turn.untimed_seconds for turn in turns)
    if not untimed:
        return turns
    timed = median(turn.seconds for turn in turns)
    share = timed / (timed + untimed)

    def adjusted(turn: Turn) -> Turn:
        inside = max(turn.seconds - 2 * usual * turn.steps, 0)
        outside = max(turn.untimed_seconds - 2 * untimed, 0)
        # Only the loader's stalls are met more often than the steps say; the model runs for timed steps.
        change = share * outside - (1 - share) * min(inside, turn.loader_seconds)
        return replace(turn, seconds=turn.seconds + change, loader_seconds=turn.loader_seconds + change)

    return [adjusted(turn) for turn in turns]
