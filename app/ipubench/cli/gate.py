"""Say whether a revision trains more slowly than another, even on a noisy machine."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from dataclasses import replace

from ipubench.analysis.gate.run import GateOptions, gate_revisions, self_test
from ipubench.analysis.records import Comparison, SelfTest
from ipubench.cli import arguments as shared
from ipubench.cli import trials, verdicts
from ipubench.config import config_files
from ipubench.errors import InputError
from ipubench.trials.trial import TrialSpec

_SIDES = ("base", "candidate")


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
    for side in _SIDES:
        parser.add_argument(
            f"--{side}-python",
            type=_python,
            metavar="PYTHON",
            help=f"run the {side} with this interpreter, to compare environments (default: this one)",
        )
    trials.add_arguments(parser, 180)
    parser.add_argument(
        "--cores", type=shared.count, metavar="N", help="pin both sides to the same N cores (default: all)"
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
    # OpenMP threads spin while they wait for each other, which beside a busy neighbour can cost ten times
    # the step. Spinning less costs both sides a few per cent.
    variables = {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "1000")}
    spec = replace(trials.spec_from(arguments), cores=_cores(arguments.cores), variables=variables)
    verdicts.check_outputs(arguments, config_files(spec.config))
    base, candidate = (_side(spec, name, getattr(arguments, f"{name}_python")) for name in _SIDES)
    with trials.budget(arguments) as (deadline, log):
        found: Comparison | SelfTest
        options = GateOptions(arguments.threshold, deadline, log)
        if arguments.self_test:
            found = self_test(candidate, options)
        else:
            found = gate_revisions((base, candidate), arguments.base, arguments.candidate, options)
    return verdicts.deliver(arguments, found)


def _side(spec: TrialSpec, name: str, python: str | None) -> TrialSpec:
    both = {key: value for key, value in spec.overrides.items() if key.partition(".")[0] not in _SIDES}
    own = {
        key.partition(".")[2]: value for key, value in spec.overrides.items() if key.startswith(f"{name}.")
    }
    return replace(spec, name=name, overrides={**both, **own}, python=python or sys.executable)


def _python(name: str) -> str:
    found = shutil.which(os.path.expanduser(name))
    if not found:
        raise argparse.ArgumentTypeError(f"{name!r} is not a program; name an environment's bin/python")
    # Not resolved: a virtual environment's python is a link to another environment's.
    return os.path.abspath(found)


def _cores(count: int | None) -> list[int]:
    if count is None:
        return []
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if count > len(allowed):
        raise InputError(f"--cores is {count}, but only {len(allowed)} can be pinned to here")
    # The first core tends to serve the interrupts.
    return allowed[-count:]
