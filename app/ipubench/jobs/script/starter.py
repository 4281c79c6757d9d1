"""Start copies of a script that are alive together, and find out whether they can be."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Callable, Sequence

from ipubench.host.memory import has_room_for_copy
from ipubench.jobs.forking.client import ForkServer
from ipubench.jobs.script.forking import environment_of, fork_server_for
from ipubench.jobs.script.trial import QUICK_WARMUP_STEPS, ScriptTrial
from ipubench.jobs.trial import Exclusive, Trial, TrialError

if TYPE_CHECKING:
    from ipubench.jobs.script.job import ScriptJob

_LEAST_IDLE_SECONDS = 3.0
_IDLE_SHARE = 0.05
"""Of one core. A process that polls for a lock uses less."""


class _StartAgain(Exception):
    """Without the fork server."""


class ScriptTrials:
    """The first time, it starts the copies one by one, to learn whether they can coexist."""

    def __init__(self, first: ScriptJob) -> None:
        self._can_coexist = self._settles_at_once = False
        self._fork_server, self._environment = fork_server_for(first), environment_of(first)

    def start(
        self, jobs: Sequence[ScriptJob], deadline: float, adopt: Callable[[Trial], object]
    ) -> list[ScriptTrial]:
        can_fork = all(environment_of(job) == self._environment for job in jobs)
        trials = [ScriptTrial(job) for job in jobs]
        for trial in trials:
            adopt(trial)
        fork_server = self._fork_server if can_fork else None
        try:
            if self._can_coexist:
                self._warm_up(trials, fork_server, deadline)
            else:
                self._one_by_one(trials, fork_server, deadline)
        except _StartAgain:
            for trial in trials:
                trial.close()
            self.close()
            return self.start(jobs, deadline, adopt)
        except TrialError as error:
            # A candidate may need more memory than the copies that fitted together.
            if self._can_coexist and trials[1:] and error.failure.kind == "MemoryError":
                raise Exclusive from None
            raise
        return trials

    def close(self) -> None:
        fork_server, self._fork_server = self._fork_server, None
        if fork_server:
            fork_server.close()

    def _one_by_one(
        self, trials: Sequence[ScriptTrial], fork_server: ForkServer | None, deadline: float
    ) -> None:
        first = trials[0]
        try:
            self._warm_up([first], fork_server, deadline)
        except TrialError:
            if fork_server:  # so that an error is never the fork's
                raise _StartAgain from None
            raise
        for trial in trials[1:]:
            if not has_room_for_copy([rank.introduction.pid for rank in first.process.ranks]):
                raise Exclusive
            trial.process.while_waiting = _BlockedCheck(trial, max(first.longest_answer, _LEAST_IDLE_SECONDS))
            try:
                self._warm_up([trial], fork_server, deadline)
            except TrialError:
                # The other may hold a port, a lock or the GPU's memory. If it fails alone too, that is reported.
                raise Exclusive from None
            trial.process.while_waiting = lambda: None
        self._can_coexist, self._settles_at_once = True, all(trial.settles_at_once for trial in trials)

    def _warm_up(
        self, trials: Sequence[ScriptTrial], fork_server: ForkServer | None, deadline: float
    ) -> None:
        for trial in trials:
            trial.start(fork_server, deadline)
        for trial in trials:  # so that none is still starting while another warms up
            trial.await_first_step(deadline)
            # The server has imported the compiler, which would then miss the variables that the script sets for it.
            if fork_server and trial.compiles_itself:
                raise _StartAgain
        # The same number of steps keeps them on the same batches, whose costs may differ.
        steps = QUICK_WARMUP_STEPS if self._settles_at_once else max(trial.warmup_steps for trial in trials)
        for trial in trials:
            trial.warm_up(deadline, steps)


class _BlockedCheck:
    """Raises Exclusive if a copy is idle for longer than the first took to start, as when it waits for its lock."""

    def __init__(self, trial: Trial, seconds: float) -> None:
        self._trial, self._seconds = trial, seconds
        self._since, self._used = time.monotonic(), 0.0

    def __call__(self) -> None:
        now, used = time.monotonic(), self._trial.processor_seconds()
        if used - self._used > _IDLE_SHARE * self._seconds:
            self._since, self._used = now, used
        elif now > self._since + self._seconds:
            raise Exclusive
