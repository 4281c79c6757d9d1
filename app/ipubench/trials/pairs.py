"""Measure two jobs in pairs of fresh processes.

Many short pairs give the precision, because each process has a speed offset of its own. A few long pairs give
the coverage: they run through the configured steps, and so meet the epoch starts and the rare stalls.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import replace
from statistics import median
from typing import Callable, Protocol, Sequence

from ipubench.jobs.protocol import Job
from ipubench.jobs.trial import JobEnded, OutOfTime, Trial, TrialInfo
from ipubench.trials.coverage import steps_to_cover
from ipubench.trials.long_plan import STALL_SHARE, LongPlan
from ipubench.trials.runner import TrialRunner
from ipubench.trials.turns import Pair, Round, rounds, turn_seconds

_SHORT_SECONDS = (1.0, 8.0)
_SHORT_OVER_START, _SHORT_ROUNDS = 3, 16
"""Within those limits, a short pair lasts this many times as long as its start, and for this many rounds."""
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


class FreshPairs:
    def __init__(
        self,
        runner: TrialRunner,
        jobs: tuple[Job, Job],
        deadline: float,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` is called when a pair's processes are warm, and again when they have been measured."""
        self.jobs = jobs
        self._runner, self._deadline, self._check = runner, deadline, check
        self._end, self._budget = deadline, deadline - time.monotonic()
        self._short_seconds = _SHORT_SECONDS[0]
        self._turn_steps: int | None = None
        self._step_seconds = 0.0
        """The wall time in which both sides take one step."""
        self._steps_to_end: int | None = None
        """The steps that the job was found to take before it ends."""
        self._counts: Counter[bool] = Counter()
        self._spent = {False: 0.0, True: 0.0}
        self._start_seconds = self._measuring_seconds = 0.0
        """What the latest pair took to start, and what all pairs have spent on their rounds."""
        self._long = LongPlan()

    def seconds_spent(self, long: bool) -> float:
        return self._spent[long]

    def reserve(self, share: float) -> None:
        """Leave this share of the budget unused, in place of what was reserved before."""
        self._deadline = self._end - share * self._budget

    def measure(self, long: bool) -> Pair | None:
        start = time.monotonic()
        # A verdict matters more than its explanation, so repeating a stall may use the time kept for that.
        if long and self._long.repeats_a_stall:
            self._deadline = self._end
        needed = self._long.least_seconds if long else self._start_seconds
        if start + needed > self._deadline:
            return None
        try:
            pair = self._pair(long, base_first=self._counts[long] % 2 == long)
        except OutOfTime as late:
            self._runner.check_hang(late)
            return None
        self._counts[long] += 1
        self._spent[pair.is_long] += time.monotonic() - start
        return pair

    def _pair(self, long: bool, base_first: bool) -> Pair:
        order, start = 1 if base_first else -1, time.monotonic()
        with self._runner.open(self.jobs[::order], self._deadline) as opened:
            base, other = opened[::order]
            self._check()
            started = time.monotonic()
            # The first pair also waited for the fork server, or started its sides one by one.
            if self._counts:
                self._start_seconds = started - start
            if self._runner.whole_runs:
                taken, long = [next(rounds(base, other, base_first, self._deadline))], True
            else:
                taken, long = self._take_rounds(base, other, base_first, long)
            self._measuring_seconds += time.monotonic() - started
            self._check()
            pair = Pair.of(taken)
            if long and not self._long.totals:
                seconds, has_own_length = (
                    time.monotonic() - start,
                    self._runner.whole_runs or self._steps_to_end,
                )
                self._long = LongPlan(seconds) if has_own_length else LongPlan.after(pair, taken, seconds)
            observed = (
                replace(base.observed(), steps=pair.base.steps),
                replace(other.observed(), steps=pair.other.steps),
            )
        return replace(pair, is_long=long, infos=self._infos(base, other), observed=observed)

    def _take_rounds(
        self, base: Trial, other: Trial, base_first: bool, long: bool
    ) -> tuple[list[Round], bool]:
        wanted = max(
            _SHORT_OVER_START * self._start_seconds, _SHORT_ROUNDS * (base.step_seconds + other.step_seconds)
        )
        self._short_seconds = min(max(wanted, _SHORT_SECONDS[0]), _SHORT_SECONDS[1])
        totals = self._totals(base, other) if self._turn_steps else None
        # A run that is hardly longer than a short pair is always run in full.
        if totals and not long and max(totals) * self._step_seconds > 2 * self._short_seconds:
            totals = None
        long = totals is not None
        seconds = self._budget * _OVERRUN_SHARE if long else self._seconds_of_short_pair()
        start, taken = time.monotonic(), []
        end = start + seconds
        if not long:  # a pair that runs into the deadline is lost
            end = min(end, self._deadline - _CLOSING_SECONDS - 2 * self._step_seconds)
        try:
            for turns in rounds(base, other, base_first, self._deadline, self._turn_steps, totals):
                taken.append(turns)
                stall = turns[1].seconds - turns[0].seconds
                if (
                    long
                    and not self._long.totals
                    and stall > max(STALL_SHARE * (time.monotonic() - start), 1)
                ):
                    # It counts only if it comes again, so there must be time to take these steps once more.
                    end = min(end, start + _LONG_SHARE * (self._end - start))
                if len(taken) % 2 == 0 and time.monotonic() > end:
                    break
        except JobEnded as ended:
            if not taken:
                raise ended.error from None
            self._steps_to_end = min(sum(turn.steps for turn in turns) for turns in zip(*taken))
            long = True
        if not self._turn_steps:
            self._choose_turn_steps(taken, max(base.stride, other.stride))
        return taken, long

    def _seconds_of_short_pair(self) -> float:
        if sum(self._counts.values()) < _QUICK_PAIRS:
            return self._short_seconds
        starting = sum(self._spent.values()) - self._measuring_seconds + self._start_seconds
        wanted = min(
            _SHORT_OVER_START * starting - self._measuring_seconds, _MOST_OVER_START * self._start_seconds
        )
        seconds = max(wanted, self._short_seconds)
        is_last = time.monotonic() + seconds + (1 + _SHORT_OVER_START) * self._start_seconds > self._deadline
        return math.inf if is_last else seconds

    def _choose_turn_steps(self, taken: Sequence[Round], stride: int) -> None:
        """Chosen once, so that a stall falls in the same round of each pair, while the order alternates."""
        turns = [turn for both in taken for turn in both]
        slower = median(max(turn.seconds / turn.steps for turn in both) for both in taken)
        self._turn_steps = steps = stride * math.ceil(turn_seconds(turns) / (slower * stride))
        self._step_seconds = median(
            sum(turn.seconds / turn.steps + turn.untimed_seconds / steps for turn in both) for both in taken
        )

    def _totals(self, base: Trial, other: Trial) -> tuple[int, int]:
        """The steps of a long pair's sides. A very short run is repeated, to last as long as a short pair."""
        left = self._deadline - time.monotonic()
        if planned := self._long.totals_within(left):
            return planned
        affordable = min(self._budget * _LONG_SHARE, left * _OVERRUN_SHARE) / self._step_seconds
        first, second = (steps_to_cover(info, affordable) for info in self._infos(base, other))
        least = max(self._short_seconds / self._step_seconds, 2 * (self._turn_steps or 1))
        repeats = math.ceil(least / max(first, second))
        return first * repeats, second * repeats

    def _infos(self, base: Trial, other: Trial) -> tuple[TrialInfo, TrialInfo]:
        first, second = (
            replace(trial.info, run_steps=self._steps_to_end or trial.info.run_steps)
            for trial in (base, other)
        )
        return first, second
