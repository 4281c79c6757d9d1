"""Plain text for terminals and logs."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from ipubench.report.figures import brief_keys, instance_table, printable, profile_table, result_rows
from ipubench.report.findings import Summary
from ipubench.results.formatting import number
from ipubench.results.result import Result


def columns(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    table = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table)]
    for row in table:
        yield ("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths))).rstrip()


def note_lines(notes: Sequence[str], no_effect: Sequence[str] = ()) -> Iterator[str]:
    yield from (f"note: {note}" for note in notes)
    if no_effect:
        yield f"no effect on this run: {brief_keys(no_effect)}"


def result_lines(result: Result) -> Iterator[str]:
    # Graphcore's benchmark runner averages every match of this line's form, so only this line may have that form.
    yield f"throughput: {number(result.samples_per_sec)} samples/sec"
    yield from columns(result_rows(result))
    if len(result.instances) > 1:
        yield from columns(instance_table(result))
    if result.profile:
        yield from columns(profile_table(result.profile))


def summary_lines(summary: Summary) -> Iterator[str]:
    yield summary.headline
    for table in (summary.rows, *summary.tables):
        yield from columns(table)
    yield from note_lines(summary.notes)
