"""Judge stored results against a baseline, on a dedicated machine."""

from __future__ import annotations

import argparse

from ipubench.analysis.compare import compare
from ipubench.cli import arguments as shared
from ipubench.cli import verdicts
from ipubench.measure.records import read_records
from ipubench.measure.result import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("baseline", "current"):
        parser.add_argument(
            name, metavar=name.upper(), help="a result, a folder of results, or a quoted pattern"
        )
    parser.add_argument(
        "--noise",
        type=shared.number_between(0, 100),
        default=1.5,
        metavar="PERCENT",
        help="the deviation between runs to assume when there are under four in all (default: %(default)s)",
    )
    verdicts.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    labels = arguments.baseline, arguments.current
    sides = [read_records(label, Result) for label in labels]
    verdicts.check_outputs(arguments, [*sides[0], *sides[1]])
    baseline, current = (list(side.values()) for side in sides)
    return verdicts.deliver(
        arguments, compare(labels, baseline, current, arguments.threshold, arguments.noise)
    )
