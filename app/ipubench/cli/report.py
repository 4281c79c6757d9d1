"""Turn results into one self-contained HTML page."""

from __future__ import annotations

import argparse

from ipubench.cli import arguments as shared
from ipubench.cli.progress import say
from ipubench.errors import Exit
from ipubench.measure.records import read_records, write_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="+",
        metavar="RESULT",
        help="JSON from train, gate, compare, diagnose or tune; or a folder",
    )
    shared.add_output(parser, what="the page", default="report.html")
    parser.set_defaults(output="report.html")


def execute(arguments: argparse.Namespace) -> int:
    from ipubench.report.page import KINDS, page

    records = {path: one for name in arguments.results for path, one in read_records(name, *KINDS).items()}
    shared.check_apart(list(records), arguments.output)
    write_whole(arguments.output, page([(str(path), record) for path, record in records.items()]))
    say([f"wrote {arguments.output}"])
    return Exit.OK
