"""What the HTML page shows for each kind of record. To add a kind, write its function and list it in `CARDS`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Callable, Mapping, Sequence

from ipubench.analysis.history.series import Series
from ipubench.analysis.records import Bisection, Comparison, SelfTest, Tuning
from ipubench.backends.ipu.check.record import Check
from ipubench.config import as_text, flatten
from ipubench.report import bars, charts, findings, history
from ipubench.report.bars import Bars
from ipubench.report.charts import Chart
from ipubench.report.check import check_bars, check_summary
from ipubench.report.diagnosis import diagnosis_summary
from ipubench.report.figures import brief_keys, instance_table, result_rows
from ipubench.report.findings import Summary, Table
from ipubench.report.tuning import tuning_summary
from ipubench.results.diagnosis import Diagnosis
from ipubench.results.formatting import counted, number
from ipubench.results.records import Record
from ipubench.results.result import Result
from ipubench.workloads.registry import relevant_settings


@dataclass(frozen=True)
class Card:
    name: str
    summary: Summary
    css_class: str = ""
    """A verdict, which colours the card's edge and puts a regression first on the page."""
    lead: Bars | None = None
    """A chart that is part of the answer, and so comes before the summary's rows."""
    bars: Sequence[Bars] = ()
    charts: Sequence[Chart] = ()
    collapsed: Sequence[tuple[str, Table]] = ()
    listings: Sequence[tuple[str, str]] = ()
    """Titles and texts to copy, such as a patch."""


def series_card(series: Series) -> Card:
    changed = {quantity for quantity, _ in history.lasting_changes(series)}
    return Card(
        history.series_name(series),
        history.series_summary(series),
        "regression" if history.got_worse(series) else "",
        charts=[
            charts.trend(series, name) for name in series.quantities if name == "rate" or name in changed
        ],
        collapsed=[(f"All {counted(len(series.runs), 'run')}", history.run_table(series))],
    )


def _result_card(name: str, result: Result) -> Card:
    if commit := result.environment.commit:
        name += f", {history.commit_label(commit)}"
    no_effect = [f"No effect on this run: {brief_keys(result.no_effect)}"] if result.no_effect else []
    summary = Summary(
        f"{number(result.samples_per_sec)} samples/s",
        [row for row in result_rows(result) if row[0] != "phases"],
        [instance_table(result)] if result.instances[1:] else [],
        [*result.notes, *no_effect],
    )
    settings = _table(relevant_settings(result.config, result.no_effect))
    machine = _table(flatten(result.environment.model_dump(exclude={"commit"}, exclude_none=True)))
    return Card(
        name,
        summary,
        bars=[bars.phases(result.phases), bars.latency(result), bars.profile(result.profile)],
        charts=[charts.step_times(result), *([charts.losses(result)] if result.losses else [])],
        collapsed=[("Settings that differ from the defaults", settings), ("Machine", machine)],
    )


def _comparison_card(name: str, comparison: Comparison) -> Card:
    card = Card(
        name, findings.comparison_summary(comparison), comparison.verdict, charts=_pair_charts(comparison)
    )
    return _with_explanation_chart(card, comparison)


def _bisection_card(name: str, bisection: Bisection) -> Card:
    css_class = {"no_slowdown": "pass", "unconfirmed": "inconclusive"}.get(bisection.outcome, "regression")
    plots = _pair_charts(bisection.confirmation, "The commit against its parent")
    card = Card(name, findings.bisection_summary(bisection), css_class, charts=plots)
    return _with_explanation_chart(card, bisection.confirmation)


def _self_test_card(name: str, self_test: SelfTest) -> Card:
    plots = [
        *_pair_charts(self_test.unchanged, "Unchanged code"),
        *_pair_charts(self_test.planted, "Slowed code"),
    ]
    return Card(name, findings.self_test_summary(self_test), self_test.verdict, charts=plots)


def _diagnosis_card(name: str, diagnosis: Diagnosis) -> Card:
    summary = diagnosis_summary(diagnosis)
    rows = [row for row in summary.rows if row[0] != "phases"]
    return Card(name, replace(summary, rows=rows), bars=[bars.phases(diagnosis.phases)])


def _tuning_card(name: str, tuning: Tuning) -> Card:
    plots = [charts.throughput_against_latency(tuning)] if any(row.p99 for row in tuning.trials) else []
    start = "the script as it was" if tuning.command else "the starting config"
    plots += _pair_charts(tuning.confirmation, f"The pick against {start}")
    css_class = "pass" if tuning.outcome == "faster" else ""
    listings = [("The patch", tuning.patch)] if tuning.patch else []
    return Card(
        name, tuning_summary(tuning), css_class, bars=[bars.gains(tuning)], charts=plots, listings=listings
    )


def _check_card(name: str, check: Check) -> Card:
    css_class = "regression" if check.problems else "" if check.traced else "inconclusive"
    return Card(name, check_summary(check), css_class, bars=check_bars(check))


def _with_explanation_chart(card: Card, comparison: Comparison | None) -> Card:
    """Draw the explanation, in place of its table."""
    drawn = findings.comparison_summary(comparison).tables if comparison else ()
    tables = [table for table in card.summary.tables if table not in drawn]
    return replace(card, summary=replace(card.summary, tables=tables), lead=bars.explanation(comparison))


def _pair_charts(comparison: Comparison | None, title: str = "Candidate against base") -> list[Chart]:
    return [charts.pairs(comparison, title)] if comparison and comparison.pair_changes_percent else []


def _table(values: Mapping[str, Any]) -> Table:
    return [["key", "value"], *([key, as_text(value)] for key, value in values.items())]


CARDS: dict[type[Record], Callable[[str, Any], Card]] = {
    Result: _result_card,
    Comparison: _comparison_card,
    Bisection: _bisection_card,
    SelfTest: _self_test_card,
    Diagnosis: _diagnosis_card,
    Tuning: _tuning_card,
    Check: _check_card,
}
