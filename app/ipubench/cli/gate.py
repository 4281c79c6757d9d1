"""Say whether a revision trains more slowly than another, even on a noisy machine."""

from __future__ import annotations

import argparse
import os
import shutil

from ipubench.analysis.gate.run import GateOptions, gate_revisions, self_test
from ipubench.analysis.records import Comparison, SelfTest
from ipubench.cli import sides, trials, verdicts
from ipubench.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    parser.add_argument(
        "--base",
        metavar="REV",
        help="the revision to compare with, or `main...` for the merge base with main; "
        "--base.section.key VALUE overrides a key on this side alone",
    )
    what.add_argument(
        "--candidate",
        metavar="REV",
        help="the revision to judge (default: the working tree); "
        "--candidate.section.key VALUE overrides a key on this side alone",
    )
    what.add_argument(
        "--self-test", action="store_true", help="find out whether this machine can gate at all"
    )
    for side in sides.SIDES:
        parser.add_argument(
            f"--{side}-python",
            type=_python,
            metavar="PYTHON",
            help=f"run the {side} with this interpreter, to compare environments (default: this one)",
        )
    sides.add_arguments(parser, 180)
    parser.add_argument(
        "--no-explain", action="store_true", help="do not profile the two sides after a regression"
    )
    verdicts.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    other_python = arguments.base_python or arguments.candidate_python
    if not (arguments.base or arguments.self_test or other_python):
        raise InputError("gate needs --base REV, such as --base HEAD; or --base-python, or --self-test")
    if arguments.self_test and other_python:
        raise InputError(
            "--self-test runs both sides in this environment; start it with the other Python instead"
        )
    if arguments.self_test and any(key.startswith("base.") for key in arguments.overrides):
        raise InputError("--self-test runs the same settings on both sides, so it takes no --base.KEY")
    if arguments.self_test and arguments.script:
        raise InputError("--self-test plants its slowdown in a config's job, so it takes no script")
    base, candidate = sides.jobs_from(arguments)
    verdicts.check_outputs(arguments, base.input_files())
    with trials.budget(arguments) as (deadline, log):
        record: Comparison | SelfTest
        if arguments.self_test:
            record = self_test(candidate, GateOptions(arguments.threshold, deadline, log))
        else:
            explain, limits = not arguments.no_explain, verdicts.limits(arguments)
            options = GateOptions(arguments.threshold, deadline, log, explain, limits)
            record = gate_revisions((base, candidate), arguments.base, arguments.candidate, options)
    return verdicts.deliver(arguments, record)


def _python(name: str) -> str:
    path = shutil.which(os.path.expanduser(name))
    if not path:
        raise argparse.ArgumentTypeError(f"{name!r} is not a program; name an environment's bin/python")
    # Not resolved: a virtual environment's python is a link to another environment's.
    return os.path.abspath(path)
