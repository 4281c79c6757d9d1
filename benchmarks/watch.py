"""`ipubench watch`: its rate for six kinds of script against a planted one, and what its probe costs."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import ROOT
from benchmarks.commands import ipubench
from benchmarks.turns import Targets, take_turns

SCRIPTS = ROOT / "tests/probe/scripts"
PASS_SECONDS = 0.25
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
# The launcher, the steps of one epoch, and its samples and forward passes in a rank.
KINDS = {
    "plain": ([], 4, 37, 10),
    "with_lightning": ([], 4, 37, 10),
    "with_trainer": ([], 4, 37, 10),
    "with_accelerate": ([], 4, 37, 10),
    "with_ddp": (TORCHRUN, 5, 38, 5),
    "with_poptorch": ([], 8, 96, 8),
}
STEP_SECONDS, STEPS, ROUNDS = 0.02, 100, 7
# Arithmetic fills each step up to 20 ms, and clears the caches as real work does. Only the time outside it is
# compared, so the machine's drift hardly matters.
COSTED = f"""\
import statistics, time, torch
layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(10)))
optimizer = torch.optim.SGD(layers.parameters(), 0.01)
large, outside, end = torch.randn(512, 512), [], time.perf_counter()
rows = torch.utils.data.TensorDataset(torch.randn(8 * {STEPS + 20}, 16))
for (batch,) in torch.utils.data.DataLoader(rows, batch_size=8):
    loss = layers(batch).square().mean()
    start = time.perf_counter()
    outside.append(start - end)
    while (end := time.perf_counter()) < start + {STEP_SECONDS - 0.002}:
        large @ large
    if len(outside) == {STEPS + 10}:
        print(statistics.median(outside[10:]), file=open("outside", "w"), flush=True)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def accuracy(folder: Path, targets: Targets) -> None:
    os.environ["FORWARD_SECONDS"] = str(PASS_SECONDS)
    for name, (launcher, steps, samples, passes) in KINDS.items():
        paths = [ROOT / "tests/standin"] if name == "with_poptorch" else []
        command = sys.executable, *launcher, SCRIPTS / f"{name}.py"
        found = ipubench(
            "watch", "--warmup-steps=2", f"--steps={steps}", "--", *command, folder=folder, paths=paths
        )
        planted = samples / (passes * PASS_SECONDS)
        targets.at_most(f"{name}: samples miscounted", abs(found["samples"] - samples), 0)
        targets.at_most(
            f"{name}: per cent off the planted rate", 100 * abs(found["samples_per_sec"] / planted - 1), 3
        )


def cost(folder: Path, targets: Targets) -> None:
    (folder / "costed.py").write_text(COSTED)

    def microseconds(watched: bool) -> float:
        (folder / "outside").unlink(missing_ok=True)  # `watch` would discard a change to an existing file
        if watched:
            ipubench("watch", f"--steps={STEPS + 10}", "--", sys.executable, "costed.py", folder=folder)
        else:
            subprocess.run([sys.executable, "costed.py"], cwd=folder, check=True)
        return 1e6 * float((folder / "outside").read_text())

    print("microseconds of a step outside its arithmetic:")
    times = take_turns({"alone": lambda: microseconds(False), "watched": lambda: microseconds(True)}, ROUNDS)
    added = median(watched - alone for alone, watched in zip(times["alone"], times["watched"])) / 1e6
    targets.at_most("the probe's cost, in per cent of a 20 ms step", 100 * added / STEP_SECONDS, 1)


def main() -> int:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        cost(Path(folder), targets)
        accuracy(Path(folder), targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
