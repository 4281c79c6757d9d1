"""`tune` on the ordinary jobs: its patch against combinations made by hand, timed without ipubench.

Arguments name the jobs. With `again`, each patched script is also tuned again, and must gain nothing more.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks import ROOT
from benchmarks.commands import git, ipubench
from benchmarks.jobs.prepare import JOBS, prepare
from benchmarks.turns import Targets
from ipubench.host.machine import cpu_name

TURN_SECONDS, ROUNDS, WARMUP_STEPS = 2.0, 6, 12
RETUNES = {"image_classifier": 2, "text_classifier": 1, "small_gpt": 2}
# The script logs its own clock at each update. On a clock that stands still while it is frozen, that is its rate.
CLOCK = """\
import runpy, sys, time, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
log = open(sys.argv[1] + ".times", "w", buffering=1)
register_optimizer_step_post_hook(lambda *_: print(time.monotonic(), file=log))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_MEMORY = ("import torch\n", "import torch\nimport keep_freed_memory; keep_freed_memory.enable()\n")
_ONEDNN = ("import torch\n", "import torch\nimport onednn_matmul; onednn_matmul.enable()\n")
_FUSED = ("lr=args.lr,", "lr=args.lr, fused=True,")
_LAYOUT = ("classes)).to(device)", "classes)).to(device, memory_format=torch.channels_last)")
_WORKERS = "shuffle=True, num_workers=args.workers", "shuffle=True, persistent_workers=True, num_workers={}"
_ONE_THREAD = ("import torch\n", "import torch\ntorch.set_num_threads(torch.get_num_threads() - 1)\n")
BY_HAND = {
    "image_classifier": {
        "no workers": [_MEMORY, _FUSED, _LAYOUT],
        "a core for one worker": [
            _MEMORY,
            _FUSED,
            _LAYOUT,
            _ONE_THREAD,
            (_WORKERS[0], _WORKERS[1].format(1)),
        ],
        "two workers": [_MEMORY, _FUSED, _LAYOUT, (_WORKERS[0], _WORKERS[1].format(2))],
    },
    "text_classifier": {
        "oneDNN": [_MEMORY, _ONEDNN],
        "compiled": [_MEMORY, _ONEDNN, ('report_to="none",', 'report_to="none", torch_compile=True,')],
    },
    "small_gpt": {
        "oneDNN": [_MEMORY, _ONEDNN, _FUSED],
        "compiled": [
            _MEMORY,
            _ONEDNN,
            _FUSED,
            ("best_loss = math.inf\n", "best_loss = math.inf\nmodel.compile()\n"),
        ],
    },
}


def update_times(script: Path) -> list[float]:
    log = Path(f"{script}.times")
    return [float(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def rates(scripts: dict[str, Path]) -> dict[str, float]:
    """Updates a second. The scripts take turns, each frozen while another runs."""
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in scripts}
    with contextlib.ExitStack() as stack:
        groups = {}
        for name, script in scripts.items():
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            command = [sys.executable, "-c", CLOCK, script.name, f"--output={script.stem}.out"]
            process = stack.enter_context(
                subprocess.Popen(command, cwd=script.parent, start_new_session=True, **quiet)
            )
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            while len(update_times(script)) < WARMUP_STEPS:
                assert process.poll() is None, f"{name} failed"
                time.sleep(0.1)
            os.killpg(process.pid, signal.SIGSTOP)
            groups[name] = process.pid
        for number in range(ROUNDS):
            for name, group in list(groups.items())[:: -1 if number % 2 else 1]:
                start = time.monotonic()
                os.killpg(group, signal.SIGCONT)
                time.sleep(TURN_SECONDS)
                os.killpg(group, signal.SIGSTOP)
                turns[name].append((start, time.monotonic()))
    found = {}
    for name, script in scripts.items():
        starts, ends = np.array(turns[name]).T
        times = [at for at in update_times(script) if at > starts[0]]
        running = [np.clip(at - starts, 0, ends - starts).sum() for at in (times[0], times[-1])]
        found[name] = (len(times) - 1) / (running[1] - running[0])
    return found


def tune(folder: Path) -> dict:
    start = time.monotonic()
    tuning = ipubench("tune", "--write-patch=.", "--", sys.executable, "train.py", folder=folder)
    for row in tuning["trials"][1:]:
        gain = f"{row['gain']['percent']:+.1f}% {row['gain']['effect']}" if row["gain"] else ""
        print(f"  {row['seconds']:4.0f} s  {row['tried']} {gain} {row['error'] or ''}")
    print(
        f"  {tuning['outcome']} in {time.monotonic() - start:.0f} s: {tuning['changes']}, {tuning['effect']}",
        flush=True,
    )
    return tuning


def variants(job: str, folder: Path) -> dict[str, Path]:
    """Two copies each of the script and of the patched one, because every process has a speed of its own."""
    original = (folder / "train.py").read_text()
    git(folder, "apply", "speedups.patch")
    texts = {"as it was": original, "patched": (folder / "train.py").read_text()}
    texts.update({f"{name}, again": text for name, text in texts.items()})
    for name, edits in BY_HAND[job].items():
        texts[name] = original
        for old, new in edits:
            assert old in original, old
            texts[name] = texts[name].replace(old, new, 1)
    for module in ("keep_freed_memory.py", "onednn_matmul.py"):
        if not (folder / module).exists():
            shutil.copy(ROOT / "app/ipubench/probe/speedups" / module, folder)
    scripts = {name: folder / f"variant{number}.py" for number, name in enumerate(texts)}
    for name, script in scripts.items():
        script.write_text(texts[name])
    return scripts


def main() -> int:
    targets = Targets()
    print(cpu_name())
    for job in [word for word in sys.argv[1:] if word in JOBS] or JOBS:
        with tempfile.TemporaryDirectory() as name:
            print(job, flush=True)
            prepare(job, folder := Path(name))
            tuning = tune(folder)
            targets.at_least("patches written", int(bool(tuning["patch"])), 1)
            if not tuning["patch"]:
                continue
            measured = rates(variants(job, folder))
            before, after = (
                fmean([measured[name], measured[f"{name}, again"]]) for name in ("as it was", "patched")
            )
            claimed = 1 + tuning["confirmation"]["change_percent"] / 100
            print(
                f"  claimed {claimed:.2f}; "
                + "; ".join(f"{name} {rate / before:.2f}" for name, rate in measured.items())
            )
            best = max(measured[name] for name in BY_HAND[job])
            targets.at_least("the patch's rate over the best by hand", after / best, 0.9)
            targets.at_most("per cent by which the claim is off", 100 * abs(claimed * before / after - 1), 10)
            if "again" in sys.argv:
                claims = sum(tune(folder)["outcome"] == "faster" for _ in range(RETUNES[job]))
                targets.at_most("further gains claimed for the patched script", claims, 0)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
