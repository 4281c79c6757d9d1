"""Describe the records of gate, compare, bisect and diagnose, as summaries that each output format lays out."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from ipubench.analysis.records import Bisection, Comparison, LossChange, SelfTest, Side
from ipubench.config import as_text
from ipubench.report.figures import cost_name, milliseconds
from ipubench.results.diagnosis import Coverage
from ipubench.results.formatting import counted, mebibytes, number

Table = Sequence[Sequence[str]]

_MOST_PACKAGES = 8
_MOST_CANDIDATES = 12
_NOTABLE_GROWTH_BYTES = 50_000
PARTS = {"loader": "the loader", "device": "the model", "balanced": "both the loader and the model"}


@dataclass(frozen=True)
class Summary:
    headline: str
    rows: Sequence[tuple[str, str]] = ()
    tables: Sequence[Table] = ()
    """Each starts with its header."""
    notes: Sequence[str] = ()


def as_flags(settings: Mapping[str, Any]) -> str:
    """Settings as one would paste them into a shell."""
    return " ".join(f"--{key} {shlex.quote(as_text(value))}" for key, value in settings.items())


def change(comparison: Comparison) -> str:
    if comparison.change_percent is None:
        return "no change could be measured"
    return f"{comparison.change_percent:+.1f}% ({_bounds(comparison)})"


def throughput_change(comparison: Comparison) -> str:
    """It is said to have risen or fallen only where the interval, or a verdict, shows that."""
    percent, (low, high) = comparison.change_percent, comparison.interval or (0.0, 0.0)
    if percent is None:
        return change(comparison)
    if low > 0 or high < 0 or _is_slower(comparison):
        return f"throughput {'rose' if percent > 0 else 'fell'} {abs(percent):.1f}% ({_bounds(comparison)})"
    return f"no clear change in throughput, {change(comparison)}"


def _bounds(comparison: Comparison) -> str:
    if not comparison.interval:
        return "too few runs for an interval"
    return "95% interval {:+.1f}% to {:+.1f}%".format(*comparison.interval)


def _is_slower(comparison: Comparison) -> bool:
    """An older record does not say what failed."""
    return comparison.verdict == "regression" and "throughput" in (comparison.failed or ["throughput"])


def comparison_summary(comparison: Comparison) -> Summary:
    is_incomparable = comparison.verdict == "not_comparable"
    rows = [("base", _side(comparison.base)), ("candidate", _side(comparison.candidate))]
    if not is_incomparable:
        runs = f"{comparison.base.runs} pairs of processes, in {comparison.method}"
        if comparison.method == "stored results":
            runs = f"{comparison.base.runs} against {comparison.candidate.runs} stored runs"
        rows += [("threshold", f"{comparison.threshold_percent:g}% of the throughput"), ("evidence", runs)]
    if comparison.coverage:
        rows.append(("covered", coverage_text(comparison.coverage)))
    if comparison.micro_batches_per_pass:
        rows.append(("micro-batches in a pass", f"{comparison.micro_batches_per_pass} on both sides"))
    if any(comparison.matmul_libraries):
        base, candidate = (name or "not recorded" for name in comparison.matmul_libraries)
        rows.append(
            ("matmul library", f"{base} on both sides" if base == candidate else f"{base} -> {candidate}")
        )
    if comparison.interval and comparison.interval[0] < 0 and not _is_slower(comparison):
        rows.append(("ruled out", f"a slowdown of over {-comparison.interval[0]:.1f}%"))
    if comparison.cause:
        slower = (comparison.change_percent or 0) < 0
        rows.append(("time went to" if slower else "time was saved in", PARTS[comparison.cause]))
    rows += [*memory_rows(comparison), *_loss_rows(comparison.loss), *_explained_rows(comparison)]
    rows += [("differs", line) for line in comparison.differences]
    rows += _first_rows("package", comparison.packages, _MOST_PACKAGES)
    return Summary(_verdict(comparison), rows, _explanation_tables(comparison), comparison.notes)


def _first_rows(label: str, values: Sequence[str], limit: int) -> list[tuple[str, str]]:
    more = [f"and {len(values) - limit} more, which the JSON lists"] if len(values) > limit else []
    return [(label, value) for value in [*values[:limit], *more]]


def _verdict(comparison: Comparison) -> str:
    if comparison.verdict == "not_comparable":
        return "not comparable: the workloads or machines differ"
    other_failures = []
    if "memory" in comparison.failed:
        where, largest = max(comparison.memory.items(), key=lambda entry: entry[1].change_percent)
        limit = comparison.memory_threshold_percent
        over = "" if limit is None else f", where the limit is {limit:g}%"
        other_failures.append(f"peak {where} memory rose {largest.change_percent:.1f}%{over}")
    if "loss" in comparison.failed and comparison.loss:
        other_failures.append(f"the losses differ by {comparison.loss.difference_percent:.3g}%")
    throughput = throughput_change(comparison) + _direction(comparison)
    return f"{comparison.verdict}: {'; '.join([*other_failures, throughput])}"


def _direction(comparison: Comparison) -> str:
    """What the interval shows, where the verdict does not say it."""
    low, high = comparison.interval or (0.0, 0.0)
    if low > 0:
        ratio = 1 + (comparison.change_percent or 0) / 100
        return f"; the candidate is faster, at {ratio:.2f} times the base's rate"
    if high >= 0 or "throughput" in comparison.failed or comparison.verdict == "regression":
        return ""
    is_small = low > -comparison.threshold_percent
    return f"; the candidate is slower, {'but' if is_small else 'perhaps'} by less than the threshold"


def memory_rows(comparison: Comparison) -> list[tuple[str, str]]:
    rows = []
    for where, peak in comparison.memory.items():
        sizes = f"from {mebibytes(peak.base_bytes)} to {mebibytes(peak.candidate_bytes)} MiB"
        limit = comparison.memory_threshold_percent
        sizes += "" if limit is None else f"; the limit is {limit:+g}%"
        rows.append((f"peak {where} memory", f"{peak.change_percent:+.1f}%, {sizes}"))
        if peak.growth_bytes and max(peak.growth_bytes) > _NOTABLE_GROWTH_BYTES:
            base, candidate = (f"{max(growth, 0) / 1000:,.0f} kB" for growth in peak.growth_bytes)
            rows.append(("it grows by", f"{candidate} a step; the base's by {base}"))
    return rows


def _loss_rows(loss: LossChange | None) -> list[tuple[str, str]]:
    if loss is None:
        return []
    if loss.differs:
        outcome = f"differs by {loss.difference_percent:.3g}%"
    elif loss.same_code_percent:
        outcome = f"within the {loss.same_code_percent:.3g}% by which runs of one side differ,"
    else:
        outcome = "the same"
    return [("loss", f"{outcome} over {counted(loss.steps, 'step')}")]


def _explained_rows(comparison: Comparison) -> list[tuple[str, str]]:
    shares = ", ".join(f"the {kind}s {share:.0f}%" for kind, share in comparison.explained_percent.items())
    return [("explained", f"of the slowdown, the listed rows account for: {shares}")] if shares else []


def _explanation_tables(comparison: Comparison | None) -> list[Table]:
    rows = [
        [
            f"{row.change_ms:+,.2f}",
            milliseconds(row.base_ms),
            milliseconds(row.candidate_ms),
            row.kind,
            cost_name(row),
        ]
        for row in (comparison.explanation if comparison else ())
    ]
    return [[["ms a step", "base", "candidate", "kind", "name"], *rows]] if rows else []


def bisection_summary(bisection: Bisection) -> Summary:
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
        rows += _first_rows("candidate", names, _MOST_CANDIDATES)
    if last := bisection.confirmation:
        subject = "" if bisection.outcome == "found" else f", for {last.candidate.label}"
        rows += [("against its parent", change(last) + subject), *memory_rows(last), *_loss_rows(last.loss)]
        rows += _explained_rows(last)
    steps = [
        [step.base[:7], change(step.comparison) if step.comparison else "does not run", step.label]
        for step in bisection.steps
    ]
    tables = [*_explanation_tables(bisection.confirmation), [["against", "change", "commit"], *steps]]
    return Summary(headline, rows, tables, bisection.notes)


def self_test_summary(self_test: SelfTest) -> Summary:
    rows = [
        ("unchanged code", f"{self_test.unchanged.verdict}, {change(self_test.unchanged)}"),
        (
            f"slowed by {self_test.planted_percent:g}%",
            f"{self_test.planted.verdict}, {change(self_test.planted)}",
        ),
    ]
    can = "can" if self_test.can_gate else "cannot"
    notes = list(dict.fromkeys([*self_test.unchanged.notes, *self_test.planted.notes]))
    return Summary(
        f"this machine {can} gate at a threshold of {self_test.unchanged.threshold_percent:g}%",
        rows,
        notes=notes,
    )


def coverage_text(covered: Coverage) -> str:
    steps = "1 step" if covered.steps == 1 else f"{covered.steps:,} steps"
    configured = f"; the configured run has {covered.configured_steps:,}" if covered.configured_steps else ""
    if covered.epochs is None:
        return f"{steps}, with epochs of unknown length{configured}"
    # Rounded down, so that most of an epoch never reads as a whole one.
    epochs = f"{math.floor(100 * covered.epochs) / 100:,.2f}".rstrip("0").rstrip(".")
    return f"{steps} ({epochs} {'epoch' if epochs == '1' else 'epochs'}){configured}"


def _side(side: Side) -> str:
    if side.samples_per_sec is None:
        return side.label
    wait = "unknown" if side.loader_wait_fraction is None else f"{side.loader_wait_fraction:.0%}"
    return f"{side.label}: {number(side.samples_per_sec)} samples/s, {wait} loader wait"
