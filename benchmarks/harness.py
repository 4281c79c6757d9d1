"""What `train` costs beyond its step: its loop, loader and progress lines against a bare loop.

Both drive one backend in one process, step by step in turns, since the cost is far below what two
processes differ by.
"""

from __future__ import annotations

import contextlib
import io
import sys
import time

from benchmarks.turns import Targets, ratio, take_turns
from ipubench import load_config
from ipubench.cli.train import Display
from ipubench.execution.assembly import assemble
from ipubench.execution.measurement import run_steps

# The cost from 200 rounds has a deviation of 0.8 points on a shared machine, too near the target.
ROUNDS = 1200


def main() -> int:
    config = load_config("train")
    with contextlib.ExitStack() as stack:
        display = Display(config, stack)
        job = stack.enter_context(assemble(config, display))
        backend = job.executor
        assert backend is not None
        batch = backend.make_resident(next(job.batches))

        def bare() -> float:
            start = time.perf_counter()
            backend.step(batch)
            backend.finish()
            return job.plan.samples_per_step / (time.perf_counter() - start)

        def harnessed() -> float:
            with contextlib.redirect_stdout(io.StringIO()):
                start = time.perf_counter()
                run_steps(job, 3, 1, display)
                return job.plan.samples_per_step / (time.perf_counter() - start)

        bare()
        rates = take_turns({"bare loop": bare, "train": harnessed}, ROUNDS)
    targets = Targets()
    targets.at_most("cost of the harness, %", 100 * (ratio(rates, "bare loop", "train") - 1), 1)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
