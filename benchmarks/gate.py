"""Real gates on a clone of this repository: unchanged, and with a 10% slowdown planted in its code.

Arguments are passed on to `ipubench gate`.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks import ROOT
from benchmarks.commands import ipubench
from benchmarks.turns import Targets

GATES = 10
SWITCH = "os.environ.get(VARIABLE, 0)"


def main() -> int:
    verdicts: dict[str, Counter[str]] = {"unchanged": Counter(), "slowed": Counter()}
    longest = 0.0
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "--quiet", str(ROOT), folder], check=True)
        file = Path(folder, "app/ipubench/measure/planted.py")
        code = file.read_text()
        assert SWITCH in code
        for _ in range(GATES):
            for name, text in (("unchanged", code), ("slowed", code.replace(SWITCH, "0.1"))):
                file.write_text(text)
                start = time.monotonic()
                found = ipubench(
                    "gate", "--base=HEAD", "--config=configs/train.yaml", *sys.argv[1:], folder=Path(folder)
                )
                seconds = time.monotonic() - start
                longest = max(longest, seconds)
                verdicts[name][found["verdict"]] += 1
                pairs = " ".join(f"{change:+.1f}" for change in found["pair_changes_percent"])
                print(f"{name:<10} {found['verdict']:<13} {seconds:3.0f} s  pairs, %: {pairs}", flush=True)
    print({name: dict(counts) for name, counts in verdicts.items()})
    targets = Targets()
    targets.at_most("false alarms", verdicts["unchanged"]["regression"], 0)
    targets.at_least("slowdowns caught", verdicts["slowed"]["regression"], 0.9 * GATES)
    targets.at_most("longest gate, with start-up and clearing up, s", longest, 185)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
