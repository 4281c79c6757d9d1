"""Describe what `tune` found."""

from __future__ import annotations

from typing import Any, Callable

from ipubench.analysis.records import TrialRow, Tuning
from ipubench.config import as_text
from ipubench.report.findings import Summary, Table, as_flags, change, throughput_change
from ipubench.report.script_tuning import script_summary
from ipubench.results.formatting import counted, in_ms, mebibytes, number

# The columns of a table of different jobs: each figure's heading and format.
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "samples_per_sec": ("samples/s", number),
    "tokens_per_sec": ("tokens/s", number),
    "latency": ("latency", in_ms),
    "time_to_first_token": ("first token", in_ms),
    "decode_tokens_per_sec": ("decoded tokens/s", number),
    "mfu": ("MFU", "{:.1%}".format),
    "peak_memory_bytes": ("peak MiB", mebibytes),
    "peak_device_memory_bytes": ("device MiB", mebibytes),
}
_ALWAYS_SHOWN = ("tokens_per_sec", "mfu")


def tuning_summary(tuning: Tuning) -> Summary:
    if tuning.command:
        return script_summary(tuning)
    if tuning.outcome == "table":
        return _table_summary(tuning)
    measured = change(tuning.confirmation) if tuning.confirmation else ""
    limit = in_ms(tuning.max_latency_seconds or 0)
    headline = {
        "within_latency": f"the pick's p99 latency is under {limit}, which the starting config's was not",
        "over_latency": f"no setting was shown to have a p99 latency under {limit}",
        "faster": f"faster: {throughput_change(tuning.confirmation)}" if tuning.confirmation else "faster",
        "cheaper": "no gain: the starting config is already as fast as any, but a cheaper one ties with it",
        "unchanged": "no gain: the starting config is already the best",
        "unconfirmed": f"no gain could be confirmed: {_why_unconfirmed(tuning)}",
    }[tuning.outcome]
    rows = [("settings", as_flags(tuning.changes))] if tuning.changes else []
    chosen = next((row for row in tuning.trials if row.settings == tuning.changes), None)
    if chosen and chosen.samples_per_sec and chosen.p99 and tuning.outcome != "over_latency":
        rows.append(("runs at", f"{number(chosen.samples_per_sec)} samples/s, p99 {in_ms(chosen.p99)}"))
    if tuning.confirmation:
        rows.append(("pick against start", f"{measured}, over {tuning.confirmation.base.runs} pairs"))
    tables: list[Table] = [[["samples/s", "status", "settings"], *map(trial_cells, tuning.trials)]]
    if tuning.scaling:
        scaling = (
            [str(row.instances), number(row.samples_per_sec), f"{row.efficiency:.0%}"]
            for row in tuning.scaling
        )
        tables.append([["instances", "samples/s", "efficiency"], *scaling])
    return Summary(headline, rows, tables, tuning.notes)


def _latency(row: TrialRow) -> str:
    if row.p99:
        return f" (p99 {in_ms(row.p99)})"
    median = (row.latency_percentiles or {}).get("p50")
    return f" (p50 {in_ms(median)}, p99 not measured)" if median else ""


def trial_cells(row: TrialRow) -> list[str]:
    settings = as_flags(row.settings) or "the starting config"
    error = f": {row.error.splitlines()[0]}" if row.error else ""
    rate = number(row.samples_per_sec) if row.samples_per_sec else "-"
    return [rate, row.status, settings + _latency(row) + error]


def _why_unconfirmed(tuning: Tuning) -> str:
    confirmation = tuning.confirmation
    if tuning.changes:
        return "the starting config gave no result to compare the pick with"
    if confirmation is None:
        return "time ran out before the search ended"
    if confirmation.interval is None:
        return "the pick was measured again too few times for an interval"
    return (
        f"time ran out before any setting was shown to gain {confirmation.threshold_percent:g}%; "
        "raise --max-seconds"
    )


def _table_summary(tuning: Tuning) -> Summary:
    rows = tuning.trials
    keys = list(dict.fromkeys(key for row in rows for key in row.settings))
    names = [name for name in _FIGURES if name in _ALWAYS_SHOWN or any(_figure(row, name) for row in rows)]
    header = [*(key.partition(".")[2] or key for key in keys), *(_FIGURES[name][0] for name in names)]
    cells = [
        [*(as_text(row.settings.get(key, "")) for key in keys), *(_cell(row, name) for name in names)]
        for row in rows
    ]
    notes = [f"{as_flags(row.settings)}: {row.error.splitlines()[0]}" for row in rows if row.error]
    notes.append(
        "A percentage in brackets is how far the 95% interval reaches. Latency is the median of a batch, or in "
        "training of a step. A dash is a figure that is unknown or does not apply."
    )
    headline = f"{counted(len(rows), 'job')} side by side; they do different work, so none is picked"
    return Summary(headline, tables=[[header, *cells]], notes=[*notes, *tuning.notes])


def _figure(row: TrialRow, name: str) -> Any:
    return row.samples_per_sec if name == "samples_per_sec" else getattr(row.figures, name, None)


def _cell(row: TrialRow, name: str) -> str:
    value = _figure(row, name)
    if not (value and row.figures):
        return row.status if name == "samples_per_sec" else "-"
    text, interval = _FIGURES[name][1](value), row.figures.intervals.get(name)
    # The upper bound is the farther one.
    return f"{text} (±{interval[1] / value - 1:.0%})" if interval else text


def figure_columns(row: TrialRow) -> dict[str, float | None]:
    """For a CSV: each figure of a row in a table of different jobs, and the bounds of its interval."""
    columns = {}
    for name in _FIGURES if row.figures else ():
        columns[name] = _figure(row, name)
        if row.figures and name in row.figures.intervals:
            columns[f"{name}_low"], columns[f"{name}_high"] = row.figures.intervals[name]
    return {name: value for name, value in columns.items() if value is not None}
