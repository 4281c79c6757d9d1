"""Bar charts. The page draws them in HTML, so that long names wrap on a narrow screen."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

from ipubench.analysis.records import Comparison, ExplanationRow, TrialRow, Tuning
from ipubench.report.figures import PHASE_LABELS, cost_name, milliseconds, notable_instances
from ipubench.report.script_tuning import tried_text
from ipubench.results.diagnosis import Cause
from ipubench.results.formatting import in_ms, mebibytes, number
from ipubench.results.result import ProfileRow, Result

_WORK_LABELS = {"loader_wait": "loading", "device": "outside loading", "wait": "wait for others"}


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    css_class: str = ""
    remark: str = ""
    parts: Sequence[Bar] = ()
    """If given, these are drawn end to end."""


@dataclass(frozen=True)
class Bars:
    title: str
    bars: Sequence[Bar]

    @property
    def key(self) -> list[tuple[str, str]]:
        """The colour and the name of each kind of part."""
        return list({part.css_class: part.label for bar in self.bars for part in bar.parts}.items())

    def percent_of_longest(self, bar: Bar) -> float:
        return round(100 * abs(bar.value) / (max(abs(other.value) for other in self.bars) or 1), 1)


def phases(seconds: Mapping[str, float] | None) -> Bars:
    parts = seconds or {}
    step = sum(parts.values()) or 1.0
    bars = [
        Bar(
            PHASE_LABELS.get(name, name),
            time,
            f"{milliseconds(1000 * time)} ms",
            name if name in PHASE_LABELS else "",
            f"{time / step:.0%}",
        )
        for name, time in parts.items()
    ]
    return Bars("Phases of a step", bars)


def latency(result: Result) -> Bars:
    bars = [
        Bar(name, seconds, f"{milliseconds(1000 * seconds)} ms")
        for name, seconds in (result.latency_percentiles or {}).items()
        if seconds is not None
    ]
    return Bars("Batch latency", bars)


def profile(rows: Sequence[ProfileRow]) -> Bars:
    bars = [_cost_bar(row, row.ms, f"{milliseconds(row.ms)} ms") for row in rows]
    return Bars("Time in a step (the kinds overlap)", bars)


def explanation(comparison: Comparison | None) -> Bars:
    """Each row has a bar of its own, because a module's time is also a phase's and an operator's."""
    bars = [
        _cost_bar(row, row.change_ms, f"{row.change_ms:+,.2f} ms", "worse" if row.change_ms > 0 else "better")
        for row in (comparison.explanation if comparison else ())
    ]
    return Bars("What changed in a step (the kinds overlap)", bars)


def gains(tuning: Tuning) -> Bars:
    bars = [
        Bar(
            tried_text(row),
            row.gain.percent,
            f"{row.gain.percent:+.1f}%",
            "better" if row.gain.is_kept else "worse" if row.gain.percent < 0 else "scale",
            "kept" if row.gain.is_kept else "",
        )
        for row in tuning.trials
        if row.gain
    ]
    return Bars("Each change against the best before it", bars)


def ranks(result: Result, most: int) -> Bars:
    """Each rank's step: its own work by phase, and then its wait for the others."""
    bars = []
    for instance in notable_instances(result, most) if result.balance else ():
        seconds = {
            **(instance.work or {}),
            "wait": (instance.peer_wait_seconds or 0) / len(result.step_seconds),
        }
        parts = [Bar(_WORK_LABELS.get(name, name), time, in_ms(time), name) for name, time in seconds.items()]
        own = sum(seconds.values()) - seconds["wait"]
        remark = instance.host + ", the straggler" * (instance.index == result.straggler)
        bars.append(
            Bar(f"rank {instance.index}", sum(seconds.values()), f"{in_ms(own)} of work", "", remark, parts)
        )
    return Bars("A step in each rank", bars)


def causes(found: Sequence[Cause]) -> Bars:
    bars = [
        Bar(
            cause.kind.replace("_", " "),
            cause.share_percent,
            f"{cause.share_percent:.0f}%",
            "worse",
            cause.where,
        )
        for cause in found
        if cause.share_percent is not None
    ]
    whole = [Bar("the whole step", 100, "100%", "scale")] if bars else []
    return Bars("Each cause's share of a step", bars + whole)


def memory(comparison: Comparison) -> Bars:
    bars, limit = [], comparison.memory_threshold_percent
    for where, peak in comparison.memory.items():
        is_over = limit is None or peak.change_percent > limit
        sizes = [("base", peak.base_bytes, "", "")]
        if limit is not None:
            sizes.append(("limit", round(peak.base_bytes * (1 + limit / 100)), "scale", f", {limit:+g}%"))
        sizes.append(("candidate", peak.candidate_bytes, "worse" * is_over, f", {peak.change_percent:+.1f}%"))
        bars += [
            Bar(name, size, f"{mebibytes(size)} MiB", css, where + more) for name, size, css, more in sizes
        ]
    return Bars("Peak memory", bars)


def jobs(tuning: Tuning) -> Bars:
    """Jobs whose samples differ in length are drawn by their tokens."""
    rows = [row for row in tuning.trials if row.samples_per_sec]
    tokens = [*map(_tokens_per_sec, rows)]
    rates, title = (
        (tokens, "Tokens/s") if all(tokens) else ([row.samples_per_sec for row in rows], "Samples/s")
    )
    return Bars(title, [Bar(tried_text(row), rate or 0, number(rate or 0)) for row, rate in zip(rows, rates)])


def _tokens_per_sec(row: TrialRow) -> float | None:
    if row.work and row.work.tokens_per_sample and row.samples_per_sec:
        return row.samples_per_sec * row.work.tokens_per_sample
    return row.figures.tokens_per_sec if row.figures else None


def _cost_bar(row: ProfileRow | ExplanationRow, value: float, text: str, css_class: str = "") -> Bar:
    remark: str = row.kind
    if isinstance(row, ExplanationRow):
        remark += f", {milliseconds(row.base_ms)} to {milliseconds(row.candidate_ms)} ms"
    return Bar(cost_name(row), value, text, css_class, remark)
