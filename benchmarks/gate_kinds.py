"""Gates of twelve kinds of slowdown of about 15%, against each script's own clock with no ipubench.

`--parts diagnose` also holds a diagnosis to that clock, and `--parts tune` the gain of switching the slowdown off.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.commands import git, ipubench
from benchmarks.gate import neighbour
from benchmarks.jobs.kinds import KINDS, Kind
from benchmarks.turns import Targets

PERCENT = 15
_PARTS = ["slowed", "unchanged", "diagnose", "tune"]


def command(kind: Kind) -> list[str]:
    return [sys.executable, *kind.launcher, "train.py"]


def own_clock(folder: Path, kind: Kind, size: float, flag: str = "--clock") -> float:
    (folder / "clock.py").write_text(kind.script(True, size))
    done = subprocess.run([*command(kind)[:-1], "clock.py", flag], cwd=folder, capture_output=True, text=True)
    return max(map(float, re.findall(r"costs (-?[\d.]+)", done.stdout)))


def make_repository(folder: Path, kind: Kind) -> dict[str, float]:
    """With the tags `base`, `slowed` and `unchanged`. Returns the slowdown's size, and what it costs."""
    folder.mkdir(parents=True)
    size, cost = kind.size, own_clock(folder, kind, kind.size)
    for _ in range(3):
        if abs(cost - PERCENT) < 2:
            break
        ratio = PERCENT / (100 - PERCENT) / (max(cost, 3) / (100 - cost))
        size = kind.base_size + min(max(ratio, 0.7), 1.4) * (size - kind.base_size)
        cost = own_clock(folder, kind, size)
    # The last of those readings was chosen for being near the aim, so the truth is measured afresh.
    cost = median(own_clock(folder, kind, size) for _ in range(3))
    git(folder, "init", "-q")
    for tag in ("base", "unchanged", "slowed"):
        (folder / "train.py").write_text(f"{kind.script(tag == 'slowed', size)}# {tag}\n")
        for words in (["add", "."], ["commit", "-qm", tag], ["tag", tag]):
            git(folder, *words)
    return {"size": size, "cost": cost}


def gate(folder: Path, name: str, candidate: str, truth: float, flags: list[str]) -> dict[str, Any]:
    sides = "--base=base", f"--candidate={candidate}"
    found = ipubench("gate", *sides, *flags, "--", *command(KINDS[name]), folder=folder)
    pairs = " ".join(f"{change:+.1f}" for change in found["pair_changes_percent"])
    print(
        f"{name:<19} {truth:+5.1f}%: {found['verdict']:<12} {found['change_percent'] or 0:+5.1f}% after "
        f"{found['seconds']:.0f} s, in {found['method']}; pairs {pairs}",
        flush=True,
    )
    return found


def diagnosed_share(folder: Path, kind: Kind) -> float:
    """What a diagnosis of the slowed script gives its first cause, in per cent of a step."""
    causes = ipubench("diagnose", "--", *command(kind), folder=folder)["causes"]
    return causes[0]["share_percent"] or 0.0 if causes else 0.0


def tuned_gain(folder: Path, kind: Kind, size: float) -> float:
    """The per cent that `tune` says the slowdown costs, when a flag of the script switches it."""
    (folder / "flag.py").write_text(kind.script(False, size).replace('"b", 0', '"b", int(sys.argv[1])'))
    words = "tune", "--vary", "slow=1,0", "--", *command(kind)[:-1], "flag.py", "{slow}"
    confirmation = ipubench(*words, folder=folder)["confirmation"]
    return 100 - 100 / (1 + confirmation["change_percent"] / 100) if confirmation else 0.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `ipubench gate`.")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS[:2])
    parser.add_argument("--tries", type=int, default=2, help="gates of each unchanged script")
    parser.add_argument("--busy", action="store_true", help="gate beside a neighbour")
    parser.add_argument("--folder", type=Path, help="keep the calibrated scripts here, or use those that are")
    arguments, flags = parser.parse_known_args()
    targets, parts = Targets(), arguments.parts
    with tempfile.TemporaryDirectory() as scratch:
        root, truths = arguments.folder or Path(scratch), {}
        for name in arguments.kinds:
            if not (saved := root / f"{name}.json").exists():
                saved.write_text(json.dumps(make_repository(root / name, KINDS[name])))
            truths[name] = json.loads(saved.read_text())
        costs = {name: truth["cost"] for name, truth in truths.items()}
        with neighbour() if arguments.busy else contextlib.nullcontext():
            if "slowed" in parts:
                found = {
                    name: gate(root / name, name, "slowed", -cost, flags) for name, cost in costs.items()
                }
                targets.at_most(
                    "slowdowns that passed", sum(one["verdict"] == "pass" for one in found.values()), 0
                )
                caught = [name for name, one in found.items() if one["verdict"] == "regression"]
                close = [name for name in caught if abs(found[name]["change_percent"] + costs[name]) <= 5]
                targets.at_least(
                    "caught within 5 points", len(close), 0 if arguments.busy else len(found) - 1
                )
            if "unchanged" in parts:
                names = [*costs] * arguments.tries
                verdicts = [gate(root / name, name, "unchanged", 0, flags)["verdict"] for name in names]
                print(f"{verdicts.count('pass')} of {len(verdicts)} unchanged scripts passed")
                targets.at_most("false alarms", verdicts.count("regression"), 0)
        for part in set(parts) & {"diagnose", "tune"}:
            for name, cost in costs.items():
                folder, kind = root / name, KINDS[name]
                if part == "tune":
                    said = tuned_gain(folder, kind, truths[name]["size"])
                else:  # it gives the whole of a wait, of which the base has a part too
                    said, cost = (
                        diagnosed_share(folder, kind),
                        own_clock(folder, kind, truths[name]["size"], "--share"),
                    )
                targets.at_most(
                    f"{part}, {name}: {said:.1f}% for {cost:.1f}%, off by", abs(said / cost - 1), 0.2
                )
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
