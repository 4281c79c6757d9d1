"""Measure two jobs in pairs of fresh processes.

Many short pairs give the precision, because each process has a speed offset of its own. A few long pairs give
the coverage: they run through the configured steps, and so meet the epoch starts and the rare stalls.
Each pair first runs freely, as a check. If that disagrees with the turns, later pairs only run freely, for longer.
"""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Callable, NamedTuple, Protocol, Sequence

from ipubench.host.machine import usage_of
from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import JobEnded, OutOfTime, Trial, TrialError, TrialInfo
from ipubench.trials.coverage import steps_to_cover
from ipubench.trials.free_plan import FreePlan
from ipubench.trials.long_plan import STALL_SHARE, LongPlan
from ipubench.trials.loop import (
    Rounds,
    in_one_round,
    rehearse_in_turns,
    run_freely,
    same_steps,
    steady_allocators,
    take_turns,
    up_to,
)
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import Pair, Round, turn_seconds

_SHORT_SECONDS = (1.0, 8.0)
_SHORT_OVER_START, _SHORT_ROUNDS = 3, 8
"""Within those limits, a short pair lasts this many times as long as its start, and for this many rounds."""
_HURRIED_SECONDS, _HURRIED_LONG_PAIRS = 3.0, 2
"""For a change so large that it needs little precision: the most for a short pair, and the most long pairs."""
_QUICK_PAIRS = 5
"""Fewer seldom give a verdict, however long they are. Later pairs are lengthened until starting processes
takes only a quarter of the time."""
_MOST_OVER_START = 6
_CLOSING_SECONDS = 2.0
_LONG_SHARE = 0.4
"""The most of the budget that one long pair is planned to take."""
_OVERRUN_SHARE = 0.5
"""Stalls make a long pair longer than planned. At this share of the budget it is cut short, so that there
is time for another."""


class PairSource(Protocol):
    def measure(self, long: bool) -> Pair | None:
        """Another pair, or None if there is no time for it. It may be long although a short one was asked for."""

    def seconds_spent(self, long: bool) -> float:
        """The time that pairs of this kind have taken so far."""

    def run_freely(self, least_steps: int) -> None:
        """From now on, give pairs that only run freely, for at least this many steps."""

    def leave_allocators(self) -> None:
        """From now on, let each side take its page faults in its turns too."""


class _PastPair(NamedTuple):
    asked_long: bool
    is_long: bool
    seconds: float
    measuring_seconds: float
    """The part of `seconds` after its start."""


@dataclass(frozen=True)
class PairPlan:
    """The time that pairs may take, and what the earlier ones showed about the next."""

    budget: float
    end: float
    """When the budget is spent."""
    reserved_share: float = 0.0
    past: Sequence[_PastPair] = ()
    start_seconds: float = 0.0
    """What the latest pair took to start."""
    turn_steps: int | None = None
    step_seconds: float = 0.0
    """The wall time in which both sides take one step."""
    steps_to_end: int | None = None
    """The steps that the job was found to take before it ends."""
    long: LongPlan = field(default_factory=LongPlan)
    free: FreePlan = field(default_factory=FreePlan)
    steadies: bool = True
    """Whether turns may keep freed memory."""
    rehearses: bool = True
    """Whether a pair ends with the jobs validating and saving."""
    is_hurried: bool = False

    @property
    def deadline(self) -> float:
        return self.end - self.reserved_share * self.budget

    @property
    def runs_long_pairs_freely(self) -> bool:
        """Turns make a timer's stall come too often. Short pairs then give the change in the typical step."""
        return self.long.has_stalls and not all(pair.is_long for pair in self.past)

    def infos(self, trials: Sequence[Trial]) -> tuple[TrialInfo, TrialInfo]:
        base, other = (
            replace(trial.info, run_steps=self.steps_to_end or trial.info.run_steps) for trial in trials
        )
        return base, other

    def short_seconds(self, trials: Sequence[Trial]) -> float:
        """The least that a pair is measured for."""
        round_seconds = sum(trial.step_seconds for trial in trials)
        wanted = max(_SHORT_OVER_START * self.start_seconds, _SHORT_ROUNDS * round_seconds)
        most = _HURRIED_SECONDS if self.is_hurried else _SHORT_SECONDS[1]
        return min(max(wanted, _SHORT_SECONDS[0]), most)

    def lengthened(self, short_seconds: float) -> float:
        """How long the next short pair is measured for. The last one takes all the time that is left."""
        if len(self.past) < _QUICK_PAIRS:
            return short_seconds
        measuring = sum(pair.measuring_seconds for pair in self.past)
        starting = sum(pair.seconds for pair in self.past) - measuring + self.start_seconds
        wanted = min(_SHORT_OVER_START * starting - measuring, _MOST_OVER_START * self.start_seconds)
        seconds = max(wanted, short_seconds)
        is_last = time.monotonic() + seconds + (1 + _SHORT_OVER_START) * self.start_seconds > self.deadline
        return math.inf if is_last else seconds

    def long_totals(self, trials: Sequence[Trial]) -> tuple[int, int]:
        """The steps of a long pair's sides. A very short run is repeated, to last as long as a short pair."""
        left = self.deadline - time.monotonic()
        if planned := self.long.totals_within(left):
            return planned
        affordable = min(self.budget * _LONG_SHARE, left * _OVERRUN_SHARE) / self.step_seconds
        first, second = (steps_to_cover(info, affordable) for info in self.infos(trials))
        least = max(self.short_seconds(trials) / self.step_seconds, 2 * (self.turn_steps or 1))
        repeats = math.ceil(least / max(first, second))
        return first * repeats, second * repeats

    def after(self, rounds: Rounds) -> PairPlan:
        plan = self
        if rounds.job_ended:
            plan = replace(plan, steps_to_end=min(side.steps for side in rounds.sides))
        if plan.turn_steps:
            return plan
        # Chosen once, so that a stall falls in the same round of each pair, while the order alternates.
        stride, paired = max(side.trial.stride for side in rounds.sides), rounds.paired
        slower = median(max(turn.seconds / turn.steps for turn in both) for both in paired)
        steps = stride * math.ceil(turn_seconds(turn for both in paired for turn in both) / (slower * stride))
        step_seconds = median(
            sum(turn.seconds / turn.steps + turn.untimed_seconds / steps for turn in both) for both in paired
        )
        return replace(plan, turn_steps=steps, step_seconds=step_seconds)


class FreshPairs:
    """The pairs of one comparison, one after another."""

    def __init__(
        self,
        runner: TrialRunner,
        jobs: tuple[Job, Job],
        deadline: float,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` is called when a pair's processes are warm, and again when they have been measured."""
        self.jobs, self._runner, self._check = jobs, runner, check
        self._plan = PairPlan(deadline - time.monotonic(), deadline)

    def seconds_spent(self, long: bool) -> float:
        return sum(pair.seconds for pair in self._plan.past if pair.is_long == long)

    def reserve(self, share: float) -> None:
        """Leave this share of the budget unused, in place of what was reserved before."""
        self._plan = replace(self._plan, reserved_share=share)

    def run_freely(self, least_steps: int) -> None:
        if not self._plan.free.replaces_turns:
            free = replace(self._plan.free, least_steps=least_steps, most_steps=math.inf)
            self._plan = replace(self._plan, free=free, long=LongPlan())

    def rehearse(self, is_wanted: bool) -> None:
        self._plan = replace(self._plan, rehearses=is_wanted)

    def hurry(self, is_wanted: bool) -> None:
        self._plan = replace(self._plan, is_hurried=is_wanted)

    def leave_allocators(self) -> None:
        self._plan = replace(self._plan, steadies=False)

    def measure(self, long: bool) -> Pair | None:
        # A verdict matters more than its explanation, so repeating a stall may use the time kept for that.
        if long and self._plan.long.repeats_a_stall:
            self.reserve(0.0)
        plan = self._plan
        if long and plan.is_hurried and sum(pair.is_long for pair in plan.past) >= _HURRIED_LONG_PAIRS:
            return None
        is_long = long or plan.free.replaces_turns
        if time.monotonic() + (plan.long.least_seconds if is_long else plan.start_seconds) > plan.deadline:
            return None
        try:
            return self._runner.with_fallback(lambda: self._next(long), plan.deadline)
        except OutOfTime as late:
            self._runner.check_hang(late)
            return None

    def _next(self, long: bool) -> Pair:
        try:
            pair, self._plan = next_pair(self._runner, self.jobs, self._plan, long, self._check)
        except _TooShort as short:
            self._plan = short.plan
            return self._next(long)
        return pair


class _TooShort(Exception):
    """The job ended before its turns. With `plan`, its free run is shorter."""

    def __init__(self, plan: PairPlan) -> None:
        self.plan = plan


def next_pair(
    runner: TrialRunner, jobs: tuple[Job, Job], plan: PairPlan, long: bool, check: Callable[[], None]
) -> tuple[Pair, PairPlan]:
    """Start and measure one pair. Also returns the plan for the pair after it."""
    # Short pairs begin with the base first and long ones with the other side, and each kind then alternates.
    base_first = sum(pair.asked_long == long for pair in plan.past) % 2 == int(long)
    order, start = 1 if base_first else -1, time.monotonic()
    with runner.open(jobs[::order], plan.deadline) as opened:
        trials = opened[::order]
        check()
        opened_at = time.monotonic()
        if plan.past:  # the first pair also waited for the fork server, or started its sides one by one
            plan = replace(plan, start_seconds=opened_at - start)
        paired: list[Round] = []
        if runner.whole_runs:
            rounds = take_turns(trials, plan.deadline, up_to((1, 1), 1), last_goes_first=not base_first)
            pair = replace(rounds.pair(), is_long=True)
        else:
            pair, paired, plan = _measure_live(trials, plan, long, base_first)
        measuring_seconds = time.monotonic() - opened_at
        check()
        if pair.is_long and not plan.long.totals:
            seconds = time.monotonic() - start
            has_own_length = plan.steps_to_end or not paired
            plan = replace(
                plan, long=LongPlan(seconds) if has_own_length else LongPlan.after(pair, paired, seconds)
            )
        base, other = (
            replace(trial.observed(), steps=turn.steps)
            for trial, turn in zip(trials, (pair.base, pair.other))
        )
        with contextlib.suppress(OutOfTime):  # the pair's steps still count
            if plan.rehearses and not runner.whole_runs:
                rehearse_in_turns(opened, plan.deadline)
                # The peaks stay those of the steps, so that they can be compared with other pairs'.
                base, other = (
                    replace(earlier, whole_run=trial.observed().whole_run)
                    for trial, earlier in zip(trials, (base, other))
                )
    past = [*plan.past, _PastPair(long, pair.is_long, time.monotonic() - start, measuring_seconds)]
    return replace(pair, infos=plan.infos(trials), observed=(base, other)), replace(plan, past=past)


def _measure_live(
    trials: Sequence[Trial], plan: PairPlan, long: bool, base_first: bool
) -> tuple[Pair, list[Round], PairPlan]:
    """Also returns the pair's turns, if it took any, and what they add to the plan."""
    steps, untimed = plan.free.steps(trials, plan.budget)
    if untimed and long and plan.turn_steps and not (plan.free.replaces_turns or plan.steps_to_end):
        # A deep queue takes many steps to drain.
        untimed = max(untimed, int(min(min(plan.long_totals(trials)) // 2, plan.free.most_steps)))
    try:
        free_run = run_freely(trials, plan.deadline, steps, untimed, last_goes_first=not base_first)
        plan = replace(plan, free=plan.free.after(free_run))
        if plan.free.replaces_turns:
            return replace(free_run, is_long=True), [], plan
        is_steadied = plan.steadies and steady_allocators(trials)
        before = _running_seconds(trials)
        rounds, is_long = _take_rounds(trials, plan, long, base_first)
    except TrialError as error:
        if isinstance(ended := error.__cause__, JobEnded) and steps > 1:
            raise _TooShort(replace(plan, free=plan.free.after_early_end(steps, ended.steps))) from None
        raise
    pair = replace(rounds.pair(), is_long=is_long, free_run=free_run, is_steadied=is_steadied)
    base, other = (after - start for start, after in zip(before, _running_seconds(trials)))
    if min(base, other) > 0 and not rounds.job_ended and not (is_long and plan.runs_long_pairs_freely):
        pair = replace(pair, running_ratio=(other / pair.other.samples) / (base / pair.base.samples))
    if is_long and plan.runs_long_pairs_freely:
        pair = pair.with_only_stalls(plan.long.typical)
    return pair, rounds.paired, plan.after(rounds)


def _running_seconds(trials: Sequence[Trial]) -> list[float]:
    return [usage_of(trial.pid).runnable_seconds if trial.pid else 0.0 for trial in trials]


def _take_rounds(
    trials: Sequence[Trial], plan: PairPlan, long: bool, base_first: bool
) -> tuple[Rounds, bool]:
    """The rounds, and whether they make a long pair."""
    short_seconds, start = plan.short_seconds(trials), time.monotonic()
    totals = plan.long_totals(trials) if plan.turn_steps else None
    # A run that is hardly longer than a short pair is always run in full.
    if totals and not long and max(totals) * plan.step_seconds > 2 * short_seconds:
        totals = None
    if totals:
        most_seconds = plan.budget * _OVERRUN_SHARE
    else:  # a pair that runs into the deadline is lost
        left = plan.deadline - start - _CLOSING_SECONDS - 2 * plan.step_seconds
        most_seconds = min(plan.lengthened(short_seconds), left)

    def is_enough(rounds: Rounds) -> bool:
        nonlocal most_seconds
        base, other = (side.turns[-1].seconds for side in rounds.sides)
        if totals and not plan.long.totals and other - base > max(STALL_SHARE * rounds.seconds, 1):
            # A stall counts only if it comes again, so there must be time to take these steps once more.
            most_seconds = min(most_seconds, _LONG_SHARE * (plan.end - start))
        return rounds.is_balanced and rounds.seconds > most_seconds

    schedule = same_steps(plan.turn_steps)
    if totals and plan.turn_steps:
        schedule = (in_one_round if plan.runs_long_pairs_freely else up_to)(totals, plan.turn_steps)
    rounds = take_turns(trials, plan.deadline, schedule, is_enough, last_goes_first=not base_first)
    return rounds, totals is not None or rounds.job_ended
