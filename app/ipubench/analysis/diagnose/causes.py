"""Name what slows a job, from the surveys of its steps, and measure each cause that can be switched off."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from dataclasses import dataclass
from typing import Iterator, Sequence

from ipubench.analysis.diagnose.proof import SMALLEST_SHARE, Saving, measure_saving
from ipubench.jobs.profile import MODEL_PHASES, WORKERS, Breakdown
from ipubench.jobs.trial import JobEnded, OutOfTime, Trial, Turn, total
from ipubench.probe.profiling.findings import Place
from ipubench.results.diagnosis import Cause, Diagnosis
from ipubench.results.formatting import counted, duration, in_ms

_DOMINANT_SHARE = 0.2
"""Loading and the forward pass are the job's own work, so a function there is a cause only from this share."""
_SPOTTED_SHARE = 0.1
_MUCH_PADDING = 0.25
"""Of the tokens. Batches of texts that are sorted by length still have about a tenth."""
_ONE_EVENT_SHARE = 0.8
"""A cost of which one turn has this much may never come again, as with the collection that follows start-up."""
_CROWDED = 0.1
"""The share of the time for which the model's threads wait for a core."""
_SWITCHES = {
    "anomaly_detection": ("anomaly_detection", "Autograd's anomaly detection is on."),
    "debug_modes": ("debug_mode", "A profiler or another debug mode is on."),
    "flush_denormals": ("denormals", "The CPU is slow on denormal numbers."),
}


@dataclass
class Inquiry:
    """One trial, and what its surveyed turns showed."""

    trial: Trial
    turns: Sequence[Turn]
    step: Breakdown
    core_wait_seconds: float
    diagnosis: Diagnosis
    deadline: float

    def __post_init__(self) -> None:
        self.whole = total(self.turns)
        self.surveys = [turn.survey for turn in self.turns if turn.survey]
        self.speedups = {speedup.name: speedup for survey in self.surveys for speedup in survey.speedups}
        self.notes: list[str] = []

    def causes(self) -> Iterator[Cause]:
        for find in (
            self._in_the_code,
            self._recompilation,
            self._padding,
            self._device_waits,
            self._debug_modes,
            self._garbage_collection,
            self._worker_restart,
            self._core_contention,
        ):
            yield from find()

    def _saving(self, speedup: str, steps: int | None = None) -> Saving:
        return measure_saving(self.trial, speedup, self.deadline, steps)

    def _share(self, *phases: str) -> float:
        return (
            math.fsum(timed.seconds for timed in self.step.times if timed.phase in phases) / self.step.seconds
        )

    def _in_the_code(self) -> Iterator[Cause]:
        """What a speed-up spots among a step's calls takes the place of the function that it lies in."""
        functions, spotted = list(self._functions()), None
        try:
            with contextlib.suppress(JobEnded):
                spotted = self.trial.turn(1, self.deadline, "spot").survey
        except OutOfTime:
            yield from functions
            raise
        for found in spotted.speedups if spotted else ():
            same = next((cause for cause in functions if _line(cause.where) == _line(found.where)), None)
            saving = self._saving(found.name) if found.seconds is None else Saving()
            share = (found.seconds or 0) / self.step.seconds or (same and same.cost_percent / 100) or None
            if saving.is_clear or (found.seconds is not None and (share or 0) >= _SPOTTED_SHARE):
                functions = [cause for cause in functions if cause is not same]
                yield _measured(found.name, found.where, found.what, found.fix, saving, share)
            elif found.seconds is None and not saving.is_ruled_out:
                self.notes.append(f"At {found.where}: {found.what} What that costs could not be measured.")
        yield from functions

    def _functions(self) -> Iterator[Cause]:
        step, has_workers = self.step, bool(self.trial.info.workers)
        # Of what workers do, a step pays only the part that a perfect loader would save.
        lost = 1 - 1 / (1 + self.diagnosis.perfect_loader_gain_percent / 100)
        in_workers = min(lost / (self._share(WORKERS) or 1), 1)
        shares: Counter[tuple[Place, bool]] = Counter()
        for timed in step.times:
            share = timed.seconds / step.seconds * (in_workers if timed.phase == WORKERS else 1)
            is_waiting = timed.phase == "device" or (timed.phase == "loader_wait" and has_workers)
            is_model = timed.in_torch and timed.phase != "other"
            is_model |= timed.phase == "forward" and not self._forward_is_slow()
            if not (is_waiting or is_model or timed.phase in ("compile", "garbage_collection")):
                is_own_work = timed.phase in ("loader_wait", WORKERS, "forward", "backward")
                if self.surveys[0].is_asynchronous:  # host time costs only what the device does not hide
                    unknown = math.inf if is_own_work else 0.0
                    share = min(share, self.whole.phases.get(timed.phase, unknown) / self.whole.seconds)
                shares[timed.place, is_own_work] += share  # type: ignore[assignment]
        # Any loop spends a few per cent on torch's own chores, such as clipping and clearing the gradients.
        chores = {timed.place for timed in step.times if timed.in_torch and timed.phase == "other"}
        for (place, is_own_work), share in shares.items():
            if share >= (
                _DOMINANT_SHARE if is_own_work else _SPOTTED_SHARE if place in chores else SMALLEST_SHARE
            ):
                yield Cause(
                    kind="function",
                    where=place.label,
                    share_percent=100 * min(share, 1),
                    what=f"It takes {in_ms(share * step.seconds)} of a step.",
                    fix="Make it cheaper, or compute its result once and keep it."
                    if is_own_work
                    else "Make it cheaper, or run it less often.",
                )

    def _forward_is_slow(self) -> bool:
        """A backward pass does about twice the arithmetic of its forward pass."""
        return self._share("forward") > self._share("backward") > 0

    def _recompilation(self) -> Iterator[Cause]:
        count, share = sum(survey.compilations for survey in self.surveys), self._share("compile")
        if count and share >= SMALLEST_SHARE:
            latest = next((survey for survey in reversed(self.surveys) if survey.recompiled), self.surveys[0])
            reason = f" The last reason: {latest.recompile_reason}" if latest.recompile_reason else ""
            yield Cause(
                kind="recompilation",
                where=latest.recompiled.label if latest.recompiled else "torch.compile",
                share_percent=100 * min(share, 1),
                what=f"torch.compile compiled {counted(count, 'time')} in {self.whole.steps:,} steps, which took "
                f"{duration(share * self.whole.seconds)}.{reason}",
                fix="Keep that shape or value the same, pass a changing number as a tensor, or compile with "
                "dynamic=True.",
            )

    def _padding(self) -> Iterator[Cause]:
        counts = self.whole.counts
        if counts.get("padded_tokens") and "real_tokens" in counts:
            padding = 1 - counts["real_tokens"] / counts["padded_tokens"]
            passes = sum(self.step.phases.get(name, 0.0) for name in ("forward", "backward"))
            share = padding * passes / self.step.seconds
            if padding >= _MUCH_PADDING and share >= SMALLEST_SHARE:
                yield Cause(
                    kind="padding",
                    where="the model's input",
                    share_percent=100 * share,
                    what=f"{padding:.0%} of the tokens are padding. The share assumes that time goes with tokens.",
                    fix="Batch texts of similar length, and pad each batch only to its longest.",
                )

    def _device_waits(self) -> Iterator[Cause]:
        waits = Counter(place for survey in self.surveys for place in survey.device_waits)
        for place, count in waits.most_common(3):
            if count >= self.whole.steps / 2:
                yield Cause(
                    kind="device_wait",
                    where=place.label,
                    share_percent=None,
                    what=f"The host waits here for the GPU {count / self.whole.steps:.1f} times a step, and queues "
                    "no work meanwhile.",
                    fix="Keep the value on the GPU and read it every so many steps; copy with non_blocking=True.",
                )

    def _debug_modes(self) -> Iterator[Cause]:
        for name, (kind, what) in _SWITCHES.items():
            if speedup := self.speedups.get(name):
                saving = self._saving(name)
                # A debug mode is known to be on, whatever it costs. Denormals are only a suspicion.
                if saving.is_clear or not (saving.is_ruled_out or kind == "denormals"):
                    yield _measured(kind, speedup.where, what, speedup.fix, saving, None)

    def _garbage_collection(self) -> Iterator[Cause]:
        share = self._share("garbage_collection")
        by_turn = [
            math.fsum(timed.seconds for timed in survey.times if timed.phase == "garbage_collection")
            for survey in self.surveys
        ]
        if share >= SMALLEST_SHARE and by_turn[1:] and max(by_turn) > _ONE_EVENT_SHARE * sum(by_turn):
            self.notes.append(
                f"Python's garbage collector ran once for {duration(max(by_turn))}. Raise --steps to see whether "
                "that recurs."
            )
        elif share >= SMALLEST_SHARE:
            place = next(timed.place for timed in self.step.times if timed.phase == "garbage_collection")
            what = f"Python's garbage collector ran for {duration(share * self.whole.seconds)}, mostly from there."
            saving, fix = Saving(), "Make fewer Python objects, and remove any gc.collect() from the loop."
            if speedup := self.speedups.get("freeze_gc"):
                fix = speedup.fix
                # Short turns would miss collections that are rare.
                if all(by_turn):
                    saving = self._saving(speedup.name)
            yield _measured("garbage_collection", place.label or "the libraries", what, fix, saving, share)

    def _worker_restart(self) -> Iterator[Cause]:
        info, share = self.trial.info, self.whole.phases.get("epoch_start", 0.0) / self.whole.seconds
        if info.workers and info.persistent_workers is False and share >= SMALLEST_SHARE:
            speedup = self.speedups["persistent_workers"]
            saving = self._saving(speedup.name, info.steps_per_epoch) if info.steps_per_epoch else Saving()
            what = f"Each epoch starts {counted(info.workers, 'worker')} anew, and waits for a first batch."
            yield _measured("worker_restart", speedup.where, what, speedup.fix, saving, share)

    def _core_contention(self) -> Iterator[Cause]:
        threads, workers = self.surveys[0].threads, self.trial.info.workers or 0
        cores, waiting = self.diagnosis.usable_cores, self.core_wait_seconds / self.whole.seconds
        if waiting < _CROWDED * min(threads, cores) or self.surveys[0].is_asynchronous:
            return
        if threads + workers <= cores:
            self.notes.append(
                "Other programs often held the cores that the job needed, which distorts these figures."
            )
            return
        where = f"{counted(threads, 'thread')} and {counted(workers, 'worker')} on {counted(cores, 'core')}"
        enough = cores if threads > cores else max(cores - workers, 1)
        # As many threads as cores wait by spinning, which is no faster if another program holds one of the cores.
        is_ruled_out = True
        for fewer in dict.fromkeys([enough, max(enough // 2, 1)]):
            saving = self._saving(f"threads {fewer}") if fewer < threads else Saving()
            if saving.is_clear:
                yield _contention(where, fewer, saving)
                return
            is_ruled_out = is_ruled_out and saving.is_ruled_out
        if (
            threads > cores and not is_ruled_out
        ):  # turns too noisy to show the cost do not make the job healthy
            yield _contention(where, cores, Saving())
        else:
            self.notes.append(
                f"The cores are full: there are {where}, and fewer threads were not shown to help."
            )


def _line(where: str) -> str:
    return where.rpartition("(")[2]


def _contention(where: str, threads: int, saving: Saving) -> Cause:
    fix = f"Use {counted(threads, 'thread')}: torch.set_num_threads({threads}), or set benchmark.threads."
    return _measured("core_contention", where, "They wait for each other's cores.", fix, saving, None)


def _measured(kind: str, where: str, what: str, fix: str, saving: Saving, timed_share: float | None) -> Cause:
    share = saving.share if saving.is_clear else timed_share
    percent = None if share is None else 100 * min(share, 1)
    return Cause(kind=kind, where=where, share_percent=percent, what=what, fix=fix, measured=saving.is_clear)


def is_in_proportion(step: Breakdown) -> bool:
    """Whether the time goes where it does in a sound training step: most of it to the two passes."""
    forward, backward = (step.phases.get(name, 0.0) for name in ("forward", "backward"))
    passes = forward + backward + step.phases.get("device", 0.0)
    return passes > 0.7 * step.seconds and (not backward or forward < 1.5 * backward)


def model_advice(step: Breakdown, in_use: Sequence[str]) -> str:
    """For a job in which no cause was found, without the settings that it already has."""
    longest = max(MODEL_PHASES, key=lambda phase: step.phases.get(phase, 0.0))
    ideas = ["fused=True"] if longest == "optimizer" else ["mixed precision", "torch.compile"]
    ideas = [*(idea for idea in ideas if idea not in in_use), "a larger batch"]
    part = "update" if longest == "optimizer" else f"{longest} pass"
    return f"The {part} takes the longest. Untried: {', '.join(ideas)}."
