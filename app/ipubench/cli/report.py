"""Turn results into one self-contained HTML page."""

from __future__ import annotations

import argparse

from ipubench.analysis.compare import result_files
from ipubench.cli import arguments as shared
from ipubench.cli.progress import say
from ipubench.errors import Exit
from ipubench.measure.records import read_record, write_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="+",
        metavar="RESULT",
        help="JSON from train, gate, compare, diagnose or tune; or a folder",
    )
    shared.add_output(parser, what="the page (default: report.html)")
    parser.set_defaults(output="report.html")


def execute(arguments: argparse.Namespace) -> int:
    from ipubench.report.page import KINDS, page

    files = [path for name in arguments.results for path in result_files(name)]
    shared.check_apart(files, arguments.output)
    write_whole(arguments.output, page([(str(path), read_record(path, *KINDS)) for path in files]))
    say([f"wrote {arguments.output}"])
    return Exit.OK
