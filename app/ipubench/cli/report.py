"""Turn results into one self-contained HTML page."""

from __future__ import annotations

import argparse
from pathlib import Path

from ipubench.cli import outputs
from ipubench.errors import Exit
from ipubench.measure.records import Record, read_records
from ipubench.report.terminal import note_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="+",
        metavar="RESULT",
        help="JSON from train, gate, compare, diagnose or tune; or a folder",
    )
    outputs.add_flag(parser, format=outputs.HTML, default="report.html")


def execute(arguments: argparse.Namespace) -> int:
    from ipubench.report.page import KINDS, page

    records: dict[Path, Record] = {}
    notes = []
    for name in arguments.results:
        found, skipped = read_records(name, *KINDS)
        records.update(found)
        notes += skipped
    outputs.check(records, arguments.output)
    named = [(str(path), record) for path, record in records.items()]
    outputs.publish(note_lines(notes), (arguments.output, lambda: page(named)))
    return Exit.OK
