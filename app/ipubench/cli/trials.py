"""What gate, diagnose and tune share: they start their own runs, within a time budget."""

from __future__ import annotations

import argparse
import contextlib
import math
import shlex
import time
from pathlib import Path
from typing import Callable, Iterator, Sequence

from ipubench.cli import arguments as shared
from ipubench.cli import scripts
from ipubench.cli.progress import progress
from ipubench.cli.signals import termination_as_interrupt
from ipubench.config import config_files, find_config
from ipubench.errors import InputError
from ipubench.jobs.trial import TrialSpec
from ipubench.launch.rank import find_rank


def add_arguments(parser: argparse.ArgumentParser, seconds: int) -> None:
    shared.add_config(parser)
    parser.add_argument(
        "--max-seconds",
        type=shared.number_between(0, math.inf),
        default=seconds,
        metavar="S",
        help="time to spend at most (default: %(default)s)",
    )
    shared.add_instances(parser, "give each run N instances on this host")
    parser.add_argument(
        "--launcher",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="start each run under this, such as 'poprun --num-instances 2 --num-replicas 4'",
    )


def spec_from(arguments: argparse.Namespace) -> TrialSpec:
    if arguments.script:
        return scripts.spec_from(arguments)
    scripts.refuse_script_flags(arguments)
    if launcher := find_rank().launcher:
        raise InputError(
            f"{arguments.command} starts its own runs, so it cannot run under {launcher}; "
            f"give it --launcher '{launcher} ...' or --instances N"
        )
    config = find_config(arguments.config).absolute()
    return TrialSpec(
        "run", config, arguments.overrides, instances=arguments.instances, launcher=arguments.launcher
    )


def input_files(spec: TrialSpec) -> Sequence[Path]:
    return config_files(spec.config) if spec.config else ()


@contextlib.contextmanager
def budget(arguments: argparse.Namespace) -> Iterator[tuple[float, Callable[[str], None]]]:
    """The deadline, and a function that prints a line of progress."""
    start = time.monotonic()
    with termination_as_interrupt(), progress(keep_lines=True) as advance:
        yield (
            start + arguments.max_seconds,
            lambda line: advance((time.monotonic() - start) / arguments.max_seconds, line),
        )
