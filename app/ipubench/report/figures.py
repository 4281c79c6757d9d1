"""A result's figures as labelled text, for the terminal and the HTML page alike."""

from __future__ import annotations

import math
from itertools import groupby
from typing import Iterator, Sequence

from ipubench.host.memory import size
from ipubench.measure.result import Result


def number(value: float) -> str:
    """At least one decimal and four digits; never an exponent or a separator."""
    return f"{value:.{max(1, 3 - math.floor(math.log10(abs(value) or 1)))}f}"


def duration(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def what_ran(result: Result) -> str:
    parts = [f"{result.loader} loader", f"{result.data} data"]
    if result.backend:
        parts[:0] = [f"{result.backend} backend", f"{result.path} path", str(result.compute_dtype)]
    if (result.micro_batches_per_pass or 1) > 1:
        parts.append(f"{result.micro_batches_per_pass} micro-batches a pass")
    if result.mode != "train":
        parts.append(f"{result.mode} alone")
    return ", ".join(parts)


def result_rows(result: Result) -> Iterator[tuple[str, str]]:
    low, high = result.interval
    yield "95% interval", f"{number(low)} to {number(high)}, for this run"
    yield "ran", what_ran(result)
    yield "measured", f"{result.samples:,} samples in {result.plan.steps:,} steps, {duration(result.seconds)}"
    yield (
        "step time",
        ", ".join(f"{at} {duration(time)}" for at, time in result.step_time_percentiles.items()),
    )
    yield "loader wait", f"{result.loader_wait_fraction:.1%}"
    before = {
        "compile": result.compile_seconds,
        "first batch": result.first_batch_seconds,
        "warm-up": result.warmup_seconds,
    }
    yield "not measured", ", ".join(f"{name} {duration(round(time, 4))}" for name, time in before.items())
    if result.losses:
        yield "loss", f"{result.losses[0]:.4g} to {result.losses[-1]:.4g}"
    on_device = result.peak_device_memory_bytes
    yield (
        "peak memory",
        size(result.peak_memory_bytes) + (f", {size(on_device)} on the device" if on_device else ""),
    )
    if result.audio_seconds_per_sec is not None:
        padding = f", {result.speech.padding_share:.0%} of frames are padding" if result.speech else ""
        yield "audio", f"{number(result.audio_seconds_per_sec)} seconds per second{padding}"
    if result.speech:
        for label, counts in (("filtered", result.speech.filtered), ("unreadable", result.speech.unreadable)):
            if counts:
                yield label, ", ".join(f"{count} {reason}" for reason, count in counts.items())
    if result.tflops:
        best = result.matmul_tflops or 0
        # A probe that the run outran was disturbed, and is no yardstick.
        share = f", {result.tflops / best:.0%} of the matrix-product rate" if best >= result.tflops else ""
        yield "compute", f"{result.tflops:.3g} TFLOP/s{share}; {result.parameters:,} parameters"


def instance_table(result: Result) -> list[list[str]]:
    return [
        ["instance", "host", "samples/s", "loader wait", "wait for others"],
        *(
            [
                f"{one.index}{' (straggler)' * (one.index == result.straggler)}",
                one.host,
                number(one.samples_per_sec),
                duration(one.loader_wait_seconds),
                duration(one.peer_wait_seconds),
            ]
            for one in result.instances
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
