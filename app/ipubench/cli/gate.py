"""Say whether a revision trains more slowly than another, even on a noisy machine."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace

from ipubench.analysis.gate.run import gate_revisions, self_test
from ipubench.analysis.records import Comparison, SelfTest
from ipubench.cli import arguments as shared
from ipubench.cli import trials, verdicts
from ipubench.config import config_files
from ipubench.errors import InputError
from ipubench.trials.client import TrialSpec

_SIDES = ("base", "candidate")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    parser.add_argument(
        "--base",
        metavar="REV",
        help="the revision to compare with; --base.section.key VALUE overrides it alone",
    )
    what.add_argument(
        "--candidate",
        metavar="REV",
        help="the revision to judge (default: the working tree); --candidate.section.key VALUE overrides it alone",
    )
    what.add_argument(
        "--self-test", action="store_true", help="find out whether this machine can gate at all"
    )
    trials.add_arguments(parser, 180)
    parser.add_argument(
        "--cores", type=shared.count, metavar="N", help="pin both sides to the same N cores (default: all)"
    )
    verdicts.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if not (arguments.base or arguments.self_test):
        raise InputError("gate needs --base REV, such as --base HEAD, or --self-test")
    if arguments.self_test and any(key.startswith("base.") for key in arguments.overrides):
        raise InputError("--self-test runs the same settings on both sides, so it takes no --base.KEY")
    # OpenMP threads spin while they wait for each other, which beside a busy neighbour can cost ten times
    # the step. Spinning less costs both sides a few per cent.
    variables = {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "1000")}
    spec = replace(trials.spec_from(arguments), cores=_cores(arguments.cores), variables=variables)
    verdicts.check_outputs(arguments, config_files(spec.config))
    base, candidate = (_side(spec, name) for name in _SIDES)
    with trials.budget(arguments) as (deadline, log):
        found: Comparison | SelfTest
        if arguments.self_test:
            found = self_test(candidate, arguments.threshold, deadline, log)
        else:
            revisions = arguments.base, arguments.candidate
            found = gate_revisions(base, candidate, revisions, arguments.threshold, deadline, log)
    return verdicts.deliver(arguments, found)


def _side(spec: TrialSpec, name: str) -> TrialSpec:
    both = {key: value for key, value in spec.overrides.items() if key.partition(".")[0] not in _SIDES}
    own = {
        key.partition(".")[2]: value for key, value in spec.overrides.items() if key.startswith(f"{name}.")
    }
    return replace(spec, name=name, overrides={**both, **own})


def _cores(count: int | None) -> list[int]:
    if count is None:
        return []
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if count > len(allowed):
        raise InputError(f"--cores is {count}, but only {len(allowed)} can be pinned to here")
    # The first core tends to serve the interrupts.
    return allowed[-count:]
