"""Count the samples that each step trained on.

Frameworks draw a batch or more ahead, so the batches drawn in a step need not be the ones that it used. Drawn
batches therefore wait in a queue, and each backward pass takes its usual share from the front.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from fractions import Fraction
from typing import Sequence

from ipubench.probe.spans import Span

_USES = ("backward", "device")


class SampleCounter:
    """Give it one rank's steps in order, without their validation passes."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[Span]] = defaultdict(deque)
        self._exhausted: set[int] = set()
        self._batches_per_backward: Fraction | None = None

    def count(self, steps: Sequence[Sequence[Span]]) -> list[int | None]:
        """None for a step that used a batch of unknown size. The first call should have several steps."""
        for spans in steps:
            # An epoch's first step also draws the batches that are read ahead, and its last step draws fewer.
            if _most_batches(spans) and not any(span.kind in ("iter", "exhausted") for span in spans):
                self._batches_per_backward = max(self._batches_per_backward or Fraction(), _ratio([spans]))
        share = self._batches_per_backward or _over_whole_epochs(steps)
        return [self._count_step(spans, share) for spans in steps]

    def _count_step(self, spans: Sequence[Span], share: Fraction) -> int | None:
        self._exhausted.update(span.epoch for span in spans if span.kind == "exhausted")
        active = {span.epoch for span in spans if span.kind == "batch"}
        for dataset, queue in self._queues.items():
            # What was read ahead of a `break` is never used.
            self._queues[dataset] = deque(
                one for one in queue if one.epoch in active or one.epoch in self._exhausted
            )
        used: dict[int, list[int | None]] = defaultdict(list)
        uses = 0
        for span in spans:
            if span.kind == "batch":
                self._queues[span.dataset].append(span)
            uses += span.kind in _USES
            # Gradients can also come from torch.autograd.grad, with no backward pass.
            if span.kind in _USES or (span is spans[-1] and not uses):
                for dataset, queue in self._queues.items():
                    while queue and len(used[dataset]) < math.ceil(share * max(uses, 1)):
                        used[dataset].append(queue.popleft().samples)
        sizes = [size for batches in used.values() for size in batches]
        return None if None in sizes else sum(filter(None, sizes))


def _most_batches(spans: Sequence[Span]) -> int:
    """Of any one dataset."""
    return max(Counter(span.dataset for span in spans if span.kind == "batch").values(), default=0)


def _ratio(steps: Sequence[Sequence[Span]]) -> Fraction:
    uses = sum(max(sum(span.kind in _USES for span in spans), 1) for spans in steps)
    return Fraction(_most_batches([span for spans in steps for span in spans]), uses)


def _over_whole_epochs(steps: Sequence[Sequence[Span]]) -> Fraction:
    """For epochs so short that every step begins or ends one."""
    starts = [at for at, spans in enumerate(steps) if any(span.kind == "iter" for span in spans)]
    return (_ratio(steps[starts[0] : starts[-1]]) if len(starts) > 1 else None) or Fraction(1)
