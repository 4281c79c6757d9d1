"""Charts, as data for plotly.js, which the page embeds. Each point has a text to show on hover or tap."""

from __future__ import annotations

import heapq
import html
from dataclasses import dataclass
from typing import Any, Iterable, Sequence

import numpy as np

from ipubench.analysis.history.changes import Change
from ipubench.analysis.history.series import Quantity, Series, StoredRun
from ipubench.analysis.records import Comparison, TrialRow, Tuning
from ipubench.analysis.tune.search import BATCH
from ipubench.report.findings import as_flags
from ipubench.report.history import QUANTITY_NAMES, commit_label, is_worse, point_name
from ipubench.results.formatting import counted, in_ms, number
from ipubench.results.result import Result

# These show on both the light and the dark background.
_BLUE, _ORANGE, _RED, _GREEN, _GREY = "#3b82f6", "#f59e0b", "#ef4444", "#16a34a", "#8793a5"
_MAX_POINTS = 400
_MAX_LABELS, _MAX_TICKS = 3, 5
_HOVER_LETTERS = 40
"""A line of this length fits a phone."""


@dataclass(frozen=True)
class Chart:
    title: str
    figure: dict[str, Any]
    is_wide: bool = False
    note: str = ""


def step_times(result: Result) -> Chart:
    traces = []
    for name, colour, seconds in (
        ("whole step", _BLUE, result.step_seconds),
        ("loader wait", _ORANGE, result.loader_seconds if result.loader != "unknown" else ()),
    ):
        steps, labels, means = _downsample(seconds)
        texts = [(label, f"{name}: {in_ms(mean)}") for label, mean in zip(labels, means)]
        line = {"color": colour, "shape": "hvh", "width": 1}
        mode = "lines" if means[1:] else "markers"
        traces.append(
            _trace(name, steps, [1000 * mean for mean in means], texts, mode=mode, fill="tozeroy", line=line)
        )
    return Chart("Step time", _figure(traces, "step", "ms"))


def losses(result: Result) -> Chart:
    steps, labels, means = _downsample(result.losses)
    texts = [(label, f"loss {mean:.4g}") for label, mean in zip(labels, means)]
    mode = "lines+markers" if len(means) < 60 else "lines"
    trace = _trace("loss", steps, means, texts, mode=mode, line={"color": _BLUE}, showlegend=False)
    return Chart("Loss", _figure([trace], "step", "loss"))


def trend(series: Series, quantity: Quantity) -> Chart:
    measured, count = series.quantities[quantity], len(series.points)
    unit, scale = ("samples/s", 1) if quantity == "rate" else ("MiB", 2**20)
    spikes = set(measured.trend.spikes if measured.trend else ())
    runs = [
        (at, value / scale, run)
        for at, (values, point) in enumerate(zip(measured.runs, series.points))
        for value, run in zip(values, point)
    ]

    def points(name: str, chosen: Sequence[tuple[int, float, StoredRun]], **marker: Any) -> dict[str, Any]:
        texts = [
            (
                f"{number(value)} {unit}",
                commit_label(run.commit) if run.commit else point_name(series, at),
                run.name,
            )
            for at, value, run in chosen
        ]
        marker["size"] = 8 if count < 30 else 5
        return _trace(name, [run[0] for run in chosen], [run[1] for run in chosen], texts, marker=marker)

    traces = [
        points("run", [run for run in runs if run[0] not in spikes], color=_BLUE),
        points("unusual", [run for run in runs if run[0] in spikes], color=_ORANGE, symbol="x"),
    ]
    changes = measured.trend.changes if measured.trend else ()
    if measured.trend:
        levels = [level / scale for level in measured.trend.fitted]
        traces.append(_trace("level", range(count), levels, (), mode="lines", line={"color": _GREY}))
    figure = _figure(traces, "", unit)
    layout, low, high = figure["layout"], min(run[1] for run in runs), max(run[1] for run in runs)
    # Without a trend the axis starts at zero, and with one it spans at least 10%, so that noise looks small.
    margin = max(0.1 * (high - low), 0.05 * high)
    layout["yaxis"]["range"] = [max(0, low - margin) if measured.trend else 0, high + 3 * margin]
    ticks = sorted({round(at) for at in np.linspace(0, count - 1, min(count, _MAX_TICKS))})
    layout["xaxis"].update(tickvals=ticks, ticktext=[_text(point_name(series, at)) for at in ticks])
    layout["shapes"] = [
        _band("x", change.last_before, change.first_after, _RED if is_worse(quantity, change) else _GREEN)
        for change in changes
    ]
    largest = heapq.nlargest(_MAX_LABELS, changes, key=lambda change: abs(change.percent))
    layout["annotations"] = [_label(series, quantity, change, row) for row, change in enumerate(largest)]
    title = f"{QUANTITY_NAMES[quantity].capitalize()} by {'commit' if series.is_by_commit else 'run'}"
    return Chart(title, figure, is_wide=True)


def _label(series: Series, quantity: Quantity, change: Change, row: int) -> dict[str, Any]:
    """Each label has a row of its own, and extends towards the middle of the chart."""
    is_drift = change.kind == "drift"
    at = (change.last_before + change.first_after) / 2 if is_drift else change.at
    return {
        "text": _text(f"{change.percent:+.1f}% {'drift' if is_drift else point_name(series, change.at)}"),
        "x": at,
        "y": 1 - 0.08 * row,
        "yref": "paper",
        "xanchor": "left" if at < len(series.points) / 2 else "right",
        "yanchor": "top",
        "showarrow": False,
        "font": {"color": _RED if is_worse(quantity, change) else _GREEN},
    }


def pairs(comparison: Comparison, title: str, seeks_gain: bool = False) -> Chart:
    changes, steps = comparison.pair_changes_percent, comparison.pair_steps

    def points(name: str, is_long: bool, **marker: Any) -> dict[str, Any]:
        chosen = [at for at in range(len(changes)) if (at in comparison.long_pairs) == is_long]
        texts = [
            (f"pair {at + 1}: {changes[at]:+.1f}%", *(counted(count, "step") for count in steps[at : at + 1]))
            for at in chosen
        ]
        return _trace(name, [at + 1 for at in chosen], [changes[at] for at in chosen], texts, marker=marker)

    ends = [0.5, len(changes) + 0.5]
    threshold = [comparison.threshold_percent * (1 if seeks_gain else -1)] * 2
    traces = [
        points("short pair" if comparison.long_pairs else "pair", False, color=_BLUE, size=8),
        points("long pair", True, color=_ORANGE, size=13, symbol="diamond"),
        _trace("threshold", ends, threshold, (), mode="lines", line={"color": _RED, "dash": "dash"}),
    ]
    figure = _figure(traces, "pair of processes", "change in rate, %")
    figure["layout"]["xaxis"].update(range=ends, dtick=max(len(changes) // 8, 1))
    figure["layout"]["yaxis"]["rangemode"] = "tozero"
    if not comparison.interval:
        return Chart(title, figure)
    figure["layout"]["shapes"] = [_band("y", *comparison.interval, _BLUE)]
    return Chart(title, figure, note="The band is the 95% interval.")


def throughput_against_latency(tuning: Tuning) -> Chart:
    """A trial whose p99 was not measured, because it was clearly over the limit, stands at its median."""
    rated = [row for row in tuning.trials if row.samples_per_sec]
    has_pick = tuning.outcome != "over_latency"

    def points(name: str, rows: Sequence[TrialRow], percentile: str, **marker: Any) -> dict[str, Any]:
        seconds = [(row.latency_percentiles or {}).get(percentile) or 0.0 for row in rows]
        texts = [
            (
                f"{number(row.samples_per_sec or 0)} samples/s, {percentile} {in_ms(latency)}",
                as_flags(row.settings) or "the starting config",
            )
            for row, latency in zip(rows, seconds)
        ]
        sizes = [
            _text(str(row.settings.get(BATCH, "start"))) if row.settings.keys() <= {BATCH} else ""
            for row in rows
        ]
        style = {"mode": "markers+text", "text": sizes, "textposition": "bottom center", "cliponaxis": False}
        rates = [row.samples_per_sec for row in rows]
        return _trace(
            name, [1000 * one for one in seconds], rates, texts, marker={"size": 9, **marker}, **style
        )

    picked = [row for row in rated if row.p99 and has_pick and row.settings == tuning.changes]
    at_median = [row for row in rated if not row.p99 and (row.latency_percentiles or {}).get("p50")]
    traces = [
        points("trial", [row for row in rated if row.p99 and row not in picked], "p99", color=_BLUE),
        points("pick", picked, "p99", color=_ORANGE),
        points("at its p50", at_median, "p50", color=_GREY, symbol="circle-open"),
    ]
    top = 1.1 * max((row.samples_per_sec or 0 for row in rated), default=1)
    if tuning.max_latency_seconds:
        limit = [1000 * tuning.max_latency_seconds] * 2
        traces.append(
            _trace("limit", limit, [0, top], (), mode="lines", line={"color": _RED, "dash": "dash"})
        )
    figure = _figure(traces, "p99 batch latency, ms", "samples/s")
    # Batch sizes double, so their latencies would crowd together at the left of a linear axis.
    figure["layout"]["xaxis"].update(type="log", dtick="D2", minorloglabels="complete")
    figure["layout"]["yaxis"]["range"] = [0, top]
    missing = sum(not row.p99 for row in rated) - len(at_median)
    notes = ["An open circle stands at its median latency, because its p99 was not measured."] * bool(
        at_median
    )
    notes += [f"Not shown, for want of a latency: {counted(missing, 'trial')}."] * bool(missing)
    return Chart("Throughput against p99 latency, by batch size", figure, note=" ".join(notes))


def _downsample(values: Sequence[float]) -> tuple[list[float], list[str], list[float]]:
    """Average consecutive steps into bins. Returns the middle, the name and the mean of each."""
    bins = np.array_split(np.arange(len(values)), min(len(values), _MAX_POINTS)) if len(values) else []
    names = [f"steps {at[0] + 1} to {at[-1] + 1}" if len(at) > 1 else f"step {at[0] + 1}" for at in bins]
    array = np.asarray(values)
    return [float(at.mean()) + 1 for at in bins], names, [float(array[at].mean()) for at in bins]


def _text(text: str) -> str:
    """plotly reads tags and entities in any text."""
    return html.escape(text, quote=False)


def _trace(
    name: str, x: Iterable[Any], y: Iterable[Any], hover: Sequence[Sequence[str]], **style: Any
) -> dict[str, Any]:
    """`hover` has the lines for each point."""
    texts = [
        "<br>".join(
            _text(line[at : at + _HOVER_LETTERS])
            for line in lines
            for at in range(0, len(line), _HOVER_LETTERS)
        )
        for lines in hover
    ]
    shown = {"hovertext": texts, "hoverinfo": "text"} if texts else {"hoverinfo": "skip"}
    return {"name": name, "x": list(x), "y": list(y), "mode": "markers", **shown, **style}


def _band(axis: str, low: float, high: float, colour: str) -> dict[str, Any]:
    across = "y" if axis == "x" else "x"
    edges = {f"{axis}0": low, f"{axis}1": high, f"{across}0": 0, f"{across}1": 1, f"{across}ref": "paper"}
    return {
        "type": "rect",
        "fillcolor": colour,
        "opacity": 0.18,
        "line": {"width": 0},
        "layer": "below",
        **edges,
    }


def _figure(traces: Sequence[dict[str, Any]], x_title: str, y_title: str) -> dict[str, Any]:
    """page.js adds the colours of the reader's theme."""
    return {
        "data": [trace for trace in traces if trace["x"]],
        "layout": {
            "xaxis": {"title": {"text": x_title}, "showgrid": False},
            "yaxis": {"title": {"text": y_title}},
        },
    }
