"""Run a bisection's gates, and keep their verdicts so that it can resume."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path

from ipubench.analysis.bisect.commits import CommitRange
from ipubench.analysis.bisect.search import CommitSearch, SearchResult, TimeIsUp, until_conclusive
from ipubench.analysis.gate import revisions
from ipubench.analysis.gate.run import GateOptions, gate_revisions
from ipubench.analysis.records import Bisection, BisectState, BisectStep, Comparison
from ipubench.errors import InputError, RunError
from ipubench.host.machine import cpu_name
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import TrialError
from ipubench.results.files import write_whole
from ipubench.results.formatting import counted
from ipubench.results.records import read_record

_GATES_IN_BUDGET = 10
"""Each gate may use a tenth of the time. That is enough for 250 commits, even if each uses its whole share."""
_LEAST_GATE_SECONDS = 90
_MOST_LABELS = 100


def bisect(jobs: tuple[Job, Job], good: str, bad: str, options: GateOptions) -> Bisection:
    repository = revisions.repository()
    good, bad = revisions.commit(repository, good), revisions.commit(repository, bad)
    commits = CommitRange(repository, good, bad)
    state = _state_file(jobs[0], good, bad, options)
    gates = _SavedGates(repository, jobs, options, state)
    try:
        overall = until_conclusive(gates, good, bad, options.threshold)[-1]
    except TimeIsUp:
        raise RunError("time ran out before --good and --bad were compared; raise --max-seconds") from None
    gates.may_skip = True  # --good and --bad must run, but a commit between them may be broken
    if overall.verdict == "regression":
        result = CommitSearch(commits, good, bad, overall, gates).run()
    elif overall.verdict == "pass":
        note = f"--bad is not {options.threshold:g}% slower than --good. For a smaller slowdown, lower --threshold."
        result = SearchResult("no_slowdown", [], notes=[note])
    else:
        result = SearchResult("no_slowdown", [], notes=overall.notes)
    if not gates.is_out_of_time:
        state.unlink(missing_ok=True)
    return Bisection(
        outcome=result.outcome,
        commit=result.candidates[0] if result.outcome == "found" else None,
        candidates=result.candidates,
        labels={commit: revisions.label(repository, commit) for commit in result.candidates[:_MOST_LABELS]},
        overall=overall,
        confirmation=result.confirmation,
        steps=gates.steps,
        notes=[*result.notes, *gates.notes(), *(result.confirmation.notes if result.confirmation else ())],
    )


class _SavedGates:
    """Saves each verdict. The search depends only on the verdicts, so replaying the saved ones resumes it."""

    def __init__(self, repository: Path, jobs: tuple[Job, Job], options: GateOptions, path: Path) -> None:
        self.steps: list[BisectStep] = []
        self.may_skip = self.is_out_of_time = False
        self._repository, self._jobs, self._options, self._path = repository, jobs, options, path
        self._gate_seconds = max(
            (options.deadline - time.monotonic()) / _GATES_IN_BUDGET, _LEAST_GATE_SECONDS
        )
        self._saved: list[BisectStep] = []
        with contextlib.suppress(InputError):  # there is none, or it is damaged and the search starts over
            self._saved = list(read_record(path, BisectState).steps)
        self._resumed = len(self._saved)

    def run(self, base: str, commit: str, threshold: float, explain: bool = False) -> Comparison | None:
        if self._saved and (self._saved[0].base, self._saved[0].commit) == (base, commit):
            step = self._saved.pop(0)
        else:
            step, self._saved = self._measure(base, commit, threshold, explain), []
            # A gate that the search's own deadline cut short shows nothing about its commit.
            if time.monotonic() > self._options.deadline:
                self.is_out_of_time = True
                raise TimeIsUp
        self.steps.append(step)
        comparison = step.comparison
        what = (
            f"{comparison.verdict} {comparison.change_percent or 0:+.1f}%" if comparison else "does not run"
        )
        if not self._saved:
            write_whole(self._path, BisectState(steps=self.steps).to_json())
        self._options.log(f"{what} against {base[:7]}: {step.label}")
        return comparison

    def notes(self) -> list[str]:
        notes = [f"{step.label} was passed over: {step.error}" for step in self.steps if step.error]
        if self._resumed:
            notes.append(
                f"The verdicts of {counted(self._resumed, 'gate')} came from an earlier, unfinished search."
            )
        return notes

    def _measure(self, base: str, commit: str, threshold: float, explain: bool) -> BisectStep:
        deadline = min(time.monotonic() + self._gate_seconds, self._options.deadline)
        options = replace(
            self._options, threshold=threshold, deadline=deadline, explain=explain, log=lambda _: None
        )
        step = BisectStep(base=base, commit=commit, label=revisions.label(self._repository, commit))
        try:
            return step.model_copy(update={"comparison": gate_revisions(self._jobs, base, commit, options)})
        except TrialError as error:
            if not self.may_skip:
                raise
            # A traceback names its cause last, and ipubench's own messages name it first.
            lines = error.reason.splitlines()
            cause = next((line for line in reversed(lines) if "Error" in line), lines[0]).strip()
            return step.model_copy(update={"error": f"{error.name}: {cause}"})


def _state_file(job: Job, good: str, bad: str, options: GateOptions) -> Path:
    """In the user's cache folder, because the working tree is never written to."""
    share, description = job.identity()
    files = [file.read_bytes() for file in job.input_files()]
    search = f"({good!a}, {bad!a}, {options.threshold}, {share!a}, {description}, {files!a}, {cpu_name()!a})"
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "ipubench", f"bisect-{hashlib.sha256(search.encode()).hexdigest()[:16]}.json")
