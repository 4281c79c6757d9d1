"""Contenders take turns, so that a machine whose speed drifts favours none of them."""

from __future__ import annotations

from statistics import median
from typing import Callable, Mapping


def take_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Call each contender once a round, reversing the order every round, and print the median rates."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        for name in order:
            rates[name].append(contenders[name]())
        order.reverse()
    print_rates(rates)
    return rates


def print_rates(rates: Mapping[str, list[float]]) -> None:
    for name, values in rates.items():
        print(f"  {name:<44} {median(values):>12,.2f}  ({min(values):,.2f} to {max(values):,.2f})")


def ratio(rates: Mapping[str, list[float]], ours: str, theirs: str) -> float:
    """The median over rounds of one contender's rate divided by another's."""
    return median(a / b for a, b in zip(rates[ours], rates[theirs]))


class Targets:
    """Prints figures against their targets; the exit code is 1 once any is missed."""

    def __init__(self) -> None:
        self.exit_code = 0

    def at_least(self, name: str, value: float, target: float) -> None:
        self._judge(f"{name}: {value:.3g} (target {target:g} or more)", value >= target)

    def at_most(self, name: str, value: float, target: float) -> None:
        self._judge(f"{name}: {value:.3g} (target {target:g} or less)", value <= target)

    def _judge(self, line: str, met: bool) -> None:
        print(f"{'met   ' if met else 'MISSED'} {line}", flush=True)
        if not met:
            self.exit_code = 1
