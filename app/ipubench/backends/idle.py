"""What takes the batches when only the loader is measured."""

from __future__ import annotations

from typing import Any

from ipubench.backends.protocol import StepOutcome


class NoDevice:
    def step(self, batch: Any) -> None:
        pass

    def finish(self) -> StepOutcome:
        return StepOutcome(None, 0, 0)
