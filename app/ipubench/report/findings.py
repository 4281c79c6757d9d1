"""Describe the records of gate, compare, diagnose and tune, as summaries that each output format lays out."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

from ipubench.analysis.records import Bisection, Comparison, SelfTest, Side, TrialRow, Tuning
from ipubench.config import as_text
from ipubench.report.figures import cost_name, milliseconds, phase_times
from ipubench.results.diagnosis import Coverage, Diagnosis
from ipubench.results.formatting import counted, in_ms, mebibytes, number

Table = Sequence[Sequence[str]]

_MOST_PACKAGES = 8
_MOST_CANDIDATES = 12
_PARTS = {"loader": "the loader", "device": "the model", "balanced": "both the loader and the model"}


@dataclass(frozen=True)
class Summary:
    headline: str
    rows: Sequence[tuple[str, str]] = ()
    tables: Sequence[Table] = ()
    """Each starts with its header."""
    notes: Sequence[str] = field(default_factory=list)


def as_flags(settings: Mapping[str, Any]) -> str:
    """Settings as one would paste them into a shell."""
    return " ".join(f"--{key} {shlex.quote(as_text(value))}" for key, value in settings.items())


def change(found: Comparison) -> str:
    if found.change_percent is None:
        return "no change could be measured"
    if not found.interval:
        return f"{found.change_percent:+.1f}% (too few runs for an interval)"
    return (
        f"{found.change_percent:+.1f}% (95% interval {found.interval[0]:+.1f}% to {found.interval[1]:+.1f}%)"
    )


def of_comparison(found: Comparison) -> Summary:
    unlike = found.verdict == "not_comparable"
    rows = [("base", _side(found.base)), ("candidate", _side(found.candidate))]
    if not unlike:
        runs = f"{found.base.runs} pairs of processes, in {found.method}"
        if found.method == "stored results":
            runs = f"{found.base.runs} against {found.candidate.runs} stored runs"
        rows += [("threshold", f"{found.threshold_percent:g}%"), ("evidence", runs)]
    if found.coverage:
        rows.append(("covered", _coverage(found.coverage)))
    if found.micro_batches_per_pass:
        rows.append(("micro-batches a pass", f"{found.micro_batches_per_pass} on both sides"))
    if any(found.matmul_libraries):
        base, candidate = (name or "not recorded" for name in found.matmul_libraries)
        rows.append(
            ("matmul library", f"{base} on both sides" if base == candidate else f"{base} -> {candidate}")
        )
    is_slower = found.verdict == "regression" and "throughput" in (found.failed or ["throughput"])
    if found.detectable_percent is not None and not is_slower:
        rows.append(("sensitivity", f"slowdowns under {found.detectable_percent:.1f}% would go unnoticed"))
    if found.cause:
        slower = (found.change_percent or 0) < 0
        rows.append(("time went to" if slower else "time was saved in", _PARTS[found.cause]))
    rows += [*_memory_rows(found), *_loss_rows(found), *_explained_rows(found)]
    rows += [("differs", line) for line in found.differences]
    rows += [("package", line) for line in found.packages[:_MOST_PACKAGES]]
    if rest := found.packages[_MOST_PACKAGES:]:
        rows.append(("package", f"and {len(rest)} more, which the JSON lists"))
    return Summary(_verdict(found), rows, _explanation_tables(found), found.notes)


def _verdict(found: Comparison) -> str:
    if found.verdict == "not_comparable":
        return "not comparable: the workloads or machines differ"
    others = []
    if "memory" in found.failed:
        where, most = max(found.memory.items(), key=lambda entry: entry[1].change_percent)
        others.append(f"peak {where} memory {most.change_percent:+.1f}%")
    if "loss" in found.failed and found.loss:
        others.append(f"the losses differ by {found.loss.difference_percent:.3g}%")
    return f"{found.verdict}: {', '.join([*others, 'throughput ' * bool(others) + change(found)])}"


def _memory_rows(found: Comparison) -> list[tuple[str, str]]:
    return [
        (
            f"peak {where} memory",
            f"{one.change_percent:+.1f}%, from {mebibytes(one.base_bytes)} to {mebibytes(one.candidate_bytes)} MiB",
        )
        for where, one in found.memory.items()
    ]


def _loss_rows(found: Comparison) -> list[tuple[str, str]]:
    loss = found.loss
    if loss is None:
        return []
    steps = counted(loss.steps, "step")
    if loss.differs:
        return [("loss", f"differs by {loss.difference_percent:.3g}% over {steps}")]
    if loss.same_code_percent:
        return [
            (
                "loss",
                f"within the {loss.same_code_percent:.3g}% by which runs of one side differ, over {steps}",
            )
        ]
    return [("loss", f"the same over {steps}")]


def _explained_rows(found: Comparison) -> list[tuple[str, str]]:
    shares = ", ".join(f"the {kind}s {share:.0f}%" for kind, share in found.explained_percent.items())
    return [("explained", f"of the slowdown, the listed rows account for: {shares}")] if shares else []


def _explanation_tables(found: Comparison | None) -> list[Table]:
    rows = [
        [
            f"{row.change_ms:+,.2f}",
            milliseconds(row.base_ms),
            milliseconds(row.candidate_ms),
            row.kind,
            cost_name(row),
        ]
        for row in (found.explanation if found else ())
    ]
    return [[["ms a step", "base", "candidate", "kind", "name"], *rows]] if rows else []


def of_bisection(found: Bisection) -> Summary:
    names = [found.labels.get(commit, commit) for commit in found.candidates]
    commits = counted(len(names), "commit")
    headline = {
        "found": f"the first slow commit is {names[0] if names else ''}",
        "spread": f"no single commit: the slowdown is spread over {commits}",
        "ambiguous": f"no single commit: the slowdown is in one of {commits}, some of which do not run",
        "no_slowdown": "no slowdown was confirmed between the two revisions",
        "unconfirmed": f"no commit was confirmed; the slowdown is probably among {commits}",
    }[found.outcome]
    rows = [("bad against good", change(found.overall))]
    if found.outcome != "found":
        rows += [("candidate", name) for name in names[:_MOST_CANDIDATES]]
        if rest := names[_MOST_CANDIDATES:]:
            rows.append(("candidate", f"and {len(rest)} more, which the JSON lists"))
    if last := found.confirmation:
        subject = "" if found.outcome == "found" else f", for {last.candidate.label}"
        rows += [("against its parent", change(last) + subject), *_memory_rows(last), *_loss_rows(last)]
        rows += _explained_rows(last)
    steps = [
        [step.base[:7], change(step.comparison) if step.comparison else "does not run", step.label]
        for step in found.steps
    ]
    tables = [*_explanation_tables(found.confirmation), [["against", "change", "commit"], *steps]]
    return Summary(headline, rows, tables, found.notes)


def of_self_test(found: SelfTest) -> Summary:
    rows = [
        ("unchanged code", f"{found.unchanged.verdict}, {change(found.unchanged)}"),
        (f"slowed by {found.planted_percent:g}%", f"{found.planted.verdict}, {change(found.planted)}"),
    ]
    can = "can" if found.can_gate else "cannot"
    notes = list(dict.fromkeys([*found.unchanged.notes, *found.planted.notes]))
    return Summary(
        f"this runner {can} gate at a threshold of {found.unchanged.threshold_percent:g}%", rows, notes=notes
    )


def of_diagnosis(found: Diagnosis) -> Summary:
    def rate(name: str) -> str:
        busy = found.busy_cores.get(name)
        cores = "" if busy is None else f", {busy:.1f} of {found.usable_cores} cores busy"
        return f"{number(found.rates[name])} samples/s{cores}"

    if found.phases:
        rows = [("as it is", rate("train")), ("replaying batches", rate("device"))]
        rows.append(("phases", phase_times(found.phases)))
    else:
        rows = [
            ("loader alone", rate("loader")),
            ("model alone", rate("device")),
            ("together", rate("train")),
        ]
    rows += [
        ("a perfect loader", f"would gain {found.perfect_loader_gain_percent:.0f}%"),
        ("advice", found.advice),
    ]
    rows += [("covered", _coverage(found.coverage))] if found.coverage else []
    rows += [("try next", as_flags(found.try_next))] if found.try_next else []
    race = sorted(found.loaders.items(), key=lambda entry: -entry[1])
    tables = [[["loader", "samples/s"], *([name, number(value)] for name, value in race)]] if race[1:] else []
    return Summary(f"bottleneck: {_PARTS[found.bottleneck]}", rows, tables, found.notes)


def of_tuning(found: Tuning) -> Summary:
    measured = change(found.confirmation) if found.confirmation else ""
    limit = in_ms(found.max_latency_seconds or 0)
    headline = {
        "within_latency": f"the pick's p99 latency is under {limit}, which the starting config's was not",
        "over_latency": f"no setting was shown to have a p99 latency under {limit}",
        "faster": f"faster: {measured}",
        "cheaper": "no gain: the starting config is already as fast as any, but a cheaper one ties with it",
        "unchanged": "no gain: the starting config is already the best",
        "unconfirmed": "no gain could be confirmed",
    }[found.outcome]
    rows = [("settings", as_flags(found.changes))] if found.changes else []
    chosen = next((row for row in found.trials if row.settings == found.changes), None)
    if chosen and chosen.samples_per_sec and chosen.p99 and found.outcome != "over_latency":
        rows.append(("runs at", f"{number(chosen.samples_per_sec)} samples/s, p99 {in_ms(chosen.p99)}"))
    if found.confirmation:
        rows.append(("pick against start", f"{measured}, over {found.confirmation.base.runs} pairs"))
    tables: list[Table] = [[["samples/s", "status", "settings"], *map(trial_cells, found.trials)]]
    if found.scaling:
        scaling = (
            [str(row.instances), number(row.samples_per_sec), f"{row.efficiency:.0%}"]
            for row in found.scaling
        )
        tables.append([["instances", "samples/s", "efficiency"], *scaling])
    return Summary(headline, rows, tables, found.notes)


def _latency(row: TrialRow) -> str:
    if row.p99:
        return f" (p99 {in_ms(row.p99)})"
    median = (row.latency_percentiles or {}).get("p50")
    return f" (p50 {in_ms(median)}, p99 not measured)" if median else ""


def trial_cells(row: TrialRow) -> list[str]:
    what = as_flags(row.settings) or "the starting config"
    why = f": {row.error.splitlines()[0]}" if row.error else ""
    return [
        number(row.samples_per_sec) if row.samples_per_sec else "-",
        row.status,
        what + _latency(row) + why,
    ]


def _coverage(covered: Coverage) -> str:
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
    return (
        f"{side.label}: {number(side.samples_per_sec)} samples/s, {side.loader_wait_fraction:.0%} loader wait"
    )
