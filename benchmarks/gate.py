"""Real gates of real commits in a user's repository, on a quiet machine and beside a busy neighbour.

The repository holds `gate_job.py`. Each slowdown is a commit that adds work in one place. Its size is first
calibrated, and then measured, without the gate: a plain loop trains the job and times the added work in place.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as in the gate's trials; read when torch is imported

import torch

from benchmarks import gate_job
from benchmarks.commands import git, ipubench
from benchmarks.turns import Targets

KINDS = {
    "layer": "IN_A_LAYER",
    "dataset": "IN_THE_DATASET",
    "epoch": "AT_EPOCH_START",
    "stall": "IN_A_RARE_STALL",
}
BATCH, EPOCHS = 64, 3
CONFIG = f"""\
workload: {{dataset: "job:Signals", model: "job:Classifier"}}
train_iterator: {{batch_size: {BATCH}, num_workers: 0, async_mode: false}}
ipu_options: {{gradient_accumulation: 1, num_replicas: 1}}
trainer: {{num_epochs: {EPOCHS}, dtype: FLOAT32}}
benchmark: {{backend: cpu, warmup_steps: 3}}
"""
BURST_SECONDS = (0.2, 2.0)
CALIBRATIONS = 3


@dataclass(frozen=True)
class Condition:
    threshold: float
    slowdown: float
    has_neighbour: bool = False


CONDITIONS = {"quiet": Condition(1.5, 3), "busy": Condition(3, 6, has_neighbour=True)}


def keep_busy_in_bursts() -> None:
    """One core, half of the time."""
    while True:
        end = time.monotonic() + random.uniform(*BURST_SECONDS)
        while time.monotonic() < end:
            pass
        time.sleep(random.uniform(*BURST_SECONDS))


@contextlib.contextmanager
def neighbour() -> Iterator[None]:
    process = multiprocessing.get_context("fork").Process(target=keep_busy_in_bursts, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def true_slowdown(constant: str, count: int, runs: int) -> float:
    """The added work's share of the job's time, in per cent, which is the share of its rate that the job loses.

    Both times come from the same loop, so the machine's drift cancels.
    """
    config = {"train_iterator": {"batch_size": BATCH}}
    loader = torch.utils.data.DataLoader(gate_job.Signals(config), batch_size=BATCH)
    model = gate_job.Classifier(config)
    optimizer = torch.optim.Adam(
        model.parameters(), **({"fused": True} if torch.__version__ >= "2.4" else {})
    )
    work, added = gate_job.extra_work, []

    def timed_work(count: int) -> None:
        start = time.perf_counter()
        work(count)
        added.append(time.perf_counter() - start)

    gate_job.extra_work = timed_work
    setattr(gate_job, constant, count)
    start = time.perf_counter()
    for _ in range(runs * EPOCHS):
        for signals, labels in loader:
            optimizer.zero_grad()
            model(signals, labels).backward()
            optimizer.step()
    seconds = time.perf_counter() - start
    gate_job.extra_work = work
    setattr(gate_job, constant, 0)
    return 100 * sum(added) / seconds


def commit(folder: Path, branch: str, constant: str = "", count: int = 0) -> None:
    """A child of the first commit. Without a constant, it changes only a comment."""
    source = Path(gate_job.__file__).read_text()
    changed = (
        source.replace(f"{constant} = 0", f"{constant} = {count}") if constant else f"{source}# {branch}\n"
    )
    git(folder, "checkout", "-q", "-B", branch, "base")
    (folder / "job.py").write_text(changed)
    git(folder, "commit", "-qam", branch)


def plant(folder: Path, kind: str, percent: float) -> float:
    """Commit a slowdown of about that size to the branch `kind`, and return its measured size."""
    count = {"layer": 100, "dataset": 100, "epoch": 10_000, "stall": 30_000}[kind]
    share = true_slowdown(KINDS[kind], count, runs=1)
    for _ in range(CALIBRATIONS):
        count = round(count * (percent / (100 - percent)) / (share / (100 - share)))
        share = true_slowdown(KINDS[kind], count, runs=2)
        if abs(share / percent - 1) < 0.1:
            break
    commit(folder, kind, KINDS[kind], count)
    return share


def gate(folder: Path, label: str, branch: str, threshold: float, flags: list[str]) -> tuple[str, float]:
    start = time.monotonic()
    sides = "--base=base", f"--candidate={branch}"
    found = ipubench("gate", *sides, "--config=bench.yaml", f"--threshold={threshold}", *flags, folder=folder)
    seconds = time.monotonic() - start
    interval = "{:+.1f}% to {:+.1f}%".format(*found["interval"]) if found["interval"] else "no interval"
    estimate = f"{found['change_percent'] or 0:+.1f}% ({interval})"
    print(
        f"{label:<28} {found['verdict']:<13} {estimate:<28} {found['base']['runs']:3} pairs {seconds:4.0f} s",
        flush=True,
    )
    return found["verdict"], seconds


def run_condition(
    folder: Path, name: str, arguments: argparse.Namespace, flags: list[str], targets: Targets
) -> None:
    condition, tries = CONDITIONS[name], arguments.tries
    kinds = list(itertools.islice(itertools.cycle(arguments.kinds), tries))
    with neighbour() if condition.has_neighbour else contextlib.nullcontext():
        if "slowed" in arguments.candidates:
            sizes = {kind: plant(folder, kind, condition.slowdown) for kind in dict.fromkeys(kinds)}
            labels = [f"{name}, {kind} {-sizes[kind]:+.1f}%" for kind in kinds]
            found = [
                gate(folder, label, kind, condition.threshold, flags)[0] for label, kind in zip(labels, kinds)
            ]
            targets.at_least(
                f"{name}: slowdowns caught, of {tries}", found.count("regression"), tries * 7 / 8
            )
        if "unchanged" in arguments.candidates:
            found = [
                gate(folder, f"{name}, unchanged", "unchanged", condition.threshold, flags)[0] for _ in kinds
            ]
            targets.at_least(f"{name}: unchanged code passed, of {tries}", found.count("pass"), tries * 7 / 8)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `ipubench gate`.")
    everything = [*CONDITIONS, "halving"]
    parser.add_argument("--conditions", nargs="+", choices=everything, default=everything)
    parser.add_argument(
        "--candidates", nargs="+", choices=["slowed", "unchanged"], default=["slowed", "unchanged"]
    )
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--tries", type=int, default=8, help="for each condition and candidate (default: 8)")
    arguments, flags = parser.parse_known_args()
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "bench.yaml").write_text(CONFIG)
        (folder / "job.py").write_text(Path(gate_job.__file__).read_text())
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "base"], ["tag", "base"]):
            git(folder, *words)
        commit(folder, "unchanged")
        for condition in arguments.conditions:
            if condition == "halving":
                size = plant(folder, "layer", 50)
                label = f"halving, layer {-size:+.1f}%"
                verdict, seconds = gate(folder, label, "layer", 5, [*flags, "--no-explain"])
                gate(folder, "the same, with its explanation", "layer", 5, flags)
                targets.at_least("a halving is a regression", verdict == "regression", 1)
                targets.at_most("seconds to call it", seconds, 30)
            else:
                run_condition(folder, condition, arguments, flags, targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
