"""Does `diagnose` name a slowdown planted in an ordinary job, with its share, and nothing false in a healthy one?

Arguments choose the parts: `planted`, `model`, `two` and `healthy`, or words from a slowdown's name.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.commands import ipubench
from benchmarks.jobs.prepare import JOBS, prepare
from benchmarks.jobs.slowdowns import IN_THE_MODEL, SLOWDOWNS, Slowdown, plant
from benchmarks.turns import Targets
from ipubench.jobs.script.job import ScriptJob
from ipubench.jobs.trial import total
from ipubench.trials.loop import take_turns, up_to
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import Pair

HEALTHY_RUNS, STEADY_STEPS = 5, 30
TRUE_OF_HEALTHY = {"text_classifier": {"padding"}, "image_classifier": {"decoded_images"}}
"""Over half of one job's tokens really are padding, and the other does decode its images in every epoch."""


def diagnose(folder: Path, seconds: list[float]) -> dict[str, Any]:
    start = time.monotonic()
    diagnosis = ipubench("diagnose", "--", sys.executable, "train.py", folder=folder)
    seconds.append(time.monotonic() - start)
    causes = [
        f"{cause['kind']} {cause['share_percent'] or 0:.0f}% at {cause['where']}"
        for cause in diagnosis["causes"]
    ]
    print(f"  {seconds[-1]:.0f} s: {'; '.join(causes) or 'no cause'}", flush=True)
    return diagnosis


def position(slowdown: Slowdown, diagnosis: dict[str, Any]) -> int | None:
    matches = (
        slowdown.kind == cause["kind"] and slowdown.where in cause["where"] for cause in diagnosis["causes"]
    )
    return next((at for at, is_match in enumerate(matches) if is_match), None)


def true_share(slowdown: Slowdown, folder: Path, steps: int) -> float:
    """The planted script and its cure take turns, over the steps that the diagnosis covered if they differ."""
    jobs = [ScriptJob(name, folder, command=[sys.executable, f"{name}.py"]) for name in ("train", "cured")]
    steps = STEADY_STEPS if slowdown.is_steady and slowdown.kind != "padding" else steps
    with contextlib.closing(TrialRunner(jobs)) as runner, runner.open(jobs, math.inf) as (planted, cured):
        schedule = up_to((steps, steps), max(planted.stride, cured.stride))
        taken = take_turns([planted, cured], math.inf, schedule).paired
    if slowdown.kind == "slowing_down":  # its share is that of the last step
        return 100 * median(1 - fast.seconds / slow.seconds for slow, fast in taken[-9:])
    slow, fast = (total(turns) for turns in zip(*taken))
    is_typical = slowdown.is_steady and slowdown.kind != "padding"  # whose batches differ between the sides
    return 100 * (-math.expm1(-Pair.of(taken).typical) if is_typical else 1 - slow.rate / fast.rate)


def cure(slowdown: Slowdown, clean: str, planted: str) -> str:
    if slowdown.cure:
        return functools.reduce(lambda text, edit: text.replace(*edit, 1), slowdown.cure, planted)
    if slowdown.kind == "worker_restart":
        return planted.replace("num_workers=1,", "num_workers=1, persistent_workers=True,")
    return planted.replace("step // 6 % 7", "3") if slowdown.kind == "recompilation" else clean


def main() -> int:
    targets, seconds, asked = Targets(), [], sys.argv[1:] or ["planted", "model", "two", "healthy"]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {job: Path(scratch, job) for job in JOBS}
        for job, folder in folders.items():
            prepare(job, folder)
        clean = {job: (folder / "train.py").read_text() for job, folder in folders.items()}

        def with_planted(job: str, *slowdowns: Slowdown) -> Path:
            (folders[job] / "train.py").write_text(clean[job])
            for slowdown in slowdowns:
                plant(slowdown, folders[job] / "train.py")
            return folders[job]

        right: Counter[str] = Counter()
        for name, slowdown in {**SLOWDOWNS, **IN_THE_MODEL}.items():
            if (part := "planted" if name in SLOWDOWNS else "model") in asked or set(asked) & set(
                name.split()
            ):
                print(f"{name}, in {slowdown.job}")
                folder = with_planted(slowdown.job, slowdown)
                diagnosis = diagnose(folder, seconds)
                (folder / "cured.py").write_text(
                    cure(slowdown, clean[slowdown.job], (folder / "train.py").read_text())
                )
                truth, at = (
                    true_share(slowdown, folder, diagnosis["coverage"]["steps"]),
                    position(slowdown, diagnosis),
                )
                share = diagnosis["causes"][at]["share_percent"] or 0 if at in (0, 1) else 0
                is_right = (truth >= 15 or part == "model") and abs(share - truth) <= truth / 3
                right[part] += is_right
                print(f"  its true share is {truth:.0f}%: {'right' if is_right else 'WRONG'}", flush=True)
        if "planted" in asked:
            targets.at_least(
                "of ten causes, named first or second with a share within a third", right["planted"], 9
            )
        if "model" in asked:
            targets.at_least("of the causes in the model, the same", right["model"], len(IN_THE_MODEL))
        if "two" in asked:
            both = SLOWDOWNS["anomaly detection"], SLOWDOWNS["histograms in every step"]
            diagnosis = diagnose(with_planted("small_gpt", *both), seconds)
            targets.at_least(
                "of two at once, named", sum(position(each, diagnosis) is not None for each in both), 2
            )
        for job in JOBS:
            if "healthy" in asked or job in asked:
                print(f"{job}, as it is")
                runs = [diagnose(with_planted(job), seconds) for _ in range(HEALTHY_RUNS)]
                false = [
                    cause
                    for run in runs
                    for cause in run["causes"]
                    if cause["kind"] not in TRUE_OF_HEALTHY.get(job, ())
                ]
                targets.at_most(f"false causes in {HEALTHY_RUNS} runs", len(false), 0)
    targets.at_most("seconds of the longest diagnosis", max(seconds), 120)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
