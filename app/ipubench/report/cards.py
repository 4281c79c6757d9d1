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
from ipubench.report.check import check_bars, of_check
from ipubench.report.figures import brief_keys, instance_table, result_rows
from ipubench.report.findings import Summary, Table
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


def of_series(series: Series) -> Card:
    changed = {quantity for quantity, _ in history.lasting_changes(series)}
    return Card(
        history.series_name(series),
        history.of_series(series),
        "regression" if history.got_worse(series) else "",
        charts=[
            charts.trend(series, name) for name in series.quantities if name == "rate" or name in changed
        ],
        collapsed=[(f"All {counted(len(series.runs), 'run')}", history.run_table(series))],
    )


def _of_result(name: str, result: Result) -> Card:
    if commit := result.environment.commit:
        name += f", {history.commit_label(commit)}"
    summary = Summary(
        f"{number(result.samples_per_sec)} samples/s",
        [row for row in result_rows(result) if row[0] != "phases"],
        [instance_table(result)] if result.instances[1:] else [],
        [
            *result.notes,
            *([f"No effect on this run: {brief_keys(result.no_effect)}"] if result.no_effect else []),
        ],
    )
    return Card(
        name,
        summary,
        bars=[bars.phases(result.phases), bars.latency(result), bars.profile(result)],
        charts=[charts.step_times(result), *([charts.losses(result)] if result.losses else [])],
        collapsed=[
            (
                "Settings that differ from the defaults",
                _table(relevant_settings(result.config, result.no_effect)),
            ),
            (
                "Machine",
                _table(flatten(result.environment.model_dump(exclude={"commit"}, exclude_none=True))),
            ),
        ],
    )


def _of_comparison(name: str, found: Comparison) -> Card:
    return _explained(Card(name, findings.of_comparison(found), found.verdict, charts=_pairs(found)), found)


def _of_bisection(name: str, found: Bisection) -> Card:
    css_class = {"no_slowdown": "pass", "unconfirmed": "inconclusive"}.get(found.outcome, "regression")
    plots = _pairs(found.confirmation, "The commit against its parent")
    return _explained(Card(name, findings.of_bisection(found), css_class, charts=plots), found.confirmation)


def _of_self_test(name: str, found: SelfTest) -> Card:
    plots = [*_pairs(found.unchanged, "Unchanged code"), *_pairs(found.planted, "Slowed code")]
    return Card(name, findings.of_self_test(found), found.verdict, charts=plots)


def _of_diagnosis(name: str, found: Diagnosis) -> Card:
    summary = findings.of_diagnosis(found)
    rows = [row for row in summary.rows if row[0] != "phases"]
    return Card(name, replace(summary, rows=rows), bars=[bars.phases(found.phases)])


def _of_tuning(name: str, found: Tuning) -> Card:
    plots = [charts.throughput_against_latency(found)] if any(row.p99 for row in found.trials) else []
    plots += _pairs(found.confirmation, "The pick against the starting config")
    return Card(name, findings.of_tuning(found), "pass" if found.outcome == "faster" else "", charts=plots)


def _of_check(name: str, found: Check) -> Card:
    css_class = "regression" if found.problems else "" if found.traced else "inconclusive"
    return Card(name, of_check(found), css_class, bars=check_bars(found))


def _explained(card: Card, found: Comparison | None) -> Card:
    """Draw the explanation, in place of its table."""
    drawn = findings.of_comparison(found).tables if found else ()
    tables = [table for table in card.summary.tables if table not in drawn]
    return replace(card, summary=replace(card.summary, tables=tables), lead=bars.explanation(found))


def _pairs(found: Comparison | None, title: str = "Candidate against base") -> list[Chart]:
    return [charts.pairs(found, title)] if found and found.pair_changes_percent else []


def _table(values: Mapping[str, Any]) -> Table:
    return [["key", "value"], *([key, as_text(value)] for key, value in values.items())]


CARDS: dict[type[Record], Callable[[str, Any], Card]] = {
    Result: _of_result,
    Comparison: _of_comparison,
    Bisection: _of_bisection,
    SelfTest: _of_self_test,
    Diagnosis: _of_diagnosis,
    Tuning: _of_tuning,
    Check: _of_check,
}
