"""How gate and compare deliver a verdict."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Sequence

from ipubench.analysis.records import Comparison, SelfTest
from ipubench.cli import arguments as shared
from ipubench.cli.progress import say
from ipubench.errors import Exit
from ipubench.measure.records import write_whole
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
    shared.add_output(parser)
    shared.add_output(parser, "--junit", "JUnit XML")
    shared.add_output(parser, "--markdown", "Markdown for a pull request")


def check_outputs(arguments: argparse.Namespace, inputs: Sequence[Path]) -> None:
    shared.check_apart(inputs, arguments.output, arguments.junit, arguments.markdown)


def deliver(arguments: argparse.Namespace, found: Comparison | SelfTest) -> int:
    section = findings.of_self_test(found) if isinstance(found, SelfTest) else findings.of_comparison(found)
    say(summary_lines(section))
    if arguments.output:
        write_whole(arguments.output, found.to_json())
    if arguments.junit:
        write_whole(arguments.junit, ci.junit(arguments.command, found.verdict, section))
    if arguments.markdown:
        write_whole(arguments.markdown, ci.markdown(section))
    return _EXITS[found.verdict]
