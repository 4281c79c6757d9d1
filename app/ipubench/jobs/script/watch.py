"""Measure an unchanged training script, and make an ordinary result of it."""

from __future__ import annotations

import contextlib
import math
import shlex
import socket
from collections import Counter
from datetime import datetime, timezone
from typing import Callable

from ipubench.errors import RunError
from ipubench.jobs.script.run import Ranks, ScriptRun
from ipubench.jobs.script.steps import mean_phases
from ipubench.jobs.trial import OutOfTime, Script, TrialInputError, TrialSpec
from ipubench.planning.plan import Plan
from ipubench.probe.messages import LoaderInfo
from ipubench.results.formatting import counted, duration
from ipubench.results.head_start import had_head_start, waited_longer
from ipubench.results.machine import environment
from ipubench.results.result import Result
from ipubench.results.window import Window, timing

DEFAULT_STEPS = 100
_FEWEST_STEPS = 10
"""Without --steps, a script that ends early is measured if it took this many steps after its warm-up."""


def watch(spec: TrialSpec, timeout: float, progressed: Callable[[int, int], None]) -> Result:
    """`progressed` gets the measured steps so far and in all."""
    started = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    run = ScriptRun(spec, is_paired=False)
    run.process.silence_seconds = timeout
    with contextlib.closing(run.process):
        try:
            run.process.start()
            result = _measure(run, started, progressed)
        except OutOfTime:
            what = "took no step" if run.steps_taken else "never took a step"
            reason = f"{spec.name}: it {what} in {duration(timeout)}; if it needs that long, raise --timeout"
            raise RunError(run.process.with_output(reason)) from None
    return result.with_notes(*run.process.writes.notes())


def _measure(run: ScriptRun, started: str, progressed: Callable[[int, int], None]) -> Result:
    run.first_step(math.inf)
    loader = run.loader()
    warmup, wanted = run.warmup_steps(loader), run.script.steps or DEFAULT_STEPS
    run.advance(max(warmup - 1, 0), math.inf)
    run.process.progressed = lambda steps: progressed(steps, wanted)
    run.advance(warmup + wanted - run.steps_taken, math.inf)
    run.measure_memory()
    ranks, notes = run.read(), []
    measured: Ranks = [steps[warmup:] for steps in ranks]
    if run.has_ended:
        if run.script.steps or len(measured[0]) < _FEWEST_STEPS:
            raise _ended_early(run, warmup, wanted)
        notes.append(
            f"The script ended early, so only {counted(len(measured[0]), 'step')} could be measured."
        )
    run.check_samples(measured)
    run.check_valid(measured)
    before = ranks[0][:warmup]
    first_batch = ranks[0][0].step.loader_seconds
    if _had_head_start(measured, loader, first_batch):
        run.advance(wanted, math.inf)
        again = run.read()
        if run.has_ended:
            notes.append(
                "Batches loaded in advance may have flattered the first steps; raise --warmup-steps."
            )
        elif any(
            waited_longer(*([one.step for one in steps] for steps in both)) for both in zip(again, measured)
        ):
            notes.append(
                "Batches loaded in advance flattered the first steps, so as many more were measured instead."
            )
            before, measured = ranks[0], again
    if loader.kind == "unknown":
        notes.append("No DataLoader was seen, so the time that loading takes is part of the rest.")
    if run.script.samples_per_step and len(ranks) > 1:
        notes.append(f"--samples-per-step counts in each of the {len(ranks)} ranks.")
    result = _result(run, measured, loader, len(before), started).with_notes(*notes)
    return result.model_copy(update={"warmup_seconds": math.fsum(one.step.seconds for one in before)})


def _had_head_start(ranks: Ranks, loader: LoaderInfo, first_batch_seconds: float) -> bool:
    return any(
        had_head_start([one.step for one in steps], loader.workers, loader.prefetched, first_batch_seconds)
        for steps in ranks
    )


def _ended_early(run: ScriptRun, warmup: int, wanted: int) -> TrialInputError:
    left = run.steps_taken - warmup
    fix = f"--steps {left}" if left > 0 else "fewer --warmup-steps and --steps"
    reason = (
        f"it ended early, after {counted(run.steps_taken, 'step')}, but {warmup:,} warm-up and "
        f"{counted(wanted, 'measured step')} were asked for; let it train for longer, or give {fix}"
    )
    return TrialInputError(run.process.name, run.process.with_output(reason))


def _result(run: ScriptRun, ranks: Ranks, loader: LoaderInfo, warmup: int, started: str) -> Result:
    first = run.process.ranks[0]
    facts, host = first.introduction, socket.gethostname()
    usual = [Counter(one.step.samples for one in steps).most_common(1)[0][0] for steps in ranks]
    machine = environment(facts.device, facts.threads, first.launcher)
    slowest = max(ranks, key=lambda steps: math.fsum(one.step.seconds for one in steps))
    return Result(
        **dict(timing([Window(host, [one.step for one in steps]) for steps in ranks])),
        started=started,
        mode="train",
        backend=facts.backend,
        loader=loader.kind,
        data="script",
        path=None,
        compute_dtype=facts.compute_dtype,
        parameters=run.latest.parameters,
        micro_batches_per_pass=None,
        plan=Plan(len(ranks), usual[0], sum(usual), 1, None, None, warmup, len(ranks[0])),
        compile_seconds=None,
        first_batch_seconds=None,
        warmup_seconds=0.0,
        peak_memory_bytes=run.peak_memory_bytes,
        peak_device_memory_bytes=run.latest.device_memory_bytes,
        tflops=None,
        matmul_tflops=None,
        phases=mean_phases([one.phases for one in slowest]),
        validation_seconds=math.fsum(one.validation_seconds for one in slowest),
        steps_before=warmup,
        notes=[],
        no_effect=[],
        environment=machine.model_copy(
            update={"versions": {"ipubench": machine.versions["ipubench"], **facts.versions}}
        ),
        config=script_config(run.script, facts.program),
    )


def script_config(script: Script, program: str) -> dict[str, dict[str, str]]:
    """Results of different programs are not comparable. Their arguments may differ, as a config's settings may."""
    return {"workload": {"script": program}, "script": {"command": shlex.join(script.command)}}
