"""Describe what `tune` found for a script."""

from __future__ import annotations

import math
from typing import Any, Mapping

from ipubench.analysis.records import Comparison, Gain, TrialRow, Tuning
from ipubench.analysis.tune.script.match import SMALLEST_GAIN
from ipubench.analysis.verdict import percent
from ipubench.report.findings import Summary, Table, change, memory_rows
from ipubench.report.next_steps import apply_command, filled_command
from ipubench.results.formatting import counted, duration, mebibytes, number

_EFFECTS = {
    "identical": "identical losses",
    "rounding": "losses equal to rounding",
    "random order": "another random order",
    "lower precision": "lower precision",
}


def script_summary(tuning: Tuning) -> Summary:
    rows = [("script", tuning.command or "")]
    if tuning.patch:
        rows.append(("patch", settings_text(tuning.changes)))
        if tuning.patch_file:
            rows.append(("apply it", apply_command(tuning.patch_file)))
    elif tuning.changes:
        rows.append(("run", filled_command(tuning)))
    if measured := tuning.confirmation:
        pairs = counted(measured.base.runs, "pair")
        rows += [("measured", f"{change(measured)}, over {pairs} of fresh processes"), *memory_rows(measured)]
    for instruction in tuning.instructions:
        gain = (
            f"{instruction.gain_percent:+.0f}% in its trial; not in the patch, because {instruction.reason}"
        )
        rows.append(("also", f"{instruction.text} ({gain})"))
    for lead in tuning.leads:
        most = f"at most {lead.most_speedup:.2f} times as fast" if lead.most_speedup else "most of a step"
        rows.append(("only you can change", f"{lead.what}: {most}, untried. {lead.fix}"))
    notes = list(tuning.notes)
    if any(_needs_permission(row.gain) for row in tuning.trials) and not tuning.trials[0].settings:
        notes.append("Lower precision was faster. --allow-lower-precision lets it into the patch.")
    return Summary(_headline(tuning), rows, [_table(tuning)], notes)


def settings_text(settings: Mapping[str, Any]) -> str:
    """A switch is shown by its name, and what it switches off with `off`."""
    words = {True: "{}", False: "{} off"}
    return ", ".join(
        words[value].format(name) if isinstance(value, bool) else f"{name}={value}"
        for name, value in settings.items()
    )


def tried_text(row: TrialRow) -> str:
    return settings_text(row.tried or row.settings) or "the script as it is"


def script_trial_line(row: TrialRow) -> str:
    rate, gain, tried, remark = _cells(row)
    return f"{rate:>10} samples/s {gain:>7}  {tried}{': ' * bool(remark)}{remark}"


def _headline(tuning: Tuning) -> str:
    measured = tuning.confirmation
    if tuning.outcome == "faster" and measured:
        return _times_as_fast(measured) + (f"; {_EFFECTS[tuning.effect]}" if tuning.effect else "")
    if tuning.outcome == "table":
        return f"{counted(len(tuning.trials), 'job')} side by side; they do different work, so none is picked"
    if tuning.instructions:
        return "no patch was written; what helped has to be changed by hand"
    if tuning.outcome == "unconfirmed":
        return "no gain could be confirmed in the time, so nothing was written; raise --max-seconds"
    if measured:
        return f"no gain of {measured.threshold_percent:g}% or more, so nothing was written"
    return "no gain: nothing that was tried made it faster, so nothing was written"


def _times_as_fast(measured: Comparison) -> str:
    """The interval is rounded outwards."""
    assert measured.change_percent is not None and measured.interval
    low, high = (100 + bound for bound in measured.interval)
    ratio = 1 + measured.change_percent / 100
    return f"{ratio:.2f} times as fast ({math.floor(low) / 100:.2f} to {math.ceil(high) / 100:.2f})"


def _table(tuning: Tuning) -> Table:
    if tuning.outcome != "table":
        return [["samples/s", "gain", "change", "result"], *map(_cells, tuning.trials)]
    return [["samples/s", "tokens/s", "parameters", "peak MiB", "job"], *map(_job_cells, tuning.trials)]


def _job_cells(row: TrialRow) -> list[str]:
    if not (row.work and row.samples_per_sec):
        return [row.status, "-", "-", "-", settings_text(row.settings)]
    work = row.work
    return [
        number(row.samples_per_sec),
        number(row.samples_per_sec * work.tokens_per_sample) if work.tokens_per_sample else "-",
        f"{work.parameters:,}" if work.parameters else "-",
        mebibytes(work.peak_memory_bytes) if work.peak_memory_bytes else "-",
        settings_text(row.settings),
    ]


def _cells(row: TrialRow) -> list[str]:
    rate = number(row.samples_per_sec) if row.samples_per_sec else "-"
    return [rate, f"{row.gain.percent:+.1f}%" if row.gain else "", tried_text(row), _remark(row)]


def _remark(row: TrialRow) -> str:
    gain = row.gain
    if row.error or not gain:
        return f"{row.status}: {row.error.splitlines()[0]}" if row.error else ""
    remarks = ["kept" if gain.is_kept else "not allowed" if _needs_permission(gain) else "not kept"]
    if gain.effect and remarks != ["not kept"]:
        remarks.append(_EFFECTS[gain.effect])
    if gain.one_time_seconds:
        repaid = f", which {counted(gain.steps_to_repay, 'step')} repay" if gain.steps_to_repay else ""
        remarks.append(f"costs {duration(gain.one_time_seconds)} once{repaid}")
    return "; ".join(remarks)


def _needs_permission(gain: Gain | None) -> bool:
    return bool(
        gain
        and gain.effect == "lower precision"
        and gain.percent > percent(SMALLEST_GAIN)
        and not gain.is_kept
    )
