"""The output files and exit codes of the commands that give a verdict."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Sequence

from ipubench.analysis.records import Comparison, SelfTest
from ipubench.cli import arguments as shared
from ipubench.cli import outputs
from ipubench.errors import Exit
from ipubench.report import ci, findings
from ipubench.report.terminal import summary_lines

_EXITS = {
    "pass": Exit.OK,
    "regression": Exit.REGRESSION,
    "inconclusive": Exit.INCONCLUSIVE,
    "not_comparable": Exit.NOT_COMPARABLE,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_threshold(parser)
    outputs.add_flag(parser)
    outputs.add_flag(parser, "--junit", outputs.JUNIT)
    outputs.add_flag(parser, "--markdown", outputs.MARKDOWN)


def check_outputs(arguments: argparse.Namespace, inputs: Sequence[Path]) -> None:
    outputs.check(inputs, arguments.output, arguments.junit, arguments.markdown)


def deliver(arguments: argparse.Namespace, found: Comparison | SelfTest) -> int:
    summary = findings.of_self_test(found) if isinstance(found, SelfTest) else findings.of_comparison(found)
    seconds = time.monotonic() - arguments.started
    outputs.publish(
        summary_lines(summary),
        (arguments.output, found.to_json),
        (arguments.junit, lambda: ci.junit(arguments.command, found.verdict, summary, seconds)),
        (arguments.markdown, lambda: ci.markdown(summary)),
    )
    return _EXITS[found.verdict]
