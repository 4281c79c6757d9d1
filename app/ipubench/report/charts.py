"""Charts, as SVG images in data URIs."""

from __future__ import annotations

import base64
import heapq
import io
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from ipubench.analysis.history.changes import Change
from ipubench.analysis.history.series import Quantity, Series
from ipubench.analysis.records import Comparison, Tuning
from ipubench.analysis.tune.search import BATCH
from ipubench.report.history import QUANTITY_NAMES, is_worse, point_name
from ipubench.results.result import Result

_BLUE, _ORANGE, _RED, _GREEN, _GREY = "#2563eb", "#f59e0b", "#dc2626", "#15803d", "#64748b"
_MAX_POINTS = 400
_MAX_LABELS = 4
# In inches. The narrow chart fills a phone's width with its text at about 11 pixels.
_NARROW, _WIDE, _HEIGHT = 4.2, 10.0, 2.7


@dataclass(frozen=True)
class Chart:
    title: str
    uri: str
    wide_uri: str | None = None
    """The same chart laid out across the page, for a screen that has the room."""


def step_times(result: Result) -> Chart:
    figure, axes = _figure("step", "ms")
    edges, total = _downsample(result.step_seconds)
    axes.stairs(1000 * total, edges, fill=True, color=_BLUE, alpha=0.8, label="whole step")
    if result.loader_seconds:
        edges, loader = _downsample(result.loader_seconds)
        axes.stairs(1000 * loader, edges, fill=True, color=_ORANGE, label="loader wait")
    axes.set_xlim(0.5, len(result.step_seconds) + 0.5)
    return Chart("Step time", _uri(figure))


def losses(result: Result) -> Chart:
    figure, axes = _figure("step", "loss")
    edges, values = _downsample(result.losses)
    axes.plot((edges[1:] + edges[:-1]) / 2, values, color=_BLUE, marker="." if len(values) < 60 else "")
    return Chart("Loss", _uri(figure))


def trend(series: Series, quantity: Quantity) -> Chart:
    narrow, wide = (_uri(_trend_figure(series, quantity, width)) for width in (_NARROW, _WIDE))
    title = f"{QUANTITY_NAMES[quantity].capitalize()} by {'commit' if series.is_by_commit else 'run'}"
    return Chart(title, narrow, wide)


def _trend_figure(series: Series, quantity: Quantity, width: float) -> Figure:
    measured, count = series.quantities[quantity], len(series.points)
    unit, scale = ("samples/s", 1) if quantity == "rate" else ("MiB", 2**20)
    figure, axes = _figure("", unit, width)
    spikes = set(measured.trend.spikes if measured.trend else ())
    runs = [(at, value / scale) for at, values in enumerate(measured.runs) for value in values]
    size = 6 if count < 30 else 3
    ordinary = [(at, value) for at, value in runs if at not in spikes]
    axes.plot(*zip(*ordinary), "o", color=_BLUE, ms=size, alpha=0.7, label="run")
    if spikes:
        axes.plot(*zip(*(run for run in runs if run[0] in spikes)), "x", color=_GREY, ms=4, label="spike")
    low, high = min(value for _, value in runs), max(value for _, value in runs)
    # Without a trend the axis starts at zero, and with one it spans at least 10%, so that noise looks small.
    margin = max(0.1 * (high - low), 0.05 * high)
    axes.set_ylim(max(0, low - margin) if measured.trend else 0, high + 2 * margin)
    if measured.trend:
        fitted = np.array(measured.trend.fitted) / scale
        axes.plot(fitted, color="#0f172a", linewidth=1.5, label="level")
        changes = measured.trend.changes
        label_count = _MAX_LABELS if width == _WIDE else 2
        labelled = heapq.nlargest(label_count, changes, key=lambda change: abs(change.percent))
        for order, change in enumerate(sorted(labelled, key=lambda change: change.at)):
            _label(axes, series, quantity, change, order % 2)
        for change in changes:
            colour = _RED if is_worse(quantity, change) else _GREEN
            axes.axvspan(change.last_before, change.first_after, color=colour, alpha=0.1, linewidth=0)
            if change.kind != "drift":
                axes.axvline(change.at, color=colour, linewidth=1, linestyle="-" if change.is_clear else ":")
    ticks = sorted({round(at) for at in np.linspace(0, count - 1, min(count, int(0.9 * width)))})
    axes.set_xticks(ticks, [point_name(series, at) for at in ticks], parse_math=False)
    axes.set_xlim(-0.5, count - 0.5)
    return figure


def _label(axes: Any, series: Series, quantity: Quantity, change: Change, row: int) -> None:
    """Neighbouring labels take alternate rows, and each extends towards the middle of the chart."""
    is_drift = change.kind == "drift"
    at = (change.last_before + change.first_after) / 2 if is_drift else change.at
    is_left = at < len(series.points) / 2
    axes.annotate(
        f"{change.percent:+.1f}% {'drift' if is_drift else point_name(series, change.at)}",
        (at, 1),
        (3 if is_left else -3, -1 - 12 * row),
        xycoords=("data", "axes fraction"),
        textcoords="offset points",
        ha="center" if is_drift else "left" if is_left else "right",
        va="top",
        color=_RED if is_worse(quantity, change) else _GREEN,
        parse_math=False,
    )


def pairs(comparison: Comparison, title: str) -> Chart:
    figure, axes = _figure("pair of processes", "change in rate, %")
    if comparison.interval:
        axes.axhspan(*comparison.interval, color=_BLUE, alpha=0.15, linewidth=0, label="95% interval")
    axes.axhline(0, color=_GREY, linewidth=1)
    axes.axhline(-comparison.threshold_percent, color=_RED, linestyle="--", label="threshold")
    changes = comparison.pair_changes_percent
    axes.plot(range(1, len(changes) + 1), changes, "o", color=_BLUE)
    axes.set_xlim(0.5, len(changes) + 0.5)
    return Chart(title, _uri(figure))


def throughput_against_latency(tuning: Tuning) -> Chart:
    """Each point is a trial whose p99 is known, labelled if it changed only the batch size."""
    figure, axes = _figure("p99 batch latency, ms", "samples/s")
    points = [(1000 * row.p99, row.samples_per_sec, row.settings) for row in tuning.trials if row.p99]
    for latency, rate, settings in points:
        is_pick = settings == tuning.changes and tuning.outcome != "over_latency"
        style = {"color": _ORANGE, "zorder": 4, "label": "pick"} if is_pick else {"color": _BLUE, "zorder": 3}
        axes.plot(latency, rate, "o", **style)
        if settings.keys() <= {BATCH}:
            label = str(settings[BATCH]) if settings else "start"
            axes.annotate(
                label, (latency, rate), (0, -14), textcoords="offset points", ha="center", parse_math=False
            )
    if tuning.max_latency_seconds:
        axes.axvline(1000 * tuning.max_latency_seconds, color=_RED, linestyle="--", label="limit")
    # Batch sizes double, so their latencies would crowd together at the left of a linear axis.
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xlim(low / 1.2, high * 1.2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    return Chart("Throughput against p99 latency, by batch size", _uri(figure))


def _downsample(values: Sequence[float]) -> tuple[Any, Any]:
    """Average consecutive steps into bins. Returns the bin edges and the means."""
    groups = np.array_split(np.asarray(values), min(len(values), _MAX_POINTS))
    return 0.5 + np.cumsum([0, *map(len, groups)]), np.array([group.mean() for group in groups])


def _figure(xlabel: str, ylabel: str, width: float = _NARROW) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, _HEIGHT), layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", color="#e2e8f0")
    return figure, axes


def _uri(figure: Figure) -> str:
    if figure.axes[0].get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
