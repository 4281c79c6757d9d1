"""How well the report's history analysis does on simulated histories. Nothing here is timed.

Each has 100 runs with 3% noise, and one run in twenty is a spike of 10% to 40%, mostly a slow one.
"""

from __future__ import annotations

import sys
from collections import Counter

import numpy as np

from benchmarks.turns import Targets
from ipubench.analysis.history.changes import find_trend

HISTORIES = 1000
RUNS = 100
SHAPES = (("flat", 0), ("step", 5), ("step", 10), ("drift", 5), ("drift", 10), ("short drift", 10))


def measured(levels: np.ndarray, random: np.random.Generator) -> list[float]:
    count = len(levels)
    spikes = random.uniform(0.1, 0.4, count) * random.choice([-1, 1], count, p=[0.8, 0.2])
    return list(levels * random.normal(1, 0.03, count) * (1 + spikes * (random.random(count) < 0.05)))


def outcomes(shape: str, percent: float, histories: int, seed: int = 0) -> Counter[str]:
    """How many histories got each kind of mark. A step is `placed` if a commit within 3 of it is named."""
    random, found = np.random.default_rng(seed), Counter()
    for _ in range(histories):
        length = {"drift": RUNS, "short drift": 40}.get(shape, 1)
        at = int(random.integers(10, RUNS - 8 - length)) if length < RUNS else 0
        progress = np.clip((np.arange(RUNS) - at + 1) / length, 0, 1)
        changes = find_trend(measured(100 - percent * progress, random), 1.0).changes
        found.update({f"{'clear' if one.is_clear else 'probable'} {one.kind}" for one in changes})
        found.update({"marked": bool(changes), "marked twice": len(changes) > 1})
        if shape == "step":
            # Of all marks, only a clear drift names no commit.
            named = [one for one in changes if one.kind == "step" or not one.is_clear]
            found["placed"] += any(abs(one.at - at) <= 3 for one in named)
            found["in the range"] += any(one.last_before < at <= one.first_after for one in changes)
    return found


def main() -> int:
    shares = {}
    for shape, percent in SHAPES:
        found = outcomes(shape, percent, HISTORIES)
        shares[shape, percent] = share = Counter({name: 100 * found[name] / HISTORIES for name in found})
        print(f"{shape} of {percent}%:", ", ".join(f"{name} {share[name]:.1f}%" for name in sorted(share)))
    targets = Targets()
    targets.at_least("5% steps placed within three commits, %", shares["step", 5]["placed"], 90)
    targets.at_most("flat histories with a mark, %", shares["flat", 0]["marked"], 5)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
