"""What gate, diagnose and tune share: they start their own runs, within a time budget."""

from __future__ import annotations

import argparse
import contextlib
import shlex
import time
from typing import Callable, Iterator

from ipubench.cli import arguments as shared
from ipubench.cli import scripts
from ipubench.cli.progress import progress
from ipubench.cli.signals import termination_as_interrupt
from ipubench.config import find_config
from ipubench.errors import InputError
from ipubench.jobs.config.job import ConfigJob
from ipubench.jobs.script.job import ScriptJob
from ipubench.launch.rank import find_rank


def add_arguments(parser: argparse.ArgumentParser, seconds: int) -> None:
    shared.add_config(parser)
    parser.add_argument(
        "--max-seconds",
        type=shared.positive,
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


def job_from(arguments: argparse.Namespace) -> ConfigJob | ScriptJob:
    return scripts.job_from(arguments) if arguments.script else config_job(arguments)


def config_job(arguments: argparse.Namespace) -> ConfigJob:
    scripts.refuse_script_flags(arguments)
    if launcher := find_rank().launcher:
        raise InputError(
            f"{arguments.command} starts its own runs, so it cannot run under {launcher}; "
            f"give it --launcher '{launcher} ...' or --instances N"
        )
    return ConfigJob(
        "run",
        file=find_config(arguments.config).absolute(),
        overrides=arguments.overrides,
        instances=arguments.instances,
        launcher=arguments.launcher,
        races_loaders=getattr(arguments, "race", False),
    )


@contextlib.contextmanager
def budget(arguments: argparse.Namespace) -> Iterator[tuple[float, Callable[[str], None]]]:
    """The deadline, and a function that prints a line of progress."""
    start = time.monotonic()
    with termination_as_interrupt(), progress(keep_lines=True) as advance:
        yield (
            start + arguments.max_seconds,
            lambda line: advance((time.monotonic() - start) / arguments.max_seconds, line),
        )
