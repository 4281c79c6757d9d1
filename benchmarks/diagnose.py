"""Does `diagnose` find a planted bottleneck, and its rate?"""

from __future__ import annotations

import sys
import time

from benchmarks import planted
from benchmarks.commands import ipubench
from benchmarks.turns import Targets

# The side that is slow, its delays, and the rate that they allow: two workers; micro-batches of 8.
CASES = [("loader", (10, 1), 2 / 0.010), ("device", (0, 50), 8 / 0.050)]


def main() -> int:
    targets = Targets()
    for side, delays, rate in CASES:
        start = time.monotonic()
        found = ipubench("diagnose", *planted.flags(*delays), "--train_iterator.num_workers=2")
        print(f"planted {side} at {rate:g}: {found['bottleneck']}, {found['rates']}")
        targets.at_least("right verdict", found["bottleneck"] == side, 1)
        targets.at_most("error of the rate, %", 100 * abs(found["rates"][side] / rate - 1), 10)
        targets.at_most("seconds", time.monotonic() - start, 90)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
