"""A result's figures as labelled text, for the terminal and the HTML page alike."""

from __future__ import annotations

from itertools import groupby
from typing import Iterator, Mapping, Sequence

from ipubench.analysis.records import ExplanationRow
from ipubench.config import flatten
from ipubench.jobs.metrics import all_metrics
from ipubench.jobs.profile import WORKERS
from ipubench.results.formatting import counted, duration, in_ms, mebibytes, number
from ipubench.results.result import OptimizerUse, ProfileRow, Result
from ipubench.results.statistics import LATENCY_PERCENTILES, batches_needed
from ipubench.workloads.registry import all_workloads

PHASE_LABELS = {
    "loader_wait": "loader wait",
    "epoch_start": "epoch start",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "device": "device",
    "other": "outside the model and loader",
    WORKERS: "meanwhile, in the workers",
}


def what_ran(result: Result) -> str:
    if command := result.config.get("script", {}).get("command"):
        return f"{command}, on {result.backend}"
    parts = [f"{result.loader} loader", f"{result.data} data"]
    if result.backend:
        parts[:0] = [f"{result.backend} backend", f"{result.path} path", str(result.compute_dtype)]
    if (result.micro_batches_per_pass or 1) > 1:
        parts.append(f"{result.micro_batches_per_pass} micro-batches a pass")
    if result.task != "train":
        parts.insert(0, result.task)
    if result.mode != "train":
        parts.append(f"{result.mode} alone")
    return ", ".join(parts)


def result_rows(result: Result) -> Iterator[tuple[str, str]]:
    low, high = result.interval
    yield "95% interval", f"{number(low)} to {number(high)}, for this run"
    yield "ran", what_ran(result)
    samples, steps = counted(result.samples, "sample"), counted(result.plan.steps, "step")
    yield "measured", f"{samples} in {steps}, {duration(result.seconds)}"
    if result.samples_counted:
        yield "samples", result.samples_counted
    step_times = (f"{name} {in_ms(time)}" for name, time in result.step_time_percentiles.items())
    yield "step time", ", ".join(step_times)
    if result.latency_percentiles:
        yield "batch latency", _latency(result.latency_percentiles)
    yield "loader wait", "unknown" if result.loader == "unknown" else f"{result.loader_wait_fraction:.1%}"
    if result.phases:
        yield "phases", phase_times(result.phases)
    if result.validation_seconds:
        yield "validation", f"{duration(result.validation_seconds)}, which the rate leaves out"
    setup_times = {
        "compile": result.compile_seconds,
        "first batch": result.first_batch_seconds,
        "warm-up": result.warmup_seconds,
    }
    known = (f"{name} {duration(round(time, 4))}" for name, time in setup_times.items() if time is not None)
    yield "not measured", ", ".join(known)
    if result.optimizer:
        yield "optimizer", _optimizer(result, result.optimizer)
    if result.losses:
        yield "loss", f"{result.losses[0]:.4g} to {result.losses[-1]:.4g}"
    device_bytes = result.peak_device_memory_bytes
    on_device = f", {mebibytes(device_bytes)} MiB on the device" if device_bytes else ""
    yield "peak memory", f"{mebibytes(result.peak_memory_bytes)} MiB{on_device}"
    for workload in all_workloads():
        yield from workload.result_rows(result)
    for metric in all_metrics():
        yield from metric.rows(result)


def phase_times(phases: Mapping[str, float]) -> str:
    step = sum(phases.values()) or 1.0
    return ", ".join(
        f"{PHASE_LABELS.get(name, name)} {milliseconds(1000 * seconds)} ms ({seconds / step:.0%})"
        for name, seconds in phases.items()
    )


def profile_table(rows: Sequence[ProfileRow]) -> list[list[str]]:
    """A function stands under its phase."""
    step = step_ms(rows)
    return [
        ["ms a step", "share", "kind", "name"],
        *(
            [
                milliseconds(row.ms),
                f"{row.ms / step:.0%}" if step else "",
                row.kind,
                "  " * bool(row.phase) + cost_name(row),
            ]
            for row in rows
        ),
    ]


def step_ms(rows: Sequence[ProfileRow]) -> float:
    return sum(row.ms for row in rows if row.kind == "phase" and row.name != WORKERS)


def cost_name(row: ProfileRow | ExplanationRow) -> str:
    return PHASE_LABELS.get(row.name, row.name) if row.kind == "phase" else row.name


def milliseconds(value: float) -> str:
    return f"{value:,.2f}"


def _latency(percentiles: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"{name} {in_ms(seconds)}"
        if (seconds := percentiles.get(name)) is not None
        else f"{name} needs {batches_needed(percentile)} batches"
        for name, percentile in LATENCY_PERCENTILES.items()
    )


def _optimizer(result: Result, used: OptimizerUse) -> str:
    settings = flatten(result.config)
    peak, warmup = settings.get("optimizer.lr", 0), settings.get("scheduler.warmup_steps")
    text = f"{used.name}, learning rate {used.first_learning_rate:.3g} to {used.last_learning_rate:.3g}"
    if used.first_learning_rate <= used.last_learning_rate < peak / 2:
        text += f", still rising towards {peak:g} over scheduler.warmup_steps {warmup}"
    return text


def instance_table(result: Result) -> list[list[str]]:
    return [
        ["instance", "host", "samples/s", "loader wait", "wait for others"],
        *(
            [
                f"{instance.index}{' (straggler)' * (instance.index == result.straggler)}",
                instance.host,
                number(instance.samples_per_sec),
                duration(instance.loader_wait_seconds),
                "unknown" if instance.peer_wait_seconds is None else duration(instance.peer_wait_seconds),
            ]
            for instance in result.instances
        ),
    ]


def brief_keys(keys: Sequence[str]) -> str:
    """Dotted keys with each section named once: `a.{b, c}, d.e`."""
    sections = [
        (section, [key.partition(".")[2] for key in members])
        for section, members in groupby(keys, lambda key: key.partition(".")[0])
    ]
    return ", ".join(
        f"{section}.{{{', '.join(names)}}}" if len(names) > 1 else f"{section}.{names[0]}"
        for section, names in sections
    )


def printable(text: str) -> str:
    """Without the control characters by which a commit message could steer a terminal or break a table."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
