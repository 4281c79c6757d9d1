"""Start trials in the way that suits the job, and tell a hang from a lack of time."""

from __future__ import annotations

import contextlib
from typing import Callable, Iterator, Sequence, TypeVar

from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import Exclusive, OutOfTime, Trial, TrialError, TrialRunError
from ipubench.trials.whole_runs import WholeRuns

_HANG_FACTOR = 3
"""A trial hangs if it is silent for this many times the longest that any trial took to answer."""
_SHORTEST_HANG_SECONDS = 5.0
_T = TypeVar("_T")


class TrialRunner:
    """Opens trials as live processes, until it learns that they cannot be alive together. Close it after use."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._starter = jobs[0].starter(jobs)
        self.whole_runs = self._starter is None
        self._longest_answer = 0.0
        self._latest: list[Trial] = []

    @contextlib.contextmanager
    def open(self, jobs: Sequence[Job], deadline: float) -> Iterator[Sequence[Trial]]:
        """Fresh trials, warmed up in the order given."""
        with contextlib.ExitStack() as stack:
            trials: Sequence[Trial] = []
            try:
                if self._starter and not self.whole_runs:
                    trials = self._starter.start(
                        jobs, deadline, lambda trial: stack.callback(self._close, trial)
                    )
            except Exclusive:
                stack.close()
                self.whole_runs, self._longest_answer = True, 0.0
            if self.whole_runs:
                trials = [WholeRuns(job) for job in jobs]
                for trial in trials:
                    stack.callback(self._close, trial)
            self._latest = list(trials)
            yield trials

    def with_fallback(self, measure: Callable[[], _T], deadline: float) -> _T:
        """Call `measure`, which opens trials; and again, for whole runs, if it was the turns that ended a job.

        They do where the job has a watchdog or a time limit, or where both sides together run out of memory.
        """
        self._latest.clear()
        took_turns = not self.whole_runs
        try:
            return measure()
        except TrialError as error:
            if took_turns and self.whole_runs:  # the job fails alone too, so later ones may still take turns
                self.whole_runs = False
                raise
            try:
                goes_on = any(trial.goes_on_alone(deadline) for trial in self._latest)
            except OutOfTime:
                raise error from None
            if not goes_on:
                raise
        self.whole_runs, self._longest_answer = True, 0.0
        return measure()

    def check_hang(self, late: OutOfTime) -> None:
        """Raise if the trial hangs. Pipelines let an inconclusive gate through, and must not let a hang."""
        if late.waited < max(_SHORTEST_HANG_SECONDS, _HANG_FACTOR * self._longest_answer):
            return
        if self._longest_answer:
            reason = f"where no other answer took over {self._longest_answer:.1f} s"
        else:
            reason = "and nothing was measured; if the job needs that long, raise --max-seconds"
        raise TrialRunError(
            late.name, f"it hangs: it gave no answer in {late.waited:.0f} s, {reason}\n{late.report}".strip()
        )

    def close(self) -> None:
        if self._starter:
            self._starter.close()

    def _close(self, trial: Trial) -> None:
        self._longest_answer = max(self._longest_answer, trial.longest_answer)
        trial.close()
