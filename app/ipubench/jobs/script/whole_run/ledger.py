"""Add up a script's steps and what it does between them, and scale that to its whole run."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Iterable, Iterator, Mapping

from ipubench.jobs.script.counting.between import Between
from ipubench.jobs.script.counting.steps import ScriptStep
from ipubench.probe.messages import Outline
from ipubench.probe.profiling.findings import Timed
from ipubench.results.formatting import counted
from ipubench.results.whole_run import RunAccount, RunFunction

_PARTS = ("validation", "checkpoint", "other")
_MOST_FUNCTIONS = 3
"""Of each part."""
_SMALLEST_FUNCTION = 0.1
"""Of its part."""
_LENGTHS_AGREE = 0.02


@dataclass
class _Event:
    """The sums over all the times that something came between two steps."""

    count: int = 0
    first_step: int = 0
    last_step: int = 0
    is_scaled: bool = False
    seconds: Counter[str] = field(default_factory=Counter)
    """`other` is all that lies outside the model and the loader's waits, so it holds a usual step's share too."""
    functions: Counter[Timed] = field(default_factory=Counter)

    def add(self, script_step: ScriptStep, number: int) -> None:
        between = script_step.between
        self.count, self.first_step, self.last_step = self.count + 1, self.first_step or number, number
        self.is_scaled |= between.is_scaled
        self.seconds.update(
            {
                "validation": max(between.validation, script_step.validation_seconds),
                "checkpoint": between.checkpoint,
                "other": script_step.outside_model - between.in_step,
            }
        )
        for timed in between.functions:
            self.functions[timed._replace(seconds=0.0)] += timed.seconds  # type: ignore[assignment]


class Ledger:
    """Give it rank 0's steps in order. Its memory does not grow with them."""

    def __init__(self, started: float, length: int | None = None) -> None:
        """`started` is when the command was, by `time.perf_counter`. `length` is the run's, if that is known."""
        self._given_length = length
        self.outline = Outline()
        self.steps = 0
        self.ending: tuple[float, Between] | None = None
        self.is_cut_short = False
        """Whether any event was brought forward."""
        self.first_schedule: tuple[int, int] | None = None
        """The scheduler's position and length in the first step."""
        self.obstacle: str | None = None
        self._started = started
        self._first: ScriptStep | None = None
        self._warm_up: Counter[str] = Counter()
        self._usual: Counter[str] = Counter()
        """Sums over the timed steps in which no epoch ended, or over all of them if one ended in each."""
        self._has_usual = False
        self._all: Counter[str] = Counter()
        self._natural: dict[str, _Event] = defaultdict(_Event)
        self._reached: dict[str, _Event] = defaultdict(_Event)
        self._schedules: dict[bool, tuple[int, int, int]] = {}
        """The steps, the epoch ends and the scheduler's position: before any epoch was ended early, and since."""

    @property
    def epoch_ends(self) -> int:
        return sum(events["epoch"].count for events in (self._natural, self._reached) if "epoch" in events)

    def add(self, script_step: ScriptStep, samples: int, role: str) -> None:
        """`samples` are all ranks'. `role` is `warm-up`, `timed`, `aside`, or the event brought forward."""
        self.steps += 1
        self._first = self._first or script_step
        step, between = script_step.step, script_step.between
        self._all.update({"samples": samples, "seconds": step.seconds + script_step.validation_seconds})
        self.is_cut_short |= role in ("epoch", "validation", "checkpoint", "end")
        if role in ("validation", "checkpoint") or (role == "epoch" and between.ends_epoch):
            return self._reached[role].add(script_step, self.steps)
        if self.steps > 1 and (between.ends_epoch or between.validation or between.checkpoint):
            name = "epoch" if between.ends_epoch else "validation" if between.validation else "checkpoint"
            self._natural[name].add(script_step, self.steps)
        outside = script_step.outside_model - between.in_step
        sums = {"steps": 1, "seconds": step.seconds - between.in_step, "samples": samples, "outside": outside}
        if between.ends_epoch:
            sums.update(seconds=sums["seconds"] - outside, outside=0.0)
        if role == "warm-up":
            self._warm_up.update(sums)
        elif role == "timed" and not (between.ends_epoch and self._has_usual):
            if not (between.ends_epoch or self._has_usual):
                self._usual, self._has_usual = Counter(), True
            self._usual.update({**sums, "batches": script_step.batches})

    def read_schedule(self, schedule: tuple[int, int] | None) -> None:
        if schedule and not self.ending:
            self._schedules[self.is_cut_short] = self.steps, self.epoch_ends, schedule[0]

    @property
    def step_seconds(self) -> float:
        return self._usual["seconds"] / max(self._usual["steps"], 1)

    @property
    def steps_per_epoch(self) -> int | None:
        if (natural := self._natural.get("epoch")) and natural.count > 1:
            return round((natural.last_step - natural.first_step) / (natural.count - 1))
        if natural and not self.outline.steps_per_epoch:
            return natural.first_step - 1
        batches = self._usual["batches"] / max(self._usual["steps"], 1)
        by_loader = math.ceil(self.outline.batches / batches) if self.outline.batches and batches else None
        return self.outline.steps_per_epoch or by_loader

    @property
    def most_steps(self) -> int | None:
        """The run's length or, where that is unknown, as many steps as its loops allow."""
        rounds, epoch = self.outline.rounds, self.steps_per_epoch
        by_loops = rounds[0] * (epoch or 1) if rounds and rounds[0] and (epoch or not rounds[1:]) else None
        return self._length() or by_loops

    def account(self) -> RunAccount | None:
        if not (self._first and self._usual["steps"]):
            return None
        epoch, steps, events = self.steps_per_epoch, self._length(), self._events()
        cycle = epoch or next((round(period) for _, period in events.values()), None)
        per_step, functions = self._recurring(events.values(), cycle or 1, steps)
        slower_at_first = self._warm_up["seconds"] - self._warm_up["steps"] * self.step_seconds
        start_up = self._first.start - self._started + max(slower_at_first, 0)
        functions += [timed for timed in self._first.between.functions if timed.phase == "start_up"]
        ending = None
        if self.ending:
            # The last epoch's end comes after the last step, and is among the recurring parts already.
            last_end = events.get("epoch")
            ending = max(self.ending[0] - (sum(self._means(last_end[0]).values()) if last_end else 0), 0)
            functions += [
                timed._replace(phase="ending") for timed in self.ending[1].functions if not last_end
            ]
        is_measured = self.ending is not None and not self.is_cut_short
        samples = self._usual["samples"] / self._usual["steps"]
        total = start_up + steps * sum(per_step.values()) + (ending or 0) if steps else None
        if self.ending and is_measured:
            total = self._first.start - self._started + self._all["seconds"] + self.ending[0]
        is_known = epoch and "epoch" in events
        return RunAccount(
            start_up_seconds=start_up,
            steps_per_epoch=epoch,
            validation_seconds=per_step["validation"] * epoch if epoch and is_known else None,
            checkpoint_seconds=per_step["checkpoint"] * epoch if epoch and is_known else None,
            epoch_seconds=sum(per_step.values()) * epoch if epoch and is_known else None,
            total_seconds=total if is_known or is_measured or not epoch else None,
            samples_per_sec=(self._all["samples"] if is_measured else samples * steps) / total
            if total and steps and (is_known or is_measured or not epoch)
            else None,
            steps=steps,
            samples_per_step=samples,
            cycle_steps=cycle,
            per_step=per_step,
            ending_seconds=ending,
            is_measured=is_measured,
            functions=_largest(functions),
            notes=[] if is_measured else [*filter(None, [self.obstacle]), *self._notes(events)],
            obstacle=self.obstacle,
        )

    def _events(self) -> dict[str, tuple[_Event, float]]:
        """Each with the steps from one to the next. Those that were brought forward replace the others."""
        events = {}
        for name, natural in (
            self._natural.items() if not (self.outline.has_trainer and self._reached) else ()
        ):
            # What came only once has a period of at least the steps before it, and of those since.
            once = max(natural.first_step - 1, self.steps - natural.first_step)
            period = (
                (natural.last_step - natural.first_step) / (natural.count - 1) if natural.count > 1 else once
            )
            events[name] = natural, self.outline.periods.get(name, period)
        for name, event in self._reached.items():
            if every := self.steps_per_epoch if name == "epoch" else self.outline.periods[name]:
                events[name] = event, every
        if self.ending and "epoch" not in events and self.steps_per_epoch:  # the run has only one epoch
            seconds, between = self.ending
            only = _Event(1, is_scaled=between.is_scaled)
            other = seconds - between.validation - between.checkpoint
            only.seconds.update(
                {"validation": between.validation, "checkpoint": between.checkpoint, "other": other}
            )
            only.functions.update({timed._replace(seconds=0.0): timed.seconds for timed in between.functions})
            events["epoch"] = only, self.steps_per_epoch
        return events

    def _recurring(
        self, events: Iterable[tuple[_Event, float]], cycle: int, steps: int | None
    ) -> tuple[dict[str, float], list[Timed]]:
        """The seconds of each part in a step, and those of its functions in a cycle."""
        per_step, functions = {"steps": self.step_seconds}, []
        for event, period in events:
            frequency = (steps // period) / steps if steps and self.outline.has_trainer else 1 / period
            for part, seconds in self._means(event).items():
                per_step[part] = per_step.get(part, 0.0) + seconds * frequency
            weight = frequency * cycle / event.count
            functions += [timed._replace(seconds=weight * time) for timed, time in event.functions.items()]
        return per_step, functions

    def _means(self, event: _Event) -> dict[str, float]:
        means = {part: event.seconds[part] / event.count for part in _PARTS}
        return {**means, "other": max(means["other"] - self._usual["outside"] / self._usual["steps"], 0)}

    def _length(self) -> int | None:
        epoch, rounds = self.steps_per_epoch, list(self.outline.rounds)
        if self.ending and not self.is_cut_short:
            return self.steps
        if self.outline.steps or self._given_length:
            return self.outline.steps or self._given_length
        if (
            self.ending
            and epoch
            and rounds[:1] in ([None], [self.epoch_ends + 1])
            and not self.outline.may_end_early
        ):
            return epoch * (self.epoch_ends + 1)
        if not (self.first_schedule and False in self._schedules) or len(rounds) > (2 if epoch else 1):
            return None  # an outer loop may repeat the training, as over folds
        (start, length), (step, _, position) = self.first_schedule, self._schedules[False]
        _, ends, latest = self._schedules[max(self._schedules)]
        if position - start >= step - 1 > 0:
            steps = (length - start) // round((position - start) / (step - 1))
        elif epoch and latest - start == ends > 0:
            steps = (length - start) * epoch
        else:
            return None
        # A schedule may be shorter or longer than the loop that follows it.
        by_loop = rounds[0] * (epoch if epoch and rounds[1:] else 1) if rounds and rounds[0] else steps
        return steps if steps >= step and abs(by_loop / steps - 1) < _LENGTHS_AGREE else None

    def _notes(self, events: Mapping[str, tuple[_Event, float]]) -> Iterator[str]:
        if any(event.is_scaled for event, _ in events.values()):
            yield "Validation was sampled, and scaled by its loader's length."
        if self.outline.may_end_early:
            yield "The script's loop can end early, which would shorten the run."
        if not (self.outline.has_trainer and self._reached) and events.keys() <= {"epoch"}:
            yield f"What comes less often than every {counted(self.steps, 'step')} was not reached."


def _largest(functions: Iterable[Timed]) -> list[RunFunction]:
    seconds: Counter[Timed] = Counter()
    parts: Counter[str] = Counter()
    for timed in functions:
        seconds[timed._replace(seconds=0.0)] += timed.seconds  # type: ignore[assignment]
        parts[timed.phase] += timed.seconds  # type: ignore[assignment]
    kept: list[RunFunction] = []
    for timed, time in seconds.most_common():
        is_large = time > _SMALLEST_FUNCTION * parts[timed.phase]
        if is_large and sum(other.part == timed.phase for other in kept) < _MOST_FUNCTIONS:
            place = timed.place
            kept.append(
                RunFunction(
                    part=timed.phase,
                    where=place.label,
                    seconds=time,
                    in_torch=timed.in_torch,
                    is_users=place.is_users,
                )
            )
    return kept
