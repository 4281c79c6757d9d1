"""What `train` costs beyond its step: its loop, loader and progress lines against a bare loop.

Both drive one backend in one process, step by step in turns, since the cost is far below what two
processes differ by. `train`'s steps are those of one run, so what a run sets up once is not charged to each step.
"""

from __future__ import annotations

import contextlib
import io
import sys
import time

from benchmarks.turns import Targets, print_rates, ratio
from ipubench import load_config
from ipubench.cli.train import Display
from ipubench.jobs.config.assembly import assemble
from ipubench.jobs.config.measurement import ConfigRun
from ipubench.jobs.config.observer import Observer

# The cost from 200 rounds has a deviation of 0.8 points on a shared machine, too near the target.
ROUNDS = 1200


class BareStepBetween(Observer):
    """After each of `train`'s steps and its progress line, takes one bare step."""

    def __init__(self, job, display):
        self.job, self.display = job, display
        self.batch = job.executor.make_resident(next(job.batches))
        self.rates = {"bare loop": [], "train": []}
        self.turn_start = time.perf_counter()

    def stepped(self, *step):
        self.display.stepped(*step)
        self.end_turn("train")
        self.job.executor.step(self.batch)
        self.job.executor.finish()
        self.end_turn("bare loop")

    def end_turn(self, name):
        start, self.turn_start = self.turn_start, time.perf_counter()
        self.rates[name].append(self.job.plan.samples_per_step / (self.turn_start - start))


def main() -> int:
    config = load_config("train")
    with contextlib.ExitStack() as stack:
        display = Display(config, stack)
        job = stack.enter_context(assemble(config, display))
        turns = BareStepBetween(job, display)
        with contextlib.redirect_stdout(io.StringIO()):
            ConfigRun(job, turns).take_steps(3, ROUNDS)
    print_rates(turns.rates)
    targets = Targets()
    targets.at_most("cost of the harness, %", 100 * (ratio(turns.rates, "bare loop", "train") - 1), 1)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
