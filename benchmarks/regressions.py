"""Real commits in a user's repository: gating a script, explaining a slowdown, and bisecting.

The repository holds `regressions_job.py`. A slowdown's size is set from the unchanged job's step time.
"""

from __future__ import annotations

import argparse
import functools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import regressions_job
from benchmarks.commands import git, ipubench
from benchmarks.turns import Targets

SOURCE = Path(regressions_job.__file__).read_text()
CONFIG = f"""\
workload: {{dataset: "job:Signals", model: "job:Classifier"}}
train_iterator: {{batch_size: {regressions_job.BATCH}, num_workers: 0, async_mode: false}}
ipu_options: {{gradient_accumulation: 1, num_replicas: 1}}
trainer: {{num_epochs: 3, dtype: FLOAT32}}
optimizer: {{name: sgd, momentum: 0}}
benchmark: {{backend: cpu, warmup_steps: 3}}
"""
# Each cause, with what the name of its row must hold.
CAUSES = {
    "LAYER": "layers.3",
    "SLEEP": "log_metrics (job.py:",
    "TRANSFORM": "normalise (job.py:",
    "COLLATE": "collate_fn (job.py:",
    "EPOCH": "rebuild_index (job.py:",
    "OPTIMIZER": "optimizer",
}
COMMITS = 32


def commit(folder: Path, source: str, message: str, config: str = CONFIG) -> str:
    (folder / "job.py").write_text(f"{source}# {message}\n")
    (folder / "bench.yaml").write_text(config)
    git(folder, "add", ".")
    git(folder, "commit", "-qm", message)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


@functools.lru_cache(maxsize=None)
def step_seconds(folder: Path, job: tuple[str, ...]) -> float:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as in a gate
    return ipubench("watch" if "--" in job else "train", *job, folder=folder)["step_time_percentiles"]["p50"]


def slowed(folder: Path, cause: str, percent: float, *job: str) -> str:
    seconds = step_seconds(folder, job) * percent / (100 - percent)
    return SOURCE.replace(f"{cause} = 0", f"{cause} = {seconds}")


def gate(folder: Path, cause: str, percent: float, *job: str) -> tuple[bool, bool]:
    """Whether the slowdown was caught, and whether its cause is among the first three rows."""
    git(folder, "checkout", "-q", "--detach", "base")
    if cause == "OPTIMIZER":
        commit(folder, SOURCE, cause, CONFIG.replace("momentum: 0", "momentum: 0.9, weight_decay: 0.01"))
    else:
        commit(folder, slowed(folder, cause, percent, *job), cause)
    start = time.monotonic()
    found = ipubench("gate", "--base=base", *job, folder=folder)
    names = [row["name"] for row in found["explanation"]]
    place = next((at for at, name in enumerate(names, 1) if CAUSES[cause] in name), None)
    print(
        f"{cause.lower():<10} {found['verdict']:<12} {found['change_percent']:+.1f}%  "
        f"{time.monotonic() - start:3.0f} s  row {place} of {names}",
        flush=True,
    )
    return found["verdict"] == "regression", place is not None and place <= 3


def script(folder: Path, tries: int, targets: Targets) -> None:
    found = [gate(folder, cause, 10, "--", sys.executable, "job.py") for cause in list(CAUSES)[:tries]]
    targets.at_least(
        f"10% slowdowns of a script caught, of {len(found)}", sum(one[0] for one in found), len(found)
    )


def explain(folder: Path, _tries: int, targets: Targets) -> None:
    found = [gate(folder, cause, 10, "--config=bench.yaml") for cause in CAUSES]
    targets.at_least(f"causes among the first three rows, of {len(found)}", sum(one[1] for one in found), 5)


def bisect_once(folder: Path, seed: int) -> tuple[str, dict[str, Any], float]:
    """The broken commit is the middle one, which a search meets first."""
    git(folder, "checkout", "-q", "--detach", "base")
    broken, slow = COMMITS // 2 - 1, slowed(folder, "LAYER", 10, "--config=bench.yaml")
    culprit = random.Random(seed).choice([at for at in range(COMMITS) if at not in (broken, broken + 1)])
    hashes = [
        commit(folder, (slow if at >= culprit else SOURCE) + "def (\n" * (at == broken), f"commit {at}")
        for at in range(COMMITS)
    ]
    start = time.monotonic()
    found = ipubench("bisect", "--good=base", "--config=bench.yaml", folder=folder)
    seconds = time.monotonic() - start
    steps = [step["comparison"] and round(step["comparison"]["change_percent"], 1) for step in found["steps"]]
    print(
        f"{found['outcome']}, right: {found['commit'] == hashes[culprit]}, {seconds:.0f} s, gates {steps}",
        flush=True,
    )
    return hashes[culprit], found, seconds


def bisect(folder: Path, tries: int, targets: Targets) -> None:
    runs = [bisect_once(folder, seed) for seed in range(tries)]
    right = sum(found["commit"] == culprit for culprit, found, _ in runs)
    targets.at_least(f"culprits found, of {tries}", right, 0.8 * tries)
    targets.at_most(
        "wrong commits named", sum(found["commit"] is not None for _, found, _ in runs) - right, 0
    )
    targets.at_most("seconds of the longest search", max(seconds for *_, seconds in runs), 600)


def main() -> int:
    parts = {part.__name__: part for part in (script, explain, bisect)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--tries", type=int, choices=range(1, 6), default=5)
    arguments, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        git(folder, "init", "-q")
        (folder / ".gitignore").write_text("__pycache__\n")
        commit(folder, SOURCE, "base")
        git(folder, "tag", "base")
        for part in arguments.parts:
            parts[part](folder, arguments.tries, targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
