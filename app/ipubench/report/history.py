"""Describes a series of stored results, for the terminal and the HTML page alike."""

from __future__ import annotations

from statistics import median
from typing import Iterator, Sequence

from ipubench.analysis.comparison import differences
from ipubench.analysis.history.changes import FEWEST_POINTS, LASTING_POINTS, Change
from ipubench.analysis.history.series import MOST_POINTS, Quantity, QuantityHistory, Series
from ipubench.report.figures import what_ran
from ipubench.report.findings import Summary, Table
from ipubench.results.formatting import counted, mebibytes, number
from ipubench.results.result import Commit

QUANTITY_NAMES: dict[Quantity, str] = {
    "rate": "throughput",
    "host memory": "peak host memory",
    "device memory": "peak device memory",
}
_MOST_SETTINGS = 6


def lasting_changes(series: Series) -> list[tuple[Quantity, Change]]:
    return [
        (quantity, change)
        for quantity, measured in series.quantities.items()
        for change in (measured.trend.changes if measured.trend else ())
    ]


def is_worse(quantity: Quantity, change: Change) -> bool:
    return (change.percent < 0) == (quantity == "rate")


def got_worse(series: Series) -> bool:
    return any(_is_still_worse(series, quantity, change) for quantity, change in lasting_changes(series))


def _is_still_worse(series: Series, quantity: Quantity, change: Change) -> bool:
    """Whether most of a change for the worse remains at the latest point."""
    trend = series.quantities[quantity].trend
    assert trend is not None
    return (
        is_worse(quantity, change)
        and (trend.fitted[-1] - change.before) / (change.after - change.before) > 0.5
    )


def point_name(series: Series, at: int) -> str:
    """A short hash, or the run's number if a hash would not tell it from the others."""
    return series.points[at][0].commit_hash[:7] if series.is_by_commit else f"run {at + 1}"


def commit_label(commit: Commit) -> str:
    return f"{commit.hash[:7]} {commit.subject}{' (with uncommitted changes)' * commit.dirty}"


def series_name(series: Series) -> str:
    latest = series.runs[-1].result
    return f"History of {what_ran(latest)}; {latest.environment.device or latest.environment.cpu}"


def summaries(all_series: Sequence[Series]) -> list[Summary]:
    """Series that got worse come first. If there are several, those with one run appear only in the overview."""
    if len(all_series) == 1:
        return [series_summary(all_series[0])]
    worst_first = sorted(all_series, key=got_worse, reverse=True)
    histories = [series_summary(series) for series in worst_first if series.runs[1:]]
    return [*histories, overview(all_series)] if all_series else []


def series_summary(series: Series) -> Summary:
    rows = [("runs", _extent(series))]
    if series.distinction:
        rows.append(("with", _distinction(series)))
    if not series.has_trend and (changed := differences(series.runs[0].settings, series.runs[-1].settings)):
        rows.append(("changed", _listed(changed)))
    for quantity, change in lasting_changes(series):
        rows += _change_rows(series, quantity, change)
    rows += [(QUANTITY_NAMES[name], _level(name, measured)) for name, measured in series.quantities.items()]
    rows += [
        ("latest", line) for name, measured in series.quantities.items() for line in _latest(name, measured)
    ]
    return Summary(_headline(series), rows, notes=list(_notes(series)))


def overview(all_series: Sequence[Series]) -> Summary:
    """A table of the series, with the settings in which they differ."""
    rows = [
        [
            number(series.quantities["rate"].medians[-1]),
            str(len(series.runs)),
            series.runs[-1].name,
            _distinction(series),
        ]
        for series in all_series
    ]
    return Summary(
        f"{len(all_series)} different configs or machines, which are kept apart",
        tables=[[["samples/s", "runs", "latest", "what differs"], *rows]],
        notes=["These rates are not a verdict; `ipubench compare` and `ipubench gate` give one."],
    )


def run_table(series: Series) -> Table:
    """Latest first."""
    rows = [
        [
            point_name(series, at),
            number(run.result.samples_per_sec),
            mebibytes(run.result.peak_memory_bytes),
            f"{run.commit.subject}: {run.name}" if run.commit else run.name,
        ]
        for at, point in enumerate(series.points)
        for run in point
    ]
    return [["", "samples/s", "peak MiB", "result"], *rows[::-1]]


def _headline(series: Series) -> str:
    changes = lasting_changes(series)
    if not series.has_trend:
        return f"{counted(len(series.runs), 'run')}, too few to tell a lasting change from noise"
    if not changes:
        pending = any(list(_latest(name, measured)) for name, measured in series.quantities.items())
        return f"no lasting change in {_points(series)}" + ", but the latest is unusual" * pending
    # Prefer the latest slowdown that remains, then the latest memory growth that remains, then any change.
    unfixed = [entry for entry in changes if _is_still_worse(series, *entry)]
    slower = [entry for entry in unfixed if entry[0] == "rate"]
    quantity, change = max(slower or unfixed or changes, key=lambda entry: entry[1].first_after)
    what = f"{QUANTITY_NAMES[quantity]} {'rose' if change.percent > 0 else 'fell'} {abs(change.percent):.1f}%"
    others = f", with {counted(len(changes) - 1, 'other change')}" if changes[1:] else ""
    return f"{what} {_where(series, change)}{others}"


def _where(series: Series, change: Change) -> str:
    at, first, last = (
        point_name(series, index) for index in (change.at, change.last_before, change.first_after)
    )
    if change.kind == "drift":
        drift = f"in a slow drift from {first} to {last}"
        return drift if change.is_clear else f"{drift}, or perhaps in a step near {at}"
    step = f"at {at}" if change.first_after - change.last_before == 1 else f"at or near {at}"
    return step if change.is_clear else f"{step}, or perhaps in a slow drift"


def _change_rows(series: Series, quantity: Quantity, change: Change) -> Iterator[tuple[str, str]]:
    before, after = series.points[change.last_before][-1], series.points[change.first_after][0]
    yield (
        change.kind,
        f"{QUANTITY_NAMES[quantity]} {change.percent:+.1f}% {_where(series, change)}: "
        f"{_amounts(quantity, change.before, change.after)}",
    )
    if change.kind != "drift":
        first = series.points[change.at][0]
        yield "", commit_label(first.commit) if first.commit and series.is_by_commit else first.name
    if changed := differences(before.settings, after.settings):
        yield "", f"changed there: {_listed(changed)}"
    good, bad = before.commit_hash[:7], after.commit_hash[:7]
    if quantity == "rate" and change.percent < 0 and good != bad:
        yield "", f"to confirm it: ipubench bisect --good {good} --bad {bad}"


def _level(quantity: Quantity, measured: QuantityHistory) -> str:
    trend = measured.trend
    if trend is None:
        values = [value for point in measured.runs for value in point]
        if len(values) == 1:
            return _amounts(quantity, *values)
        return (
            f"median {_amounts(quantity, median(values))}; "
            f"the runs range from {_amounts(quantity, min(values), max(values))}"
        )
    spikes = f" and {counted(len(trend.spikes), 'spike')} set aside" if trend.spikes else ""
    return f"now {_amounts(quantity, trend.fitted[-1])}, with {trend.noise:.1%} noise{spikes}"


def _latest(quantity: Quantity, measured: QuantityHistory) -> Iterator[str]:
    trend = measured.trend
    if trend and len(measured.medians) - 1 in trend.spikes:
        yield (
            f"{QUANTITY_NAMES[quantity]} is {measured.medians[-1] / trend.fitted[-1] - 1:+.1%} from its level; "
            f"that counts as a step once {LASTING_POINTS} in a row show it"
        )


def _notes(series: Series) -> Iterator[str]:
    if not series.has_trend:
        yield (
            f"Finding steps and drift takes {FEWEST_POINTS} commits, or {FEWEST_POINTS} runs of one commit. "
            "`ipubench compare` and `ipubench gate` judge a single change."
        )
    if series.points_left_out:
        yield f"Only the latest {MOST_POINTS:,} are analysed; {series.points_left_out:,} older ones are left out."


def _extent(series: Series) -> str:
    if not series.is_by_commit:
        commit = series.runs[-1].commit_hash[:7]
        return f"{len(series.runs):,}, " + (f"all at {commit}" if commit else "made outside a git repository")
    return f"{len(series.runs):,} over {_points(series)}, from {point_name(series, 0)} to {point_name(series, -1)}"


def _points(series: Series) -> str:
    commits = {run.commit_hash for run in series.runs}
    return counted(len(commits), "commit") if series.is_by_commit else counted(len(series.points), "run")


def _amounts(quantity: Quantity, *values: float) -> str:
    text, unit = (number, "samples/s") if quantity == "rate" else (mebibytes, "MiB")
    return f"{' to '.join(map(text, values))} {unit}"


def _distinction(series: Series) -> str:
    return _listed([f"{key} = {value}" for key, value in series.distinction.items()])


def _listed(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_SETTINGS
    return ", ".join(items[:_MOST_SETTINGS]) + (f", and {rest} more" if rest > 0 else "")
