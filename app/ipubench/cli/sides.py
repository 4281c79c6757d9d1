"""What gate and bisect share: the arguments that describe the job on both sides."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace

from ipubench.analysis.gate.script_side import script_python, with_python
from ipubench.cli import arguments as shared
from ipubench.cli import scripts, trials
from ipubench.errors import InputError
from ipubench.jobs.trial import TrialSpec

SIDES = ("base", "candidate")


def add_arguments(parser: argparse.ArgumentParser, seconds: int) -> None:
    trials.add_arguments(parser, seconds)
    parser.add_argument(
        "--cores", type=shared.count, metavar="N", help="pin both sides to the same N cores (default: all)"
    )
    scripts.add_arguments(
        parser, "the weight updates that a verdict should cover (default: whole epochs, about 600 steps)"
    )


def specs_from(arguments: argparse.Namespace) -> tuple[TrialSpec, TrialSpec]:
    # OpenMP threads spin while they wait for each other, which beside a busy neighbour can cost ten times
    # the step. Spinning less costs both sides a few per cent.
    variables = {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "1000")}
    spec = replace(trials.spec_from(arguments), cores=_cores(arguments.cores), variables=variables)
    base, candidate = (_side(spec, name, getattr(arguments, f"{name}_python", None)) for name in SIDES)
    return base, candidate


def _side(spec: TrialSpec, name: str, python: str | None) -> TrialSpec:
    if spec.script:
        spec = replace(spec, name=name, python=script_python(spec.script.command))
        return with_python(spec, python) if python else spec
    both = {key: value for key, value in spec.overrides.items() if key.partition(".")[0] not in SIDES}
    own = {
        key.partition(".")[2]: value for key, value in spec.overrides.items() if key.startswith(f"{name}.")
    }
    return replace(spec, name=name, overrides={**both, **own}, python=python or spec.python)


def _cores(count: int | None) -> list[int]:
    if count is None:
        return []
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if count > len(allowed):
        raise InputError(f"--cores is {count}, but only {len(allowed)} can be pinned to here")
    # The first core tends to serve the interrupts.
    return allowed[-count:]
