"""`tune` against a full grid, on a dataset that waits 5 ms a sample, starting from no workers.

The grid is `tune --vary`, so its trials are as short as the search's, and it drops clear losers as early.
"""

from __future__ import annotations

import sys
import time

from benchmarks import planted
from benchmarks.commands import ipubench
from benchmarks.turns import Targets, ratio, take_turns

GRID = (
    "train_iterator.num_workers=0,2,4,8,16,32",
    "train_iterator.worker_mode=auto,thread",
    "benchmark.threads=1,2",
    "train_iterator.batch_size=8,16",
)


def main() -> int:
    start = [*planted.flags(sample_ms=5, forward_ms=10), "--train_iterator.num_workers=0"]
    begun = time.monotonic()
    tuned = ipubench("tune", *start)
    tune_seconds = time.monotonic() - begun
    grid = ipubench("tune", *start, *(f"--vary={axis}" for axis in GRID), "--max-seconds=3600")
    grid_seconds = sum(row["seconds"] for row in grid["trials"])
    best = max(grid["trials"], key=lambda row: row["samples_per_sec"] or 0)["settings"]
    print(f"tune: {len(tuned['trials'])} trials and confirmation in {tune_seconds:.0f} s: {tuned['changes']}")
    print(f"grid: {len(grid['trials'])} trials in {grid_seconds:.0f} s: {best}")

    def with_settings(settings: dict[str, object]) -> list[str]:
        return [*start, *(f"--{key}={value}" for key, value in settings.items())]

    def rate(settings: dict[str, object]) -> float:
        return float(ipubench("train", *with_settings(settings), "--benchmark.steps=300")["samples_per_sec"])

    rates = take_turns({"tune's pick": lambda: rate(tuned["changes"]), "grid's best": lambda: rate(best)}, 3)
    again = ipubench("tune", *with_settings(tuned["changes"]))
    print(f"from the pick: {again['outcome']}, {again['changes']}")
    targets = Targets()
    targets.at_least("pick over the grid's best", ratio(rates, "tune's pick", "grid's best"), 0.95)
    targets.at_most("time over the grid's", tune_seconds / grid_seconds, 0.5)
    targets.at_most("gains claimed from the pick", again["outcome"] == "faster", 0)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
