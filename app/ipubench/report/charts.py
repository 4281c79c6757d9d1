"""Charts, as SVG images in data URIs."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ipubench.analysis.records import Comparison, Tuning
from ipubench.analysis.tune.search import BATCH
from ipubench.measure.result import Result

_BLUE, _ORANGE, _RED, _GREY = "#2563eb", "#f59e0b", "#dc2626", "#64748b"
_MAX_POINTS = 400
_MAX_TICKS = 12


@dataclass(frozen=True)
class Chart:
    title: str
    uri: str


def step_times(result: Result) -> Chart:
    figure, axes = _figure("step", "milliseconds")
    edges, total = _downsample(result.step_seconds)
    loader_edges, loader = _downsample(result.loader_seconds)
    axes.stairs(1000 * total, edges, fill=True, color=_BLUE, alpha=0.8, label="device")
    axes.stairs(1000 * loader, loader_edges, fill=True, color=_ORANGE, label="waiting for the loader")
    axes.set_xlim(edges[0], edges[-1])
    return _chart("Step time", figure)


def losses(result: Result) -> Chart:
    figure, axes = _figure("step", "loss")
    edges, values = _downsample(result.losses)
    axes.plot((edges[1:] + edges[:-1]) / 2, values, color=_BLUE, marker="." if len(values) < 60 else "")
    return _chart("Loss", figure)


def trend(results: Sequence[Result], labels: Sequence[str]) -> Chart:
    figure, axes = _figure("", "samples/s", wide=True)
    rates = np.array([result.samples_per_sec for result in results])
    spread = np.abs(np.array([result.interval for result in results]).T - rates)
    axes.errorbar(range(len(rates)), rates, spread, color=_BLUE, marker="o", capsize=3)
    every = -(-len(labels) // _MAX_TICKS)
    axes.set_xticks(range(0, len(labels), every), labels[::every], parse_math=False)
    axes.set_ylim(0, 1.15 * rates.max())
    return _chart("Throughput by commit, with each run's interval", figure)


def pairs(found: Comparison) -> Chart:
    figure, axes = _figure("pair of processes", "change in rate, %", wide=True)
    if found.interval:
        axes.axhspan(*found.interval, color=_BLUE, alpha=0.15, linewidth=0, label="95% interval of the mean")
    axes.axhline(0, color=_GREY, linewidth=1)
    axes.axhline(-found.threshold_percent, color=_RED, linestyle="--", label="threshold")
    changes = found.pair_changes_percent
    axes.plot(range(1, len(changes) + 1), changes, "o", color=_BLUE, label="pair")
    axes.set_xlim(0.5, len(changes) + 0.5)
    return _chart("Candidate against base", figure)


def throughput_against_latency(found: Tuning) -> Chart:
    """Each point is a trial whose p99 is known, labelled if it changed only the batch size."""
    figure, axes = _figure("p99 batch latency, ms", "samples/s", wide=True)
    points = [(1000 * row.p99, row.samples_per_sec, row.settings) for row in found.trials if row.p99]
    for latency, rate, settings in points:
        is_pick = settings == found.changes and found.outcome != "over_latency"
        axes.plot(
            latency,
            rate,
            "o",
            color=_ORANGE if is_pick else _BLUE,
            zorder=3 + is_pick,
            label="pick" * is_pick,
        )
        if settings.keys() <= {BATCH}:
            label = f"batch {settings[BATCH]}" if settings else "start"
            axes.annotate(
                label, (latency, rate), (4, -12), textcoords="offset points", fontsize=8, parse_math=False
            )
    if found.max_latency_seconds:
        axes.axvline(1000 * found.max_latency_seconds, color=_RED, linestyle="--", label="limit")
    axes.xaxis.set_major_locator(MaxNLocator())
    axes.set_xlim(left=0)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    return _chart("Throughput against p99 latency", figure)


def _downsample(values: Sequence[float]) -> tuple[Any, Any]:
    """Average consecutive steps into bins. Returns the bin edges and the means."""
    groups = np.array_split(np.asarray(values), min(len(values), _MAX_POINTS))
    return 0.5 + np.cumsum([0, *map(len, groups)]), np.array([group.mean() for group in groups])


def _figure(xlabel: str, ylabel: str, wide: bool = False) -> tuple[Figure, Any]:
    figure = Figure(figsize=(10 if wide else 5, 2.7), layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y", color="#e2e8f0")
    return figure, axes


def _chart(title: str, figure: Figure) -> Chart:
    if figure.axes[0].get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())
