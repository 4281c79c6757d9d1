"""Start trials in the way that suits the job, and tell a hang from a lack of time."""

from __future__ import annotations

import contextlib
import sys
from typing import Iterator, Sequence

from ipubench.jobs.config.client import LiveTrial
from ipubench.jobs.config.forking import ForkServer
from ipubench.jobs.config.whole_runs import WholeRuns
from ipubench.jobs.script.trial import ScriptRuns, ScriptTrial
from ipubench.jobs.trial import Exclusive, OutOfTime, Trial, TrialError, TrialRunError, TrialSpec

_HANG_FACTOR = 3
"""A trial hangs if it is silent for this many times the longest that any trial took to answer."""
_SHORTEST_HANG_SECONDS = 5.0


class TrialRunner:
    """Opens trials as live processes, until it learns that they cannot share the device. Close it after use."""

    def __init__(self, specs: Sequence[TrialSpec]) -> None:
        self.whole_runs = any(spec.instances > 1 or spec.launcher for spec in specs)
        self._longest_answer = 0.0
        # A server for each of two environments would give each side an offset that all of its trials share.
        can_fork = sys.platform == "linux" and len({spec.python for spec in specs}) == 1
        self._is_script, self._scripts_coexist = specs[0].script is not None, False
        self._fork_server = (
            ForkServer(specs) if can_fork and not (self.whole_runs or self._is_script) else None
        )

    @contextlib.contextmanager
    def open(self, specs: Sequence[TrialSpec], deadline: float) -> Iterator[Sequence[Trial]]:
        """Fresh trials, warmed up in the order given."""
        with contextlib.ExitStack() as stack:
            trials: Sequence[Trial] = []
            try:
                if not self.whole_runs:
                    trials = (self._start_scripts if self._is_script else self._start_live)(
                        specs, deadline, stack
                    )
            except Exclusive:
                stack.close()
                self.whole_runs, self._longest_answer = True, 0.0
            if self.whole_runs:
                trials = runs = [ScriptRuns(spec) if spec.script else WholeRuns(spec) for spec in specs]
                for run in runs:
                    stack.callback(self._close, run)
            yield trials

    def check_hang(self, late: OutOfTime) -> None:
        """Raise if the trial hangs. Pipelines let an inconclusive gate through, and must not let a hang."""
        if late.waited < max(_SHORTEST_HANG_SECONDS, _HANG_FACTOR * self._longest_answer):
            return
        if self._longest_answer:
            reason = f"where no other answer took over {self._longest_answer:.1f} s"
        else:
            reason = "and nothing was measured; if the job needs that long, raise --max-seconds"
        raise TrialRunError(late.name, f"it hangs: it gave no answer in {late.waited:.0f} s, {reason}")

    def close(self) -> None:
        if self._fork_server:
            self._fork_server.close()

    def _start_live(
        self, specs: Sequence[TrialSpec], deadline: float, stack: contextlib.ExitStack
    ) -> list[LiveTrial]:
        # They import side by side, but only one at a time takes the device and warms up.
        trials = []
        for spec in specs:
            trials.append(LiveTrial(spec))
            stack.callback(self._close, trials[-1])
            trials[-1].start(self._fork_server, deadline)
        for trial in trials:
            trial.warm_up(deadline)
        return trials

    def _start_scripts(
        self, specs: Sequence[TrialSpec], deadline: float, stack: contextlib.ExitStack
    ) -> list[ScriptTrial]:
        """The first time they start one by one, to learn whether they can be alive together."""
        trials = [ScriptTrial(spec) for spec in specs]
        for trial in trials:
            stack.callback(self._close, trial)
            if self._scripts_coexist:
                trial.start()
        if self._scripts_coexist:
            for trial in trials:  # so that neither is still starting while the other warms up
                trial.await_first_step(deadline)
        for trial in trials:
            try:
                if not self._scripts_coexist:
                    trial.start()
                    trial.await_first_step(deadline)
                trial.warm_up(deadline)
            except TrialError:
                if self._scripts_coexist or trial is trials[0]:
                    raise
                # The other may hold a port, a lock or the GPU's memory. If it fails alone too, that is reported.
                raise Exclusive from None
        self._scripts_coexist = True
        return trials

    def _close(self, trial: LiveTrial | WholeRuns | ScriptTrial | ScriptRuns) -> None:
        self._longest_answer = max(self._longest_answer, trial.longest_answer)
        trial.close()
