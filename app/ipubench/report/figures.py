"""A result's figures as labelled text, for the terminal and the HTML page alike."""

from __future__ import annotations

from itertools import groupby
from typing import Any, Iterator, Mapping, Sequence

from ipubench.analysis.records import ExplanationRow
from ipubench.config import flatten
from ipubench.jobs.metrics import all_metrics
from ipubench.jobs.profile import WORKERS
from ipubench.results.balance import UNEVEN_PERCENT, straggler_place
from ipubench.results.diagnosis import Diagnosis
from ipubench.results.formatting import counted, duration, in_ms, mebibytes, number
from ipubench.results.result import Balance, Instance, OptimizerUse, ProfileRow, Result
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


def job_name(config: Mapping[str, Any]) -> str:
    """The script's command, or the model."""
    script, workload = config.get("script") or {}, config.get("workload") or {}
    return str(
        script.get("command") or workload.get("huggingface") or workload.get("model") or "the Conformer"
    )


def what_ran(result: Result) -> str:
    if command := result.config.get("script", {}).get("command"):
        return f"{command}, on {result.backend}"
    parts = [f"{result.loader} loader", f"{result.data} data"]
    if result.backend:
        parts[:0] = [f"{result.backend} backend", f"{result.path} path", str(result.compute_dtype)]
    if (result.micro_batches_per_pass or 1) > 1:
        parts.append(f"{result.micro_batches_per_pass} micro-batches joined into one forward pass")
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
    if result.task == "train" and not result.samples_counted:
        yield "global batch", f"{counted(result.plan.global_batch_size, 'sample')} in each weight update"
    if result.samples_counted:
        yield "samples", result.samples_counted
    step_times = (f"{name} {in_ms(time)}" for name, time in result.step_time_percentiles.items())
    yield "step time", ", ".join(step_times)
    if result.latency_percentiles:
        yield "batch latency", _latency(result.latency_percentiles)
    yield "loader wait", "unknown" if result.loader == "unknown" else f"{result.loader_wait_fraction:.1%}"
    if phases := phases_to_show(result):
        yield "phases", phase_times(phases)
    if result.balance:
        yield from _balance_rows(result.balance)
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


def phases_to_show(record: Result | Diagnosis) -> Mapping[str, float] | None:
    """None if the profile has phases too, since two sets from different steps seem to contradict each other."""
    return None if any(row.kind == "phase" for row in record.profile) else record.phases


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
    is_warming_up = (result.steps_before or result.plan.warmup_steps) + result.plan.steps < (warmup or 0)
    if is_warming_up and used.last_learning_rate < peak / 2:
        text += f", still rising towards {peak:g} over scheduler.warmup_steps {warmup}"
    return text


def _balance_rows(balance: Balance) -> Iterator[tuple[str, str]]:
    slowest = straggler_place(balance) or "none"
    if not balance.phase and balance.even_gain_percent >= UNEVEN_PERCENT:
        slowest = "none throughout, but a different rank is slowest in each step"
    yield "straggler", f"{slowest}; an even job would be at most {balance.even_gain_percent:.0f}% faster"
    if balance.communication_fraction is not None:
        yield "communication", f"{balance.communication_fraction:.1%} of a step is not hidden by computation"


def notable_instances(result: Result, most: int) -> list[Instance]:
    """All, or else the straggler, the slowest others, the median one and the fastest, in that order."""
    if len(result.instances) <= most:
        return result.instances

    def slowness(instance: Instance) -> tuple[bool, float]:
        own = sum(instance.work.values()) if instance.work else instance.loader_wait_seconds
        return instance.index == result.straggler, own

    ranked = sorted(result.instances, key=slowness, reverse=True)
    return [*ranked[: most - 2], ranked[max(len(ranked) // 2, most - 2)], ranked[-1]]


def instance_table(result: Result, most: int = 6) -> list[list[str]]:
    """Times are for one step."""

    def a_step(seconds: float | None) -> str:
        return "unknown" if seconds is None else in_ms(seconds / len(result.step_seconds))

    shown, count = notable_instances(result, most), len(result.instances)
    title = "rank" if len(shown) == count else f"rank (the slowest, median and fastest of {count:,})"
    return [
        [title, "host", "samples/s", "own work", "loader wait", "wait for others"],
        *(
            [
                f"{instance.index}{' (straggler)' * (instance.index == result.straggler)}",
                instance.host,
                number(instance.samples_per_sec) if instance.samples else "shared",
                a_step(None if (wait := instance.peer_wait_seconds) is None else instance.seconds - wait),
                a_step(instance.loader_wait_seconds),
                a_step(instance.peer_wait_seconds),
            ]
            for instance in shown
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
