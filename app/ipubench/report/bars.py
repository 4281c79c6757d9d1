"""Bar charts. The page draws them in HTML, so that long names wrap on a narrow screen."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

from ipubench.analysis.records import Comparison, ExplanationRow, Tuning
from ipubench.report.figures import PHASE_LABELS, cost_name, milliseconds
from ipubench.report.script_tuning import tried_text
from ipubench.results.result import ProfileRow, Result


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    css_class: str = ""
    remark: str = ""


@dataclass(frozen=True)
class Bars:
    title: str
    bars: Sequence[Bar]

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
            "loader" if name in ("loader_wait", "epoch_start") else "",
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
        if row.gain and tuning.outcome != "table"
    ]
    return Bars("Each change against the best before it", bars)


def _cost_bar(row: ProfileRow | ExplanationRow, value: float, text: str, css_class: str = "") -> Bar:
    remark: str = row.kind
    if isinstance(row, ExplanationRow):
        remark += f", {milliseconds(row.base_ms)} to {milliseconds(row.candidate_ms)} ms"
    return Bar(cost_name(row), value, text, css_class, remark)
