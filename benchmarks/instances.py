"""Two one-thread instances against twice one such instance, on the default config.

Each job is a real `ipubench train` that stays alive, and is frozen while it is not its turn. Two unrelated
runs side by side show what the machine itself allows: a job goes at the pace of its slower instance.
Arguments are overrides.
"""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil

from benchmarks import ROOT
from benchmarks.turns import Targets, ratio, take_turns

ROUNDS, STEPS = 30, 4
FLAGS = "--benchmark.backend=cpu", "--benchmark.threads=1", "--benchmark.steps=100000"
ONE, TWO, UNRELATED = "one instance, steps/s", "two instances", "the slower of two unrelated runs"


class Job:
    def __init__(self, instances: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, ROOT / "app/train.py", *FLAGS, *sys.argv[1:], f"--instances={instances}"],
            stdout=subprocess.PIPE,
            text=True,
        )
        self._steps = (line for line in self._process.stdout if line.startswith("step "))
        self._take(3)
        self._signal(signal.SIGSTOP)

    def rate(self) -> float:
        self._signal(signal.SIGCONT)
        self._take(1)  # the step that was frozen
        start = time.perf_counter()
        self._take(STEPS)
        seconds = time.perf_counter() - start
        self._signal(signal.SIGSTOP)
        return STEPS / seconds

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _take(self, steps: int) -> None:
        if len(list(islice(self._steps, steps))) < steps:
            sys.exit("a run ended early")

    def _signal(self, number: int) -> None:
        leader = psutil.Process(self._process.pid)
        for process in [*leader.children(recursive=True), leader]:
            process.send_signal(number)


def main() -> int:
    with contextlib.ExitStack() as stack:
        one, other, two = (stack.enter_context(contextlib.closing(Job(count))) for count in (1, 1, 2))
        pool = stack.enter_context(ThreadPoolExecutor(2))
        rates = take_turns(
            {ONE: one.rate, TWO: two.rate, UNRELATED: lambda: min(pool.map(Job.rate, [one, other]))}, ROUNDS
        )
    print(f"the slower unrelated run over one alone: {ratio(rates, UNRELATED, ONE):.2f}")
    targets = Targets()
    # A step of two instances holds twice the samples.
    targets.at_least("two instances over twice one", ratio(rates, TWO, ONE), 0.85)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
