"""Two one-thread instances against twice one such instance, on the default config.

Two unrelated runs side by side show how much of any loss is the machine's own. Arguments are overrides.
"""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.commands import ipubench
from benchmarks.turns import Targets, ratio, take_turns

FLAGS = (
    "--benchmark.backend=cpu",
    "--benchmark.threads=1",
    "--benchmark.warmup_steps=2",
    "--benchmark.steps=12",
)
ROUNDS = 10
ONE, TWO, UNRELATED = "one instance", "two instances", "two unrelated runs at once"


def rate(instances: int) -> float:
    return float(ipubench("train", *FLAGS, *sys.argv[1:], f"--instances={instances}")["samples_per_sec"])


def unrelated() -> float:
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(rate, [1, 1]))


def main() -> int:
    rates = take_turns({ONE: lambda: rate(1), TWO: lambda: rate(2), UNRELATED: unrelated}, ROUNDS)
    print(f"unrelated runs over twice one: {ratio(rates, UNRELATED, ONE) / 2:.2f}")
    targets = Targets()
    targets.at_least("two instances over twice one", ratio(rates, TWO, ONE) / 2, 0.85)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
