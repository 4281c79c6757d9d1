"""What `bisect` found."""

from __future__ import annotations

import shlex
from dataclasses import replace

from ipubench.analysis.records import Bisection
from ipubench.report.card import Card, NextStep, named
from ipubench.report.charts import Chart
from ipubench.report.kinds.comparison import (
    change,
    explained_rows,
    explanation_bars,
    explanation_tables,
    loss_rows,
    memory_rows,
    pair_charts,
)
from ipubench.report.summary import Summary, first_rows
from ipubench.results.formatting import counted

RECORD = Bisection
_MOST_CANDIDATES = 12


def summary(bisection: Bisection) -> Summary:
    names = [bisection.labels.get(commit, commit) for commit in bisection.candidates]
    commits = counted(len(names), "commit")
    headline = {
        "found": f"the first slow commit is {names[0] if names else ''}",
        "spread": f"no single commit: the slowdown is spread over {commits}",
        "ambiguous": f"no single commit: the slowdown is in one of {commits}, some of which do not run",
        "no_slowdown": "no slowdown was confirmed between the two revisions",
        "unconfirmed": f"no commit was confirmed; the slowdown is probably among {commits}",
    }[bisection.outcome]
    rows = [("bad against good", change(bisection.overall))]
    if bisection.outcome != "found":
        rows += first_rows("candidate", names, _MOST_CANDIDATES)
    if last := bisection.confirmation:
        subject = "" if bisection.outcome == "found" else f", for {last.candidate.label}"
        rows += [("against its parent", change(last) + subject), *memory_rows(last), *loss_rows(last.loss)]
        rows += explained_rows(last)
    steps = [
        [step.base[:7], change(step.comparison) if step.comparison else "does not run", step.label]
        for step in bisection.steps
    ]
    tables = [*explanation_tables(bisection.confirmation), [["against", "change", "commit"], *steps]]
    return Summary(headline, rows, tables, bisection.notes)


def card(name: str, bisection: Bisection) -> Card:
    """The explanation is drawn, in place of its table."""
    shown = summary(bisection)
    verdicts = {"no_slowdown": bisection.overall.verdict, "unconfirmed": "inconclusive"}
    return Card(
        named(name, bisection),
        replace(shown, tables=shown.tables[-1:]),
        verdicts.get(bisection.outcome, "regression"),
        _next_step(bisection),
        -min(bisection.overall.change_percent or 0, 0),
        lead=explanation_bars(bisection.confirmation),
        charts=_charts(bisection),
    )


def _charts(bisection: Bisection) -> list[Chart]:
    """The search chooses its own threshold, so the reader has not met that number before."""
    if not (last := bisection.confirmation):
        return []
    note = (
        f"The search's threshold, {-last.threshold_percent:+.1f}%, is half of the whole slowdown "
        f"({bisection.overall.change_percent or 0:+.1f}%), taken as a ratio. A commit below it holds most of that."
    )
    plots = pair_charts(last, "The commit against its parent")
    return [replace(chart, note=f"{chart.note} {note}".strip()) for chart in plots]


def _next_step(bisection: Bisection) -> NextStep:
    if bisection.commit:
        return NextStep("Read that commit.", shlex.join(["git", "show", bisection.commit]))
    if bisection.outcome == "no_slowdown":
        return NextStep("If you saw a slowdown elsewhere, check that this is the same job and machine.")
    if bisection.outcome == "unconfirmed":
        return NextStep("Run it again with a larger --max-seconds. A search that ran out of time resumes.")
    return NextStep("Read the commits that are listed below.")
