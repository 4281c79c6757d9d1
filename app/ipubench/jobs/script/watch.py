"""A script as a run to measure, for `ipubench watch`."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import shlex
import socket
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from ipubench.backends.registry import backend_named
from ipubench.errors import InputError, RunError
from ipubench.jobs.measurement import Measurement, Window, measure, now
from ipubench.jobs.metrics import CounterWindow, added, growth, summed
from ipubench.jobs.profile import OPERATOR_STEPS, breakdown, survey_steps, with_profile, with_workers
from ipubench.jobs.script.compute import compute_facts
from ipubench.jobs.script.counting.steps import rank_record
from ipubench.jobs.script.hosts import merged
from ipubench.jobs.script.job import ScriptJob
from ipubench.jobs.script.process import TIMEOUT
from ipubench.jobs.script.run import Ranks, ScriptRun
from ipubench.jobs.script.trial import as_turn
from ipubench.jobs.script.whole_run.rehearsal import Rehearsal
from ipubench.jobs.trial import OutOfTime, TrialInputError
from ipubench.planning.plan import Plan
from ipubench.probe.messages import LoaderInfo
from ipubench.probe.ranks.exchange import Report, Trouble
from ipubench.results.files import write_whole
from ipubench.results.formatting import counted, duration
from ipubench.results.machine import environment
from ipubench.results.rank import Counts
from ipubench.results.result import Facts, Result

DEFAULT_STEPS = 100
_SHARE_OF_RUN, _MOST_SECONDS, _MOST_STEPS = 0.1, 30.0, 5000
"""Without --steps, more are measured of a long run. A shared machine's speed can halve from one second to the next,
so hours cannot be predicted from a moment."""
_FEWEST_STEPS = 10
"""Without --steps, a script that ends early is measured if it took this many steps after its warm-up."""
_AGAIN = "again"
_HINT_SECONDS = 30


def watch(
    job: ScriptJob,
    timeout: float | None,
    progressed: Callable[[int, int], None],
    warn: Callable[[str], None],
    trace: Path | None = None,
) -> tuple[Result | None, list[str]]:
    """The result, which only the host of rank 0 gets, and notes on what the script wrote on this host.

    `progressed` gets the measured steps so far and in all. With `trace`, further steps are profiled.
    """
    started, silence = now(), timeout or TIMEOUT
    run = ScriptRun(replace(job, samples_start_up=True), is_paired=False, silence_seconds=silence)
    run.process.notices_hangs = timeout is None
    result, hosts = None, run.process.hosts
    with contextlib.closing(run.process), _naming_the_host(run):
        run.process.start()
        run.process.while_waiting = _PredictionHint(run.process.settings.predicted_file, warn)
        run.first_step(math.inf)
        run.process.while_waiting = lambda: None
        watched = WatchedRun(run, progressed)
        if hosts.index:
            watched.follow()
        else:
            result = measure(watched, started)
            result = _profiled(result, run, trace, silence) if trace else result
            if not run.predicts:
                Rehearsal(run).run()
                result = result.model_copy(update={"whole_run": run.ledger.account()})
            hosts.tell(None)
        hosts.close()
    notes = run.process.notes
    return result and result.with_notes(*notes), notes


class _PredictionHint:
    """Says once what to do if a script keeps calling its model without training."""

    def __init__(self, predicted_file: str, warn: Callable[[str], None]) -> None:
        self._file, self._warn = predicted_file, warn

    def __call__(self) -> None:
        with contextlib.suppress(OSError):
            if time.time() > os.path.getmtime(self._file) + _HINT_SECONDS:
                self._file = ""
                self._warn("The script has only predicted so far. If it never trains, give --task inference.")


@contextlib.contextmanager
def _naming_the_host(run: ScriptRun) -> Iterator[None]:
    """A failure on any host ends the command on all of them, with one message."""
    process, hosts = run.process, run.process.hosts
    error: Exception
    try:
        yield
        return
    except OutOfTime as late:
        what = "hangs: it took no step" if run.steps_taken else "never took a step"
        seconds = duration(min(late.waited, process.silence_seconds))
        reason = f"it {what} in {seconds}; if it needs that long, raise --timeout\n{late.report}"
        error = RunError(process.with_output(f"{process.name}: {reason.strip()}"))
        state = Report(str(error))
    except (InputError, RunError) as raised:
        error, state = (
            raised,
            Report(str(raised), isinstance(raised, InputError), not process.has_lost_a_peer()),
        )
    except Trouble as trouble:
        error, state = trouble, Report()
    except KeyboardInterrupt:
        if hosts.are_several:
            hosts.report(Report("ipubench was interrupted", is_own_fault=True))
        raise
    if hosts.are_several:
        error = hosts.fail(state._replace(collectives=process.collectives()))
    elif run.script.launch.world_size > 1:
        from ipubench.launch.rendezvous import abort_job

        atexit.register(abort_job, run.script.launch)
        error = (InputError if state.is_bad_input else RunError)(f"host {socket.gethostname()}: {error}")
    raise error from None


def _profiled(result: Result, run: ScriptRun, trace: Path, timeout: float) -> Result:
    turns, job = [], run.script
    for steps, profile in ((survey_steps(result), "survey"), (OPERATOR_STEPS, "trace")):
        ranks, answers = run.take_aside(steps, math.inf, profile)
        if run.has_ended:
            return result.with_notes("The script ended before it could be profiled; lower --steps.")
        turns.append(as_turn(ranks, answers[0]))
        if answers[0].survey and any(speedup.name == "debug_modes" for speedup in answers[0].survey.speedups):
            break  # torch allows one profiler at a time
    else:
        written = Path(f"{run.process.settings.trace_file}.{run.process.ranks[0].introduction.pid}")
        write_whole(trace, written.read_text(errors="replace"))
    step = breakdown(turns[:1])
    # In place, a second copy would change the user's files again. On one host of several, it could not start.
    if run.loader().workers and job.files and not run.process.hosts.are_several:
        run.process.freeze()
        step = with_workers(step, job, result.samples / result.plan.steps, time.monotonic() + timeout)
    return with_profile(result, step, turns[1] if turns[1:] else None, trace)


class WatchedRun:
    steps_setting = ScriptJob.steps_setting

    def __init__(self, run: ScriptRun, progressed: Callable[[int, int], None]) -> None:
        self._run, self._progressed = run, progressed
        self._hosts = run.process.hosts
        self._wanted = self._hosts.tell(run.script.steps or DEFAULT_STEPS)
        self._loader, self._first_batch_seconds = LoaderInfo(), 0.0
        self._notes: list[str] = []
        self._explanation = ""

    def follow(self) -> None:
        """On any host but the leader, take the same steps as it does."""
        self.warm_up_and_measure()
        while order := self._hosts.tell():
            if order == _AGAIN:
                self.measure_again()
            else:
                self._run.take_aside(order[0], math.inf, order[1])

    def warm_up_and_measure(self) -> tuple[Window, Window]:
        run = self._run
        self._loader = run.loader()
        warmup = self._hosts.tell(run.warmup_steps(self._loader))
        run.warm_up(max(warmup - 1, 0), math.inf)
        run.process.progressed = lambda steps: self._progressed(steps, self._wanted)
        ranks, counts = self._take(warmup + self._wanted - run.steps_taken)
        if more := self._more_steps():
            done, self._wanted = self._wanted, self._wanted + more
            run.process.progressed = lambda steps: self._progressed(done + steps, self._wanted)
            later, later_counts = self._take(more)
            ranks = [[*first, *rest] for first, rest in zip(ranks, later)]
            counts = [added(both) for both in zip(counts, later_counts)]
        self._first_batch_seconds = ranks[0][0].step.loader_seconds
        measured = [steps[warmup:] for steps in ranks]
        if len(measured[0]) < self._wanted:
            if run.script.steps or len(measured[0]) < _FEWEST_STEPS:
                raise self._ended_early(warmup)
            steps = counted(len(measured[0]), "step")
            self._notes.append(f"The script ended early, so only {steps} could be measured.")
        return self._window([steps[:warmup] for steps in ranks], [{}] * len(ranks)), self._checked(
            measured, counts
        )

    def measure_again(self) -> Window | None:
        if not self._hosts.index:
            self._hosts.tell(_AGAIN)
        ranks, counts = self._take(self._wanted)
        return None if len(ranks[0]) < self._wanted else self._checked(ranks, counts)

    def prefetching(self) -> tuple[int, int, float]:
        return self._loader.workers, self._loader.prefetched, self._first_batch_seconds

    def facts(self, measurement: Measurement) -> Facts:
        run, ranks, first = self._run, measurement.measured, self._run.process.ranks[0]
        about, notes = first.introduction, list(self._notes)
        if self._loader.kind == "unknown":
            notes.append("No DataLoader was seen, so the time that loading takes is part of the rest.")
        if run.script.samples_per_step and len(ranks) > 1:
            notes.append(f"--samples-per-step counts in each of the {len(ranks)} ranks.")
        usual = [Counter(step.samples for step in rank.steps).most_common(1)[0][0] for rank in ranks]
        if len(ranks) > 1 and not measurement.timing.balance:
            notes.append(
                "The ranks' waits for each other could not be timed, so a straggler would go unnoticed."
            )
        each = " in each rank" if len(ranks) > 1 else ""
        if (sharers := run.sharing.ranks_per_batch) > 1:
            each = f" in each group of {sharers} ranks that share a batch"
        compute, note = self._compute(measurement)
        return Facts(
            **compute,
            samples_counted=f"{usual[0]:,} a step{each}: {self._explanation}",
            task=about.task,
            mode="train",
            backend=about.backend,
            loader=self._loader.kind,
            data="script",
            compute_dtype=about.compute_dtype,
            parameters=run.latest.parameters,
            plan=Plan(
                len(ranks), usual[0], sum(usual), 1, None, None, measurement.steps_before, len(ranks[0].steps)
            ),
            peak_device_memory_bytes=run.latest.device_memory_bytes,
            notes=[*notes, *filter(None, [note])],
            environment=environment(about.device, about.threads, first.launcher, about.versions),
            # Results of different programs are not comparable. Their arguments may differ, as settings may.
            config={
                "workload": {"script": about.program},
                "script": {"command": shlex.join(run.script.command)},
            },
        )

    def _compute(self, measurement: Measurement) -> tuple[dict[str, Any], str | None]:
        run = self._run
        if backend_named(run.process.ranks[0].introduction.backend).exclusive:
            return {}, None  # a compiled program on an IPU shows no operators
        run.process.progressed = lambda steps: None
        tokens = summed(measurement.measured).get("padded_tokens", 0)
        return compute_facts(run, tokens / measurement.timing.samples)

    def _more_steps(self) -> int:
        run = self._run
        if run.script.steps or run.has_ended or run.predicts or self._hosts.are_several:
            return 0
        run.read_outline(math.inf)
        in_run = _SHARE_OF_RUN * (run.ledger.most_steps or 0)
        in_time = _MOST_SECONDS / (run.ledger.step_seconds or math.inf)
        return max(int(min(in_run, in_time, _MOST_STEPS)) - self._wanted, 0)

    def _take(self, steps: int) -> tuple[Ranks, Sequence[Counts]]:
        """Returns all the steps that have not been read yet, and what each rank's counters grew by in these."""
        counters = [CounterWindow(rank.introduction.pid) for rank in self._run.process.ranks]
        before = self._run.counters
        self._run.advance(steps, math.inf)
        counts = [
            {**window.growth(), **growth(old, new)}
            for window, old, new in zip(counters, before, self._run.counters)
        ]
        self._run.measure_memory()
        return self._run.read(), counts

    def _checked(self, ranks: Ranks, counts: Sequence[Counts]) -> Window:
        self._run.check_samples(ranks)
        self._run.check_valid(ranks)
        self._explanation = Counter(script_step.explanation for script_step in ranks[0]).most_common(1)[0][0]
        return self._window(ranks, counts)

    def _window(self, ranks: Ranks, counts: Sequence[Counts]) -> Window:
        """On the leading host, the records of all hosts."""
        records = [
            rank_record(steps, rank_counts, self._run.peak_memory_bytes)
            for steps, rank_counts in zip(ranks, counts)
        ]
        return merged(self._hosts, records)

    def _ended_early(self, warmup: int) -> TrialInputError:
        run = self._run
        left = run.steps_taken - warmup
        fix = f"--steps {left}" if left > 0 else "fewer --warmup-steps and --steps"
        reason = (
            f"it ended early, after {counted(run.steps_taken, 'step')}, but {warmup:,} warm-up and "
            f"{counted(self._wanted, 'measured step')} were asked for; let it train for longer, or give {fix}"
        )
        return TrialInputError(run.process.name, run.process.with_output(reason))
