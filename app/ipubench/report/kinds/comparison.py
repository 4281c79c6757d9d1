"""The comparison that `gate` and `compare` make, which other records also hold."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ipubench.analysis.records import Comparison, LossChange, RunChange, Side
from ipubench.host.memory import size
from ipubench.report import charts
from ipubench.report.bars import Bar, Bars
from ipubench.report.card import Card, NextStep, named
from ipubench.report.charts import Chart
from ipubench.report.commands import command
from ipubench.report.figures import PARTS, cost_name, coverage_text, milliseconds
from ipubench.report.summary import Summary, Table, first_rows
from ipubench.results.formatting import counted, duration, mebibytes, number
from ipubench.results.whole_run import PART_NAMES

RECORD = Comparison
_MOST_PACKAGES = 8
_NOTABLE_GROWTH_BYTES = 50_000
_SCOPES = {"run": "over the whole run", "epoch": "over an epoch", "cycle": "with validation and saving"}


def summary(comparison: Comparison) -> Summary:
    is_incomparable = comparison.verdict == "not_comparable"
    rows = [("base", _side(comparison.base)), ("candidate", _side(comparison.candidate))]
    if not is_incomparable:
        runs = f"{counted(comparison.base.runs, 'pair')} of processes, in {comparison.method}"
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
    if comparison.failed and not _is_slower(comparison):
        rows.append(("throughput alone", comparison.throughput_verdict or "no regression"))
    elif comparison.interval and comparison.interval[0] < 0 and not _is_slower(comparison):
        rows.append(("ruled out", f"a slowdown of over {-comparison.interval[0]:.1f}%"))
    if comparison.cause:
        slower = (comparison.change_percent or 0) < 0
        part = PARTS.get(comparison.cause, "the rest of the loop, outside the loader and the model")
        rows.append(("time went to" if slower else "time was saved in", part))
    rows += [
        *run_rows(comparison),
        *memory_rows(comparison),
        *loss_rows(comparison.loss),
        *explained_rows(comparison),
    ]
    rows += [("differs", line) for line in comparison.differences]
    rows += first_rows("package", comparison.packages, _MOST_PACKAGES)
    return Summary(_verdict(comparison), rows, explanation_tables(comparison), comparison.notes)


def card(name: str, comparison: Comparison) -> Card:
    """The explanation is drawn, in place of its table."""
    shown = summary(comparison)
    shown = replace(shown, tables=[], notes=[note for note in shown.notes if note != comparison.reason])
    stake, lead, bars = -min(comparison.change_percent or 0, 0), explanation_bars(comparison), []
    if "memory" in comparison.failed:
        growth = max(peak.change_percent for peak in comparison.memory.values())
        # Twice the memory counts as much as half the rate.
        stake, lead, bars = max(stake, 100 * growth / (100 + growth)), _memory_bars(comparison), [lead]
    plots = pair_charts(comparison) if _is_slower(comparison) or not comparison.failed else []
    return Card(
        named(name, comparison), shown, comparison.verdict, _next_step(comparison), stake, lead, bars, plots
    )


def _next_step(comparison: Comparison) -> NextStep:
    job, sides = comparison.job, comparison.gate_arguments
    if comparison.verdict == "pass":
        return NextStep("There is nothing to do.")
    if comparison.verdict == "not_comparable":
        return NextStep("Measure both sides on one machine and with one workload, or use `ipubench gate`.")
    if comparison.verdict == "inconclusive":
        text, seconds = (
            comparison.reason or "Measure for longer, or store more runs.",
            comparison.seconds_needed,
        )
        if not (seconds and job and sides):
            return NextStep(text)
        return NextStep(text, command("gate", *sides, "--max-seconds", f"{seconds:.0f}", *job))
    text = "Look at what the candidate changed."
    if comparison.memory_growth:
        text = f"Look at {comparison.memory_growth[0].where}."
    elif "memory" in comparison.failed:
        text = "Look for what the candidate keeps that the base does not, such as a list of tensors."
    elif (run := comparison.whole_run) and run.part and run.part != "steps":
        text = f"Look at {next(iter(_slowed_functions(run)), f'its {PART_NAMES[run.part]}')}."
    elif rows := [row for row in comparison.explanation if row.change_ms > 0]:
        first = next((row for row in rows if row.kind == "function"), rows[0])
        if "device" in comparison.memory:  # a slower kernel lengthens whichever line next waits for the GPU
            operators = (
                row for row in rows if row.kind == "operator" and row.change_ms > first.change_ms / 4
            )
            first = next(operators, first)
        text = f"Begin with {cost_name(first)}, which takes {first.change_ms:,.1f} ms more in each step."
    if job is not None and comparison.commits and comparison.failed == ["throughput"]:
        good, bad = (commit[:12] for commit in comparison.commits)
        threshold = f"{comparison.threshold_percent:g}"
        search = command("bisect", "--good", good, "--bad", bad, "--threshold", threshold, *job)
        return NextStep(f"{text} If several commits lie between the sides, this finds the slow one.", search)
    return NextStep(text)


def change(comparison: Comparison) -> str:
    if comparison.change_percent is None:
        return "no change could be measured"
    return f"{round(comparison.change_percent, 1) + 0:+.1f}% ({_bounds(comparison)})"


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
        return "the runs were too few or too noisy for an interval"
    return "95% interval {:+.1f}% to {:+.1f}%".format(*comparison.interval)


def _is_slower(comparison: Comparison) -> bool:
    return "throughput" in comparison.failed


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
    run = comparison.whole_run
    scope = f" {_SCOPES[run.scope]}" if run and run.is_headline else ""
    slowed = f"; {PART_NAMES[run.part]} slowed" if run and run.part and run.part != "steps" else ""
    throughput = throughput_change(comparison) + scope + slowed + _direction(comparison)
    return f"{comparison.verdict}: {'; '.join([*other_failures, throughput])}"


def _direction(comparison: Comparison) -> str:
    """What the interval shows, where the verdict does not say it."""
    low, high = comparison.interval or (0.0, 0.0)
    if low > 0:
        ratio = 1 + (comparison.change_percent or 0) / 100
        return f"; the candidate is faster, at {ratio:.2f} times the base's rate"
    if high >= 0 or comparison.verdict == "regression":
        return ""
    if high < -comparison.threshold_percent:
        return "; that is past the threshold, but a regression needs more certainty than 95%"
    is_small = low > -comparison.threshold_percent
    return f"; the candidate is slower, {'but' if is_small else 'perhaps'} by less than the threshold"


def _side(side: Side) -> str:
    if side.samples_per_sec is None:
        return side.label
    wait = "unknown" if side.loader_wait_fraction is None else f"{side.loader_wait_fraction:.0%}"
    return f"{side.label}: {number(side.samples_per_sec)} samples/s, {wait} loader wait"


def run_rows(comparison: Comparison) -> list[tuple[str, str]]:
    rows, run = [], comparison.whole_run
    if run and run.is_headline and run.steps_change_percent is not None:
        rows.append(("the steps alone", f"{run.steps_change_percent:+.1f}%"))
    elif run:
        rows.append((_SCOPES[run.scope], f"{run.change_percent:+.1f}% in throughput"))
    for part in ("validation", "checkpoint", "other") if run else ():
        assert run
        steps = run.base.cycle_steps or run.candidate.cycle_steps or 1
        before, after = (steps * side.per_step.get(part, 0.0) for side in (run.base, run.candidate))
        if part == run.part or (part != "other" and (before or after)):
            every = "an epoch" if run.base.steps_per_epoch else f"in {counted(steps, 'step')}"
            rows.append((PART_NAMES[part], f"from {duration(before)} to {duration(after)} {every}"))
    if comparison.start_up_seconds:
        judged = "" if run and run.scope == "run" else "; not judged, since the run's length is unknown"
        rows.append(
            ("start-up", "from {} to {}{}".format(*map(duration, comparison.start_up_seconds), judged))
        )
    return rows + [("it grew in", where) for where in _slowed_functions(run)[:1]]


def _slowed_functions(run: RunChange | None) -> list[str]:
    """Those of the part that slowed which hold much of its growth. A function's line may have moved."""
    if not (run and run.part):
        return []
    before, after = (
        {
            (each.where.rpartition(":")[0], each.in_torch): each
            for each in side.functions
            if each.part == run.part
        }
        for side in (run.base, run.candidate)
    )
    growth = {
        each.where: each.seconds - (before[key].seconds if key in before else 0)
        for key, each in after.items()
    }
    return sorted(
        (where for where, seconds in growth.items() if seconds > 0), key=lambda where: -growth[where]
    )


def memory_rows(comparison: Comparison) -> list[tuple[str, str]]:
    rows = []
    for where, peak in comparison.memory.items():
        sizes = f"from {mebibytes(peak.base_bytes)} to {mebibytes(peak.candidate_bytes)} MiB"
        limit = comparison.memory_threshold_percent
        sizes += "" if limit is None else f"; the limit is {limit:+g}%"
        rows.append((f"peak {where} memory", f"{peak.change_percent:+.1f}%, {sizes}"))
        # Any job's peak rises in its first steps, so only growth well beyond the base's suggests a leak.
        if (
            peak.growth_bytes
            and peak.growth_bytes[1] > 2 * max(peak.growth_bytes[0], 0) + _NOTABLE_GROWTH_BYTES
        ):
            base, candidate = (f"{max(growth, 0) / 1000:,.0f} kB" for growth in peak.growth_bytes)
            rows.append(("it grows by", f"{candidate} a step; the base's by {base}"))
    return rows + [
        ("it grew at", f"{row.where}, by {size(row.bytes)}: {row.what}") for row in comparison.memory_growth
    ]


def loss_rows(loss: LossChange | None) -> list[tuple[str, str]]:
    if loss is None:
        return []
    if loss.differs:
        outcome = f"differs by {loss.difference_percent:.3g}%"
    elif loss.same_code_percent:
        outcome = f"within the {loss.same_code_percent:.3g}% by which runs of one side differ,"
    else:
        outcome = "the same"
    return [("loss", f"{outcome} over {counted(loss.steps, 'step')}")]


def explained_rows(comparison: Comparison) -> list[tuple[str, str]]:
    shares = ", ".join(f"the {kind}s {share:.0f}%" for kind, share in comparison.explained_percent.items())
    return [("explained", f"of the slowdown, the listed rows account for: {shares}")] if shares else []


def explanation_tables(comparison: Comparison | None) -> list[Table]:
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


def explanation_bars(comparison: Comparison | None) -> Bars:
    """Each row has a bar of its own, because a module's time is also a phase's and an operator's."""
    bars = [
        Bar(
            cost_name(row),
            row.change_ms,
            f"{row.change_ms:+,.2f} ms",
            "worse" if row.change_ms > 0 else "better",
            f"{row.kind}, {milliseconds(row.base_ms)} to {milliseconds(row.candidate_ms)} ms",
        )
        for row in (comparison.explanation if comparison else ())
    ]
    return Bars("What changed in a step (the kinds overlap)", bars)


def _memory_bars(comparison: Comparison) -> Bars:
    bars, limit = [], comparison.memory_threshold_percent
    for where, peak in comparison.memory.items():
        is_over = limit is None or peak.change_percent > limit
        sizes = [("base", peak.base_bytes, "", "")]
        if limit is not None:
            sizes.append(("limit", round(peak.base_bytes * (1 + limit / 100)), "scale", f", {limit:+g}%"))
        sizes.append(
            ("candidate", peak.candidate_bytes, "worse" if is_over else "", f", {peak.change_percent:+.1f}%")
        )
        bars += [
            Bar(name, size, f"{mebibytes(size)} MiB", css, where + more) for name, size, css, more in sizes
        ]
    return Bars("Peak memory", bars)


def pair_charts(
    comparison: Comparison | None, title: str = "Candidate against base", seeks_gain: bool = False
) -> list[Chart]:
    """One chart, or none if there are no pairs."""
    if not (comparison and comparison.pair_changes_percent):
        return []
    changes, steps = comparison.pair_changes_percent, comparison.pair_steps

    def points(name: str, is_long: bool, **marker: Any) -> dict[str, Any]:
        chosen = [at for at in range(len(changes)) if (at in comparison.long_pairs) == is_long]
        texts = [
            (f"pair {at + 1}: {changes[at]:+.1f}%", *(counted(count, "step") for count in steps[at : at + 1]))
            for at in chosen
        ]
        return charts.trace(
            name, [at + 1 for at in chosen], [changes[at] for at in chosen], texts, marker=marker
        )

    ends = [0.5, len(changes) + 0.5]
    threshold = [comparison.threshold_percent * (1 if seeks_gain else -1)] * 2
    traces = [
        points("short pair" if comparison.long_pairs else "pair", False, color=charts.BLUE, size=8),
        points("long pair", True, color=charts.ORANGE, size=13, symbol="diamond"),
        charts.trace(
            "threshold", ends, threshold, (), mode="lines", line={"color": charts.RED, "dash": "dash"}
        ),
    ]
    figure = charts.figure(traces, "pair of processes", "change in rate, %")
    figure["layout"]["xaxis"].update(range=ends, dtick=max(len(changes) // 8, 1))
    figure["layout"]["yaxis"]["rangemode"] = "tozero"
    if not comparison.interval:
        return [Chart(title, figure)]
    figure["layout"]["shapes"] = [charts.band("y", *comparison.interval, charts.BLUE)]
    return [Chart(title, figure, note="The band is the 95% interval.")]
