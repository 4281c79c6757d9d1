"""Describe the record of `ipubench check`, for the terminal and the HTML page."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

import yaml

from ipubench.backends.ipu.check.record import Check, Ipu, Stage
from ipubench.host.memory import size
from ipubench.report.bars import Bar, Bars
from ipubench.report.figures import printable
from ipubench.report.findings import Summary, Table
from ipubench.report.terminal import columns, note_lines
from ipubench.results.formatting import counted, significant

_LIMITS = (
    "Memory is a lower bound, without code and temporary tensors. Only a compilation shows that a model fits."
)
_MOST_PROBLEMS = 20


def of_check(found: Check) -> Summary:
    summary = _figures(found)
    problems = [["certain", one.what, one.where, one.fix] for one in found.problems]
    problems += [["unconfirmed", one.what, one.where, one.fix] for one in found.unconfirmed]
    tables = [[["problem", "what", "where", "fix"], *problems]] if problems else []
    if found.proposed_pipeline:
        title = f"cuts for {found.fewest_ipus} IPUs, the fewest" if found.fewest_ipus else "proposed cuts"
        tables.append([[title, "IPU"], *([path, str(ipu)] for path, ipu in found.proposed_pipeline)])
    return replace(summary, tables=[*tables, *summary.tables])


def check_bars(found: Check) -> list[Bars]:
    """Each stage's FLOPs, with those of the slowest IPU marked; and each IPU's memory against its size."""
    slowest = max(found.ipus, key=lambda ipu: ipu.flops).index if found.ipus[1:] else None
    work = [
        Bar(
            f"stage {at}, on IPU {stage.ipu}",
            stage.flops,
            f"{significant(stage.flops / 1e9)} GFLOP",
            "slowest" * (stage.ipu == slowest),
            f"from {stage.start or 'the input'}" + ", slowest IPU" * (stage.ipu == slowest),
        )
        for at, stage in enumerate(found.stages)
    ]
    memory = [
        Bar(
            f"IPU {ipu.index}",
            ipu.memory_bytes,
            size(ipu.memory_bytes),
            "worse" * ipu.cannot_fit,
            _verdict(ipu),
        )
        for ipu in found.ipus
    ]
    scale = [Bar("an IPU holds", found.ipu_bytes, size(found.ipu_bytes), "scale")] if memory else []
    return [Bars("Work on a micro-batch", work), Bars("Least memory needed", memory + scale)]


def check_lines(found: Check) -> Iterator[str]:
    summary = _figures(found)
    yield printable(summary.headline)
    for label, problems in (("certain", found.problems), ("unconfirmed", found.unconfirmed)):
        for problem in problems[:_MOST_PROBLEMS]:
            yield from map(printable, f"  {label}: {problem}".splitlines())
        if len(problems) > _MOST_PROBLEMS:
            yield f"  and {len(problems) - _MOST_PROBLEMS} more; --output writes them all"
    for table in filter(None, (*summary.tables, summary.rows)):
        yield ""
        yield from columns(table)
    if found.proposed_pipeline is not None:
        ipus = 1 + max((ipu for _, ipu in found.proposed_pipeline), default=0)
        options = {**found.proposed_options, "pipeline": [list(cut) for cut in found.proposed_pipeline]}
        yield f"\n# For {counted(ipus, 'IPU')}{', the fewest that are not ruled out' * bool(found.fewest_ipus)}:"
        yield yaml.safe_dump({"ipu_options": options}, default_flow_style=None, sort_keys=False)
    yield from note_lines(summary.notes)


def _figures(found: Check) -> Summary:
    if not found.stages:
        return Summary(_headline(found), notes=found.notes)
    rows = []
    if len(found.stages) > 1:
        busiest = max(found.ipus, key=lambda ipu: ipu.flops)
        own = [str(at) for at, stage in enumerate(found.stages) if stage.ipu == busiest.index]
        if found.balance is not None:
            rows.append(
                ("slowest", f"IPU {busiest.index}, with stage{'s' * (len(own) > 1)} {' and '.join(own)}")
            )
            before = (
                f"; {found.configured_balance:.1%} with the config's cuts" if found.configured_balance else ""
            )
            rows.append(
                ("balance", f"{found.balance:.1%} (the mean IPU's FLOPs over the slowest one's){before}")
            )
        rows.append(("filling the pipeline", f"takes {found.fill_share or 0:.1%} of the time"))
    notes = [*found.notes, _LIMITS]
    count = len(found.ipus)
    if count & (count - 1):
        notes.append(
            f"The SDK rounds {count} IPUs up to {1 << count.bit_length()}, and leaves the others idle."
        )
    return Summary(_headline(found), rows, [_stage_table(found), _ipu_table(found)], notes)


def _headline(found: Check) -> str:
    doubts = f", {len(found.unconfirmed)} unconfirmed" if found.unconfirmed else ""
    if found.problems:
        problems = counted(len(found.problems), "certain problem")
        return f"{found.model} cannot run on IPUs as it is: {problems}{doubts}"
    if not found.traced:
        return f"{found.model} could not be traced, so it is not known whether it can run on IPUs"
    verdict = "probably cannot fit" if any(ipu.cannot_fit for ipu in found.ipus) else "is not ruled out"
    return f"{found.model} {verdict} on {counted(len(found.ipus), 'IPU')}: no certain problem{doubts}"


def _stage_table(found: Check) -> Table:
    total = sum(stage.flops for stage in found.stages)

    def row(at: int, stage: Stage) -> list[str]:
        work = [significant(stage.flops / 1e9), f"{stage.flops / (total or 1):.0%}"]
        return [
            str(at),
            str(stage.ipu),
            stage.start or "the input",
            *work,
            f"{stage.parameters:,}",
            size(stage.memory.total),
        ]

    header = ["stage", "IPU", "starts at", "GFLOP", "share", "parameters", "memory"]
    return [header, *(row(at, stage) for at, stage in enumerate(found.stages))]


def _verdict(ipu: Ipu) -> str:
    return "cannot fit" if ipu.cannot_fit else "not ruled out"


def _ipu_table(found: Check) -> Table:
    def row(ipu: Ipu) -> list[str]:
        parts = (ipu.memory.weights, ipu.memory.accumulators, ipu.memory.optimizer_state, ipu.memory.stash)
        total = f"{size(ipu.memory_bytes)} ({ipu.memory_bytes / found.ipu_bytes:.0%})"
        return [str(ipu.index), *(size(part) if part else "-" for part in parts), total, _verdict(ipu)]

    header = [
        "IPU",
        "weights",
        "accumulators",
        "optimizer",
        "stash",
        "at least",
        f"in {size(found.ipu_bytes)}",
    ]
    return [header, *map(row, found.ipus)]
