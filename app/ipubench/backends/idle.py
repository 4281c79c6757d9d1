"""What takes the batches when only the loader is measured."""

from __future__ import annotations

from typing import Any

from ipubench.backends.protocol import Outcome


class NoDevice:
    def step(self, batch: Any) -> None:
        pass

    def finish(self) -> Outcome:
        return Outcome(None, 0, 0)
