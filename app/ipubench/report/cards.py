"""What the HTML page shows for each kind of record. To add a kind, write its function and list it in `CARDS`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Callable, Mapping, Sequence

from ipubench.analysis.history.series import Series
from ipubench.analysis.records import Bisection, Comparison, SelfTest, Tuning
from ipubench.backends.ipu.check.record import Check
from ipubench.config import as_text, flatten
from ipubench.report import bars, charts, findings, history, next_steps
from ipubench.report.bars import Bars
from ipubench.report.charts import Chart
from ipubench.report.check import check_bars, check_summary
from ipubench.report.diagnosis import diagnosis_summary
from ipubench.report.figures import brief_keys, instance_table, job_name, phases_to_show, result_rows
from ipubench.report.findings import Summary, Table
from ipubench.report.next_steps import NextStep
from ipubench.report.tuning import tuning_summary
from ipubench.results.diagnosis import Diagnosis
from ipubench.results.formatting import counted, number
from ipubench.results.records import JobRecord, Record
from ipubench.results.result import Result
from ipubench.workloads.registry import relevant_settings

_MOST_RANKS = 16


@dataclass(frozen=True)
class Card:
    name: str
    summary: Summary
    css_class: str = ""
    """A verdict, which colours the card's edge and puts a regression first on the page."""
    next_step: NextStep | None = None
    stake_percent: float = 0.0
    """What was lost or could be gained, which orders cards of the same verdict."""
    lead: Bars | None = None
    """A chart that is part of the answer, and so comes before the summary's rows."""
    bars: Sequence[Bars] = ()
    charts: Sequence[Chart] = ()
    collapsed: Sequence[tuple[str, Table]] = ()
    listings: Sequence[tuple[str, str]] = ()
    """Titles and texts to copy, such as a patch."""
    starts_with_name: bool = False
    """Whether the headline's first word is the user's, and must keep its case."""

    @property
    def title(self) -> str:
        headline = self.summary.headline
        return headline if self.starts_with_name else headline[:1].upper() + headline[1:]


def series_card(series: Series) -> Card:
    worst, commands = history.worst_finding(series), history.confirming_commands(series)
    changed = {quantity for quantity, _ in history.lasting_changes(series)} | {worst and worst.quantity}
    next_step = NextStep(
        "There is nothing to do." if series.has_trend else "Store the results of more commits."
    )
    if worst:
        check = history.confirming_command(series, worst)
        doubt = "A change in the machine's load looks the same"
        next_step = NextStep(f"{doubt}, so confirm it." if check else f"{doubt}, so measure again.", check)
    return Card(
        history.series_name(series),
        history.series_summary(series, with_commands=False),
        "" if not worst else "regression" if worst.points > 1 else "inconclusive",
        next_step,
        abs(worst.percent) if worst else 0.0,
        charts=[
            charts.trend(series, name) for name in series.quantities if name == "rate" or name in changed
        ],
        collapsed=[(f"All {counted(len(series.runs), 'run')}", history.run_table(series))],
        listings=[("To confirm another change", text) for text in commands if text != next_step.listing],
    )


def _result_card(name: str, result: Result) -> Card:
    if commit := result.environment.commit:
        name += f", {history.commit_label(commit)}"
    no_effect = [f"No effect on this run: {brief_keys(result.no_effect)}"] if result.no_effect else []
    balance = result.balance
    slowed = f", held back by rank {result.straggler}" if balance and balance.phase else ""
    summary = Summary(
        f"{number(result.samples_per_sec)} samples/s{slowed}",
        [row for row in result_rows(result) if row[0] != "phases"],
        [instance_table(result, _MOST_RANKS)] if result.instances[1:] else [],
        [*result.notes, *no_effect],
    )
    settings = _table(relevant_settings(result.config, result.no_effect))
    machine = _table(flatten(result.environment.model_dump(exclude={"commit"}, exclude_none=True)))
    return Card(
        f"{job_name(result.config)}; {name}",
        summary,
        next_step=next_steps.after_result(result),
        stake_percent=balance.even_gain_percent if balance and slowed else 0.0,
        lead=bars.ranks(result, _MOST_RANKS),
        bars=[bars.phases(phases_to_show(result)), bars.latency(result), bars.profile(result.profile)],
        charts=[charts.step_times(result), *([charts.losses(result)] if result.losses else [])],
        collapsed=[("Settings that differ from the defaults", settings), ("Machine", machine)],
    )


def _comparison_card(name: str, comparison: Comparison) -> Card:
    summary, stake = findings.comparison_summary(comparison), -min(comparison.change_percent or 0, 0)
    summary = replace(summary, notes=[note for note in summary.notes if note != comparison.reason])
    next_step = next_steps.after_comparison(comparison)
    card = Card(_named(name, comparison), summary, comparison.verdict, next_step, stake)
    card = _with_explanation_chart(card, comparison)
    if "memory" in comparison.failed:
        growth = max(peak.change_percent for peak in comparison.memory.values())
        # Twice the memory counts as much as half the rate.
        stake = max(stake, 100 * growth / (100 + growth))
        card = replace(
            card, lead=bars.memory(comparison), bars=[bars.explanation(comparison)], stake_percent=stake
        )
    if comparison.failed and "throughput" not in comparison.failed:
        return card
    return replace(card, charts=_pair_charts(comparison))


def _bisection_card(name: str, bisection: Bisection) -> Card:
    css_class = {"no_slowdown": "pass", "unconfirmed": "inconclusive"}.get(bisection.outcome, "regression")
    card = Card(
        _named(name, bisection),
        findings.bisection_summary(bisection),
        css_class,
        next_steps.after_bisection(bisection),
        -min(bisection.overall.change_percent or 0, 0),
        charts=_pair_charts(bisection.confirmation, "The commit against its parent"),
    )
    return _with_explanation_chart(card, bisection.confirmation)


def _self_test_card(name: str, self_test: SelfTest) -> Card:
    plots = [
        *_pair_charts(self_test.unchanged, "Unchanged code"),
        *_pair_charts(self_test.planted, "Slowed code"),
    ]
    summary, next_step = findings.self_test_summary(self_test), next_steps.after_self_test(self_test)
    return Card(_named(name, self_test), summary, self_test.verdict, next_step, charts=plots)


def _diagnosis_card(name: str, diagnosis: Diagnosis) -> Card:
    return Card(
        f"{job_name(diagnosis.config)}; {name}",
        _without(diagnosis_summary(diagnosis), "phases", "try next"),
        next_step=next_steps.after_diagnosis(diagnosis),
        stake_percent=max((cause.share_percent or 0 for cause in diagnosis.causes or ()), default=0.0),
        lead=bars.causes(diagnosis.causes or ()),
        bars=[bars.phases(diagnosis.phases)],
    )


def _tuning_card(name: str, tuning: Tuning) -> Card:
    plots = [charts.throughput_against_latency(tuning)] if any(row.p99 for row in tuning.trials) else []
    start = "the script as it was" if tuning.command else "the starting config"
    if tuning.confirmation and tuning.confirmation.pair_changes_percent:
        plots.append(charts.pairs(tuning.confirmation, f"The pick against {start}", seeks_gain=True))
    gain = tuning.confirmation.change_percent if tuning.confirmation and tuning.outcome == "faster" else None
    return Card(
        f"{tuning.command}; {name}" if tuning.command else _named(name, tuning),
        _without(tuning_summary(tuning), "script", "apply it", "run"),
        "pass" if tuning.outcome == "faster" else "",
        next_steps.after_tuning(tuning),
        100 * gain / (100 + gain) if gain else 0.0,
        lead=bars.jobs(tuning) if tuning.outcome == "table" else bars.gains(tuning),
        charts=plots,
        listings=[("The patch", tuning.patch)] if tuning.patch else [],
    )


def _check_card(name: str, check: Check) -> Card:
    css_class = "regression" if check.problems else "" if check.traced else "inconclusive"
    return Card(
        _named(name, check),
        check_summary(check),
        css_class,
        next_steps.after_check(check),
        100.0 if check.problems else 0.0,
        bars=check_bars(check),
        starts_with_name=True,
    )


def _named(name: str, record: JobRecord) -> str:
    if not record.job:
        return name
    words = record.job[record.job.index("--") + 1 :] if "--" in record.job else record.job
    return f"{' '.join(words[1:] if words[0] == '--config' else words)}; {name}"


def _without(summary: Summary, *labels: str) -> Summary:
    """For rows that the card shows in another form."""
    return replace(summary, rows=[row for row in summary.rows if row[0] not in labels])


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
