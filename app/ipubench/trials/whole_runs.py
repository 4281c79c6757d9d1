"""A trial for a job that cannot stay alive beside another: each turn is a whole run."""

from __future__ import annotations

import math
import time

from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import Observed, Trial, Turn


class WholeRuns(Trial):
    def __init__(self, job: Job) -> None:
        super().__init__(job.name)
        self.step_seconds = math.inf
        self._job, self._observed = job, Observed()

    def turn(self, steps: int, deadline: float, profile: str | None = None) -> Turn:
        start = time.monotonic()
        run = self._job.whole_run(deadline)
        self.longest_answer = max(self.longest_answer, time.monotonic() - start)
        self.info, self._observed = run.info, run.observed
        return run.turn

    def observed(self) -> Observed:
        return self._observed

    def processor_seconds(self) -> float:
        return 0.0  # between turns there is no process

    def close(self) -> None:
        pass
