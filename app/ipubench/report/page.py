"""One self-contained HTML page from stored records."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import jinja2

from ipubench.analysis.records import Comparison, Diagnosis, SelfTest, Tuning
from ipubench.config import flatten
from ipubench.measure.formatting import number
from ipubench.measure.records import Record
from ipubench.measure.result import Result
from ipubench.report import charts, findings
from ipubench.report.figures import brief_keys, instance_table, result_rows
from ipubench.report.findings import Summary, Table
from ipubench.workloads.registry import relevant_settings

KINDS = (Result, Comparison, SelfTest, Diagnosis, Tuning)
_MAX_RUN_CARDS = 12
"""Only the latest runs get a card of their own. The trend covers all runs."""


@dataclass(frozen=True)
class _Card:
    name: str
    summary: Summary
    css_class: str = ""
    charts: Sequence[charts.Chart] = ()
    collapsed: Sequence[tuple[str, Table]] = ()


def page(records: Sequence[tuple[str, Record]]) -> str:
    """Render (display name, record) pairs as HTML."""
    runs = sorted(((name, one) for name, one in records if isinstance(one, Result)), key=_commit_order)
    cards = [_analysis_card(name, one) for name, one in records if not isinstance(one, Result)]
    if len(runs) > 1:
        cards.append(_trend_card(runs))
    cards += [_run_card(name, one) for name, one in runs[::-1][:_MAX_RUN_CARDS]]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ipubench.report", ""), autoescape=True)
    return environment.get_template("page.html").render(cards=cards)


def _commit_order(run: tuple[str, Result]) -> tuple[int, str]:
    commit = run[1].environment.commit
    return commit.time if commit else 0, run[1].started


def _analysis_card(name: str, record: Record) -> _Card:
    if isinstance(record, Comparison):
        return _Card(name, findings.of_comparison(record), record.verdict, _pair_charts(record))
    if isinstance(record, SelfTest):
        plots = _pair_charts(record.unchanged, record.planted)
        return _Card(name, findings.of_self_test(record), record.verdict, plots)
    if isinstance(record, Diagnosis):
        return _Card(name, findings.of_diagnosis(record))
    assert isinstance(record, Tuning)
    css_class = "pass" if record.outcome == "faster" else ""
    plots = [charts.throughput_against_latency(record)] if any(row.p99 for row in record.trials) else []
    return _Card(name, findings.of_tuning(record), css_class, plots + _pair_charts(record.confirmation))


def _pair_charts(*comparisons: Comparison | None) -> list[charts.Chart]:
    return [charts.pairs(one) for one in comparisons if one and one.pair_changes_percent]


def _run_card(name: str, result: Result) -> _Card:
    notes = [
        *result.notes,
        *([f"No effect on this run: {brief_keys(result.no_effect)}"] if result.no_effect else []),
    ]
    summary = Summary(
        f"{number(result.samples_per_sec)} samples/s", [*result_rows(result)], [instance_table(result)], notes
    )
    plots = [charts.step_times(result)] if result.loader_seconds else []
    plots += [charts.losses(result)] if result.losses else []
    collapsed = [
        ("Machine", _key_value_table(result.environment.model_dump())),
        ("Config", _key_value_table(relevant_settings(result.config))),
    ]
    return _Card(
        f"{name}, {_commit(result)}" if result.environment.commit else name, summary, "", plots, collapsed
    )


def _trend_card(runs: Sequence[tuple[str, Result]]) -> _Card:
    results = [result for _, result in runs]
    first, last = results[0].samples_per_sec, results[-1].samples_per_sec
    headline = (
        f"{number(last)} samples/s in the latest of {len(runs)} runs, {last / first - 1:+.1%} from the first"
    )
    rows = [
        [str(at), name, _commit(result), number(result.samples_per_sec), f"{result.loader_wait_fraction:.0%}"]
        for at, (name, result) in enumerate(runs, 1)
    ]
    tables: list[Table] = [[["run", "result", "commit", "samples/s", "loader wait"], *rows]]
    differing = list(_differing_settings(results))
    if differing:
        tables.append([["what differs", *(f"run {row[0]}" for row in rows)], *differing])
    labels = [f"{at}\n{_commit(result)[:7]}" for at, result in enumerate(results, 1)]
    note = (
        "Single runs differ by chance; `ipubench compare` and `ipubench gate` say whether a change is real."
    )
    return _Card("trend", Summary(headline, (), tables, [note]), "", [charts.trend(results, labels)])


def _differing_settings(results: Sequence[Result]) -> Iterator[list[str]]:
    described = [
        {
            "backend": one.backend,
            "instances": one.plan.instances,
            "cpu": one.environment.cpu,
            **relevant_settings(one.config),
        }
        for one in results
    ]
    for key in dict.fromkeys(key for one in described for key in one):
        values = [str(one.get(key, "-")) for one in described]
        if len(set(values)) > 1:
            yield [key, *values]


def _commit(result: Result) -> str:
    commit = result.environment.commit
    return f"{commit.hash[:7]} {commit.subject}{' (with changes)' * commit.dirty}" if commit else ""


def _key_value_table(tree: dict[str, Any]) -> Table:
    return [["key", "value"], *([key, str(value)] for key, value in flatten(tree).items())]
