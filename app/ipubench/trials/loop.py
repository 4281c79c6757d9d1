"""The loop in which trials take turns, for gate, diagnose, tune and bisect.

In a round each side takes its turn while the others are frozen. The order is reversed from round to round (ABC,
CBA), so that a steady drift of the machine cancels. A caller says how long the turns are, and when to stop.
A free run is one round in which each side's turn is long, so that nothing goes on unseen.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field, replace
from typing import Callable, Iterable, Optional, Sequence

from ipubench.host.machine import page_fault_seconds, usage_of
from ipubench.jobs.trial import JobEnded, Trial, Turn, total
from ipubench.trials.coverage import with_untimed_stalls
from ipubench.trials.turns import LEAST_TIME_SHARE, Pair, Round, steps_for, turn_seconds

_SLICE_SECONDS = 0.02
"""Longer steps alternate within the step. On the ordinary jobs that halves the scatter of a round, and beside a
busy neighbour it leaves a fifth."""
_MOST_REHEARSALS, _REHEARSAL_SECONDS = 10, 1.5
"""Short ones are repeated, because a script may validate or save only in some epochs."""
_VALIDATION_SECONDS = 0.6
"""A longer validation pass is sampled for this long."""


@dataclass
class Side:
    """A trial, what its turns ask of it, and the turns that it has taken. Two sides may share one trial."""

    trial: Trial
    profile: str | None = None
    """As for `Trial.turn`."""
    turns: list[Turn] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return sum(turn.steps for turn in self.turns)

    @property
    def total(self) -> Turn:
        """The sum of its turns, with the stalls that fell between them."""
        return total(with_untimed_stalls(self.turns))

    def take_turn(self, steps: int, deadline: float) -> None:
        self.turns.append(self.trial.turn(steps, deadline, self.profile))


@dataclass
class Rounds:
    """The complete rounds so far."""

    sides: Sequence[Side]
    count: int = 0
    seconds: float = 0.0
    """Their wall time."""
    job_ended: bool = False

    @property
    def is_balanced(self) -> bool:
        """Whether each order has been used equally often."""
        return self.count % 2 == 0

    @property
    def paired(self) -> list[Round]:
        """The turns of two sides, round by round."""
        base, other = self.sides
        return list(zip(base.turns, other.turns))

    def pair(self) -> Pair:
        return Pair.of(self.paired)


Schedule = Callable[[Rounds], Optional[Sequence[Iterable[int]]]]
"""For each side, the steps of its turns in the next round, which is usually one turn. None ends the rounds."""


def same_steps(steps: int | None = None) -> Schedule:
    """Every side takes `steps` steps in a turn; by default, the fewest that can be timed well."""

    def schedule(rounds: Rounds) -> list[list[int]]:
        trials = [side.trial for side in rounds.sides]
        count = steps or steps_for(trials, turn_seconds(turn for side in rounds.sides for turn in side.turns))
        return [[count] for _ in trials]

    return schedule


def up_to(totals: Sequence[int], steps: int) -> Schedule:
    """Each side takes exactly its total. That with the smallest takes `steps` in a turn, and the others more."""
    least = min(totals)

    def schedule(rounds: Rounds) -> list[list[int]] | None:
        before, after = rounds.count * steps, min((rounds.count + 1) * steps, least)
        if before >= least:
            return None
        return [[after * whole // least - before * whole // least] for whole in totals]

    return schedule


def in_one_round(totals: Sequence[int], steps: int) -> Schedule:
    """The turns of `up_to`, with each side taking all of its own in a row."""
    turns: list[list[int]] = [[] for _ in totals]
    for count in range(math.ceil(min(totals) / steps)):
        for own, more in zip(turns, up_to(totals, steps)(Rounds((), count)) or ()):
            own += more
    return lambda rounds: None if rounds.count else turns


def same_seconds(seconds: float) -> Schedule:
    """Every turn lasts about this long, for sides whose steps are not alike."""
    return lambda rounds: [[steps_for([side.trial], seconds)] for side in rounds.sides]


def take_turns(
    trials: Sequence[Trial | Side],
    deadline: float,
    schedule: Schedule,
    until: Callable[[Rounds], bool] = lambda _: False,
    *,
    last_goes_first: bool = False,
    fewest_rounds: int = 1,
) -> Rounds:
    """Take rounds until `until` is true after one, or the schedule or a job ends. Raises OutOfTime at the deadline.

    A job that ends is an error only if fewer than `fewest_rounds` are complete. Its last, partial round is dropped.
    """
    rounds = Rounds([trial if isinstance(trial, Side) else Side(trial) for trial in trials])
    start = time.monotonic()
    while steps := schedule(rounds):
        order = list(zip(rounds.sides, steps))
        if rounds.is_balanced == last_goes_first:
            order.reverse()
        lengths = [len(side.turns) for side in rounds.sides]
        try:
            _take_round(order, deadline)
        except JobEnded as ended:
            if rounds.count < fewest_rounds:
                raise ended.error from ended
            for side, length in zip(rounds.sides, lengths):
                del side.turns[length:]
            rounds.job_ended = True
        else:
            rounds.count += 1
        rounds.seconds = time.monotonic() - start
        if rounds.job_ended or until(rounds):
            break
    return rounds


@dataclass
class _FreeSide(Side):
    blocked_share: float = 0.0
    fault_share: float = 0.0
    """Of its latest turn: in which its main thread was blocked, and in which page faults were served."""

    def take_turn(self, steps: int, deadline: float) -> None:
        if not (pid := self.trial.pid):
            return super().take_turn(steps, deadline)
        before, start = usage_of(pid), time.monotonic()
        super().take_turn(steps, deadline)
        seconds, after = time.monotonic() - start, usage_of(pid)
        self.blocked_share = 1 - (after.runnable_seconds - before.runnable_seconds) / seconds
        self.fault_share = (after.page_faults - before.page_faults) * page_fault_seconds() / seconds


def run_freely(
    trials: Sequence[Trial], deadline: float, steps: int, untimed: int, last_goes_first: bool
) -> Pair:
    """Two sides take all their steps, one after the other. `untimed` steps first drain what was read ahead."""
    base, other = sides = [_FreeSide(trial) for trial in trials]
    turns = [count for count in (untimed, steps) if count]
    take_turns(sides, deadline, lambda _: [turns, turns], lambda _: True, last_goes_first=last_goes_first)
    pair = Pair.of([(base.turns[-1], other.turns[-1])])
    # A share is of a side's own time, and the other side's time is `exp(-overall)` times the base's.
    waits = other.blocked_share * math.exp(-pair.overall) - base.blocked_share
    faults = other.fault_share * math.exp(-pair.overall) - base.fault_share
    both, alone = (-math.log(max(1 + added, LEAST_TIME_SHARE)) for added in (waits + faults, faults))
    return replace(pair, blocked_change=both, fault_change=alone, blocked_share=base.blocked_share)


def rehearse_in_turns(trials: Sequence[Trial], deadline: float) -> None:
    """Have the jobs validate and save a few times each, running freely."""
    start = time.monotonic()
    for count in range(_MOST_REHEARSALS):
        if count >= 2 and time.monotonic() > start + _REHEARSAL_SECONDS:
            return
        can_go_on = [
            trial.rehearse(deadline, _VALIDATION_SECONDS) for trial in trials[:: -1 if count % 2 else 1]
        ]
        if not all(can_go_on):
            return


def steady_allocators(trials: Sequence[Trial]) -> bool:
    """Returns False if a side sets its own allocator, since steadying would hide what a commit changes there."""
    if can_steady := all(trial.can_steady_allocator for trial in trials):
        for trial in trials:
            trial.steady_allocator()
    return can_steady


def _take_round(order: Sequence[tuple[Side, Iterable[int]]], deadline: float) -> None:
    if all(steps == [1] for _, steps in order) and _can_slice([side for side, _ in order]):
        # The sides alternate within their one step, and the turns below only collect the results.
        waiting = [side.trial for side, _ in order]
        while waiting:
            waiting = [trial for trial in waiting if not trial.run_slice(_SLICE_SECONDS, deadline)]
    for side, steps in order:
        for count in steps:
            side.take_turn(count, deadline)


def _can_slice(sides: Sequence[Side]) -> bool:
    """Each pause costs a little, and more with more threads, so the sides must have equally many."""
    if len(sides) < 2 or any(side.profile for side in sides):
        return False
    threads = {side.trial.slicing_threads for side in sides}
    is_long = min(side.trial.step_seconds for side in sides) > 2 * _SLICE_SECONDS
    return is_long and len(threads) == 1 and None not in threads
