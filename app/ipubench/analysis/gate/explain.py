"""After a regression, profile both sides and find what changed most.

The profilers run one after another in a fresh pair of processes, so that none of them distorts another. Where
stalls are the cause, each gets a pair of its own, because the stall may come only once.
"""

from __future__ import annotations

import contextlib
import difflib
import math
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any, Iterator, Sequence

import numpy as np

from ipubench.analysis.evidence import Evidence
from ipubench.analysis.records import ExplanationRow
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import OutOfTime, Trial, TrialError, total
from ipubench.probe.profiling.costs import Cost, largest
from ipubench.results.formatting import counted
from ipubench.trials.loop import Rounds, Side, in_one_round, steady_allocators, take_turns, up_to
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import Round

_SECONDS = {"phases": 1.0, "functions": 0.6, "operators": 0.3}
"""How long each profiler runs on each side. torch's then needs several times as long to sort its events."""
_LOADER_PHASES = ("loader_wait", "epoch_start")
_BLOCKS, _FEWEST_ROUNDS = 6, 4
_BEYOND_NOISE_T = 2.6
"""Student's 95% quantile for six blocks."""
_SHARE_OF_ITSELF = 0.04
"""Any part of a step can differ by this share between two processes of the same code."""
_SHARE_OF_SLOWDOWN = 0.05
_GROSS_RATIO = 1.5
"""A rare stall falls in too few blocks for the t-test, so it must make its row this many times as long."""
_STALLS_MATTER = 0.3


@dataclass(frozen=True)
class Explanation:
    rows: Sequence[ExplanationRow] = ()
    percent_by_kind: dict[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()


def explain(runner: TrialRunner, jobs: Sequence[Job], evidence: Evidence, deadline: float) -> Explanation:
    assert evidence.estimate
    long = [pair for pair in evidence.pairs if pair.is_long]
    base = total([pair.base for pair in long or evidence.pairs])
    step_seconds, samples = base.seconds / base.steps, base.samples / base.steps
    slowdown = step_seconds * math.expm1(-evidence.estimate.mean)
    # If stalls caused the slowdown, profile as many steps as the gate ran, so that they occur here too.
    has_stalls = bool(long) and fmean(pair.stalls for pair in long) < _STALLS_MATTER * evidence.estimate.mean
    covered = max(pair.other.steps for pair in long) if has_stalls else 0
    workers = max(info.workers or 0 for info in evidence.pairs[-1].infos)
    changes: dict[Any, tuple[Cost, Cost]] = {}
    notes = []
    live = _LivePair(runner, deadline, evidence)

    def profile(name: str, sides: Sequence[Job], is_fresh: bool) -> None:
        steps = max(math.ceil(_SECONDS[name] / (step_seconds + slowdown)), _BLOCKS)
        if name != "operators":
            steps = max(steps, covered)
        pairs = [live.profile(name, sides, steps, is_fresh)]
        # The speed of a large operator differs between processes, so a second pair must show the same change.
        if name == "operators" and any(_changes(pairs[0], samples, slowdown)):
            pairs.append(live.profile(name, sides, steps, is_fresh=True))
        directions = [set(map(_direction, _changes(pair, samples, slowdown))) for pair in pairs]
        for costs in _changes(list(chain(*pairs)), samples, slowdown):
            if all(_direction(costs) in seen for seen in directions):
                changes[costs[1].key] = costs

    if runner.whole_runs:
        return Explanation(
            notes=["A job that is measured in whole runs is not profiled; `train --profile` does that."]
        )
    try:
        profile("phases", jobs, is_fresh=True)
        waits_longer = any(after.name in _LOADER_PHASES for _, after in changes.values())
        profile("functions", jobs, is_fresh=has_stalls)
        # If only the loading got slower, the model's operators have nothing to add.
        grown = {
            after.name
            for before, after in changes.values()
            if after.kind == "phase" and after.seconds > before.seconds
        }
        if not grown or grown - set(_LOADER_PHASES):
            profile("operators", jobs, is_fresh=False)
        if workers and (waits_longer or not any(key[0] != "phase" for key in changes)):
            known = set(changes)
            profile("functions", [job.loading_in_process() for job in jobs], is_fresh=True)
            if set(changes) - known:
                notes.append(
                    f"The loader's functions were timed in one process. The job runs them in the background, in "
                    f"{counted(workers, 'worker')}, so a step waits for only part of that time."
                )
    except OutOfTime:
        notes.append(
            "Time ran out before both sides were fully profiled; raise --max-seconds for an explanation."
        )
    except TrialError as error:
        cause = f"{error.name}: {error.failure.summary}"
        notes.append(f"Profiling failed, so the explanation may be incomplete: {cause}")
    finally:
        live.close()
    if not changes and not notes:
        notes.append("Both sides were profiled, but no single part changed by more than the noise.")
    rows = [
        ExplanationRow(
            name=after.label,
            kind=after.kind,
            base_ms=1000 * before.seconds,
            candidate_ms=1000 * after.seconds,
        )
        for before, after in largest(changes.values(), lambda both: both[1].kind, _size_of_change)
    ]
    kinds = dict.fromkeys(row.kind for row in rows)
    sums = {kind: sum(row.change_ms for row in rows if row.kind == kind) / 1000 for kind in kinds}
    # Profilers slow down what they watch, so a share can come out above the whole.
    return Explanation(rows, {kind: min(max(100 * sums[kind] / slowdown, 0), 100) for kind in kinds}, notes)


class _LivePair:
    """A pair of processes that serves one profiler after another."""

    def __init__(self, runner: TrialRunner, deadline: float, evidence: Evidence) -> None:
        self._runner, self._deadline, self._runs_freely = runner, deadline, evidence.runs_freely
        self._steadies = evidence.pairs[-1].is_steadied
        self._stack = contextlib.ExitStack()
        self._trials: Sequence[Trial] = ()

    def profile(self, name: str, sides: Sequence[Job], steps: int, is_fresh: bool) -> list[Round]:
        """If processes that were used before come to the job's end, fresh ones take all the steps again."""
        if time.monotonic() > self._deadline:
            raise OutOfTime(sides[0].name, 0.0)
        if self._trials and not is_fresh:
            rounds = _profile(self._trials, name, steps, self._deadline, self._runs_freely)
            if not rounds.job_ended:
                return rounds.paired
        self.close()
        trials = self._stack.enter_context(self._runner.open(sides, self._deadline))
        if self._steadies:
            steady_allocators(trials)
        rounds = _profile(trials, name, steps, self._deadline, self._runs_freely)
        self._trials = () if rounds.job_ended else trials
        return rounds.paired

    def close(self) -> None:
        self._stack.close()


def _direction(both: tuple[Cost, Cost]) -> tuple[Any, bool]:
    """Which cost this is, and whether it grew."""
    return both[1].key, both[1].seconds > both[0].seconds


def _size_of_change(both: tuple[Cost, Cost]) -> float:
    return abs(both[1].seconds - both[0].seconds)


def _profile(trials: Sequence[Trial], name: str, steps: int, deadline: float, runs_freely: bool) -> Rounds:
    sides = [Side(trial, name) for trial in trials]
    if runs_freely and name != "operators":
        schedule = in_one_round((steps, steps), math.ceil(steps / _BLOCKS))
        return take_turns(sides, deadline, schedule, fewest_rounds=0)
    stride = max(trial.stride for trial in trials) if name == "phases" else 1
    turn_steps = stride * math.ceil(steps / (stride * _BLOCKS * (1 if name == "operators" else 4)))
    steps = max(steps, _FEWEST_ROUNDS * turn_steps)
    return take_turns(sides, deadline, up_to((steps, steps), turn_steps), fewest_rounds=0)


def _edited(rounds: Sequence[Round]) -> dict[Any, Any]:
    """The candidate's key for each line or function of the base that it has edited or renamed.

    A line of the loop is known by its text, so an edited one would seem new, and all its time would seem added.
    """
    before: Counter[Any] = Counter()
    after: Counter[Any] = Counter()
    for both in rounds:
        for totals, turn in zip((before, after), both):
            totals.update({cost.key: cost.seconds for cost in turn.costs if cost.kind == "function"})
    gone, edited = set(before) - set(after), {}
    for key, _ in after.most_common():
        if key not in before:
            in_file = {_statement(old[1]): old for old in sorted(gone) if old[2] == key[2]}
            for text in difflib.get_close_matches(_statement(key[1]), in_file, n=1):
                edited[in_file[text]] = key
                gone.remove(in_file[text])
    return edited


def _statement(name: str) -> str:
    """Without the function before it, which all the lines of a loop share."""
    return re.sub(r"^\w+: ", "", name)


def _changes(rounds: Sequence[Round], samples: float, slowdown: float) -> Iterator[tuple[Cost, Cost]]:
    """The costs that differ beyond noise, in seconds for the `samples` of one of the base's steps."""
    blocks = min(_BLOCKS, len(rounds))
    seconds: dict[Any, Any] = defaultdict(lambda: np.zeros((2, blocks)))
    counts = np.zeros((2, blocks))
    latest: dict[Any, Cost] = {}
    edited = _edited(rounds)
    for at, both in enumerate(rounds):
        block = at * blocks // len(rounds)
        for side, turn in enumerate(both):
            counts[side, block] += turn.samples
            for cost in turn.costs:
                key = edited.get(cost.key, cost.key)
                seconds[key][side, block] += cost.seconds
                if side or key not in latest:  # prefer the candidate's line number
                    latest[key] = cost
    for key, times in seconds.items():
        before, after = samples * times.sum(axis=1) / counts.sum(axis=1)
        by_block = samples * (times[1] / counts[1] - times[0] / counts[0])
        error = by_block.std(ddof=1) / math.sqrt(blocks) if blocks > 1 else math.inf
        change, smaller = abs(after - before), min(before, after)
        is_gross = change > (_GROSS_RATIO - 1) * smaller and change > _STALLS_MATTER * slowdown
        is_steady = change > max(
            _BEYOND_NOISE_T * error, _SHARE_OF_ITSELF * smaller, _SHARE_OF_SLOWDOWN * slowdown
        )
        if is_gross or is_steady:
            yield latest[key]._replace(seconds=float(before)), latest[key]._replace(seconds=float(after))
