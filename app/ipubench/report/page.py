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

KINDS = (Result, Comparison, SelfTest, Diagnosis, Tuning)
_MOST_IN_FULL = 12
"""Runs that get a card of their own, the latest first; the trend covers all."""


@dataclass(frozen=True)
class _Card:
    name: str
    section: Summary
    tone: str = ""
    charts: Sequence[charts.Chart] = ()
    folded: Sequence[tuple[str, Table]] = ()


def page(records: Sequence[tuple[str, Record]]) -> str:
    """Each record comes with the name to show for it."""
    runs = sorted(((name, one) for name, one in records if isinstance(one, Result)), key=_order)
    cards = [_analysis(name, one) for name, one in records if not isinstance(one, Result)]
    if len(runs) > 1:
        cards.append(_trend(runs))
    cards += [_run(name, one) for name, one in runs[::-1][:_MOST_IN_FULL]]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ipubench.report", ""), autoescape=True)
    return environment.get_template("page.html").render(cards=cards)


def _order(run: tuple[str, Result]) -> tuple[int, str]:
    commit = run[1].environment.commit
    return commit.time if commit else 0, run[1].started


def _analysis(name: str, record: Record) -> _Card:
    if isinstance(record, Comparison):
        return _Card(name, findings.of_comparison(record), record.verdict, _pair_charts(record))
    if isinstance(record, SelfTest):
        drawn = _pair_charts(record.unchanged, record.planted)
        return _Card(name, findings.of_self_test(record), record.verdict, drawn)
    if isinstance(record, Diagnosis):
        return _Card(name, findings.of_diagnosis(record))
    assert isinstance(record, Tuning)
    tone = "pass" if record.outcome == "faster" else ""
    return _Card(name, findings.of_tuning(record), tone, _pair_charts(record.confirmation))


def _pair_charts(*comparisons: Comparison | None) -> list[charts.Chart]:
    return [charts.pairs(one) for one in comparisons if one and one.pair_changes_percent]


def _run(name: str, result: Result) -> _Card:
    notes = [
        *result.notes,
        *([f"No effect on this run: {brief_keys(result.no_effect)}"] if result.no_effect else []),
    ]
    section = Summary(
        f"{number(result.samples_per_sec)} samples/s", [*result_rows(result)], [instance_table(result)], notes
    )
    drawn = [charts.step_times(result)] if result.loader_seconds else []
    drawn += [charts.losses(result)] if result.losses else []
    folded = [("Machine", _listing(result.environment.model_dump())), ("Config", _listing(result.config))]
    return _Card(
        f"{name}, {_commit(result)}" if result.environment.commit else name, section, "", drawn, folded
    )


def _trend(runs: Sequence[tuple[str, Result]]) -> _Card:
    results = [result for _, result in runs]
    first, last = results[0].samples_per_sec, results[-1].samples_per_sec
    headline = (
        f"{number(last)} samples/s in the latest of {len(runs)} runs, {last / first - 1:+.1%} on the first"
    )
    rows = [
        [str(at), name, _commit(result), number(result.samples_per_sec), f"{result.loader_wait_fraction:.0%}"]
        for at, (name, result) in enumerate(runs, 1)
    ]
    tables: list[Table] = [[["run", "result", "commit", "samples/s", "loader wait"], *rows]]
    differing = list(_differing(results))
    if differing:
        tables.append([["what differs", *(f"run {row[0]}" for row in rows)], *differing])
    labels = [f"{at}\n{_commit(result)[:7]}" for at, result in enumerate(results, 1)]
    note = (
        "Single runs differ by chance; `ipubench compare` and `ipubench gate` say whether a change is real."
    )
    return _Card("trend", Summary(headline, (), tables, [note]), "", [charts.trend(results, labels)])


def _differing(results: Sequence[Result]) -> Iterator[list[str]]:
    described = [
        {
            "backend": one.backend,
            "instances": one.plan.instances,
            "cpu": one.environment.cpu,
            **flatten(one.config),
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


def _listing(tree: dict[str, Any]) -> Table:
    return [["key", "value"], *([key, str(value)] for key, value in flatten(tree).items())]
