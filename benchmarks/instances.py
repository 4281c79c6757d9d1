"""Two one-thread instances against twice one such instance, on the default config."""

from __future__ import annotations

import sys

from benchmarks.commands import ipubench
from benchmarks.turns import Targets, ratio, take_turns


def rate(instances: int) -> float:
    flags = "--benchmark.backend=cpu", "--benchmark.threads=1", "--benchmark.steps=20"
    return float(ipubench("train", *flags, f"--instances={instances}")["samples_per_sec"])


def main() -> int:
    rates = take_turns({"one instance": lambda: rate(1), "two instances": lambda: rate(2)}, 5)
    targets = Targets()
    targets.at_least("two over twice one", ratio(rates, "two instances", "one instance") / 2, 0.85)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
