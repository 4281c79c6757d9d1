"""How a run reports its progress."""

from __future__ import annotations

from ipubench.planning.plan import Plan


class Observer:
    """The base class ignores every event."""

    def planned(
        self, plan: Plan, backend: str | None, loader: str, notes: list[str], no_effect: list[str]
    ) -> None:
        """Called before the model is built. The result will hold these notes too."""

    def expects(self, seconds: float) -> None:
        """An estimate of the whole run's length; a better one may follow."""

    def stepped(self, number: int, seconds: float, loss: float | None) -> None:
        """A step has ended; `number` counts from 1, warm-up included."""
