"""Decide what a change does to training, from the losses and the batches of two copies that were seeded alike.

Some scripts amplify a rounding error a thousandfold within twenty steps, and others not at all. So no tolerance
is fixed. The script is run again with a known, harmless disturbance, and the change is measured against that.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Callable, Collection, Sequence

from ipubench.analysis.records import Effect
from ipubench.jobs.trial import KEPT_LOSSES, Observed, TrialError
from ipubench.probe.facts import Seeding
from ipubench.probe.speedups.proposal import Risk

CHECKED = Seeding(loading_seed=0)
_FLOAT32_NOISE = 2.0**-18
"""About the relative error of a FLOAT32 sum of a thousand terms."""
_BFLOAT16_NOISE = 2.0**-7
_FLOOR = 1e-6
_EARLY_STEPS = 4
"""These are also compared by themselves, before the errors have grown."""


class Rejected(Exception):
    """The change alters training, or could not be shown not to."""


def difference(losses: Sequence[float], others: Sequence[float], steps: int = KEPT_LOSSES) -> float:
    """The mean absolute difference over the first steps, as a share of the mean loss."""
    both = list(zip(losses[:steps], others))
    size = fmean(abs(loss) for loss, _ in both)
    apart = fmean(abs(loss - other) for loss, other in both) / (size or 1)
    return math.inf if math.isnan(apart) else apart


@dataclass
class TrainingCheck:
    losses: Sequence[float]
    """Of the unchanged script."""
    is_repeatable: bool
    """Whether a second copy of it gave the very same losses. On a GPU it seldom does."""
    draws_random_numbers: bool
    """Whether its forward pass does."""
    losses_with: Callable[[Seeding], Sequence[float]]
    """Runs the unchanged script once more."""
    _disturbed: dict[Seeding, Sequence[float]] = field(default_factory=dict)

    def effect(self, base: Observed, other: Observed, risks: Collection[Risk]) -> Effect:
        """Raises Rejected unless the difference is one that those risks explain."""
        if "order" not in risks:
            for number, (batch, changed) in enumerate(zip(base.fingerprints, other.fingerprints), 1):
                if batch != changed:
                    raise Rejected(
                        f"batch {number} holds other data. The dataset has state that workers do not share: a "
                        "stream that each of them would repeat, its own random generator, or an attribute that "
                        "the loop sets"
                        if "loading" in risks
                        else f"batch {number} holds other data"
                    )
        if len(other.losses) < min(len(base.losses), _EARLY_STEPS) or not base.losses:
            raise Rejected("its losses could not be seen")
        if all(loss == changed for loss, changed in zip(base.losses, other.losses)):
            return "lower precision" if "precision" in risks else "identical"
        may_round = not self.is_repeatable or not {"arithmetic", "precision", "order"}.isdisjoint(risks)
        if may_round and "precision" not in risks and self.is_rounding(base.losses, other.losses):
            return "rounding"
        noise = _BFLOAT16_NOISE * ("precision" in risks)
        may_redraw = self.draws_random_numbers and not {"arithmetic", "precision"}.isdisjoint(risks)
        if noise or may_redraw or "order" in risks:
            seeding = Seeding(int("order" in risks), 1 if may_redraw or "order" in risks else None, noise)
            if self._is_within(base.losses, other.losses, seeding, 3, [KEPT_LOSSES]):
                return "lower precision" if noise else "random order"
        step = next(at for at, both in enumerate(zip(base.losses, other.losses), 1) if both[0] != both[1])
        apart = difference(base.losses[step - 1 :], other.losses[step - 1 :])
        raise Rejected(f"the losses differ from step {step}, by {100 * apart:.2g}%")

    def is_rounding(self, losses: Sequence[float], others: Sequence[float]) -> bool:
        seeding = CHECKED._replace(weight_noise=_FLOAT32_NOISE)
        return self._is_within(losses, others, seeding, 10, [_EARLY_STEPS, KEPT_LOSSES])

    def _is_within(
        self,
        losses: Sequence[float],
        others: Sequence[float],
        seeding: Seeding,
        factor: int,
        spans: Sequence[int],
    ) -> bool:
        """Whether two copies are at most `factor` times as far apart as that disturbance moves the script."""
        if difference(losses, others) <= _FLOOR:
            return True
        if seeding not in self._disturbed:
            self._disturbed[seeding] = self.losses
            with contextlib.suppress(TrialError):
                self._disturbed[seeding] = self.losses_with(seeding)
        disturbed = self._disturbed[seeding]
        return all(
            difference(losses, others, steps) <= factor * difference(self.losses, disturbed, steps) + _FLOOR
            for steps in spans
        )
