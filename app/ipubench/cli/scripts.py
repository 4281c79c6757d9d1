"""The arguments of the commands that take a training script after `--`."""

from __future__ import annotations

import argparse
import shutil

from ipubench.cli import arguments as shared
from ipubench.errors import InputError
from ipubench.jobs.trial import Script, TrialSpec
from ipubench.launch.rank import find_rank

_MOST_STEPS = 1_000_000
_FLAGS = ("steps", "warmup_steps", "samples_per_step", "share")


def add_arguments(parser: argparse.ArgumentParser, steps_help: str) -> argparse._ArgumentGroup:
    parser.usage = "%(prog)s [options] " + (
        "-- COMMAND..." if parser.prog.endswith("watch") else "[-- COMMAND...]"
    )
    group = parser.add_argument_group("for a training script, whose command follows --")
    group.add_argument("--steps", type=shared.whole_number(1, _MOST_STEPS), metavar="N", help=steps_help)
    group.add_argument(
        "--warmup-steps",
        type=shared.whole_number(0, _MOST_STEPS),
        metavar="N",
        help="the weight updates before those (default: 5, plus the batches that its loader prefetches)",
    )
    group.add_argument(
        "--samples-per-step",
        type=shared.whole_number(1, 10**12),
        metavar="N",
        help="the samples behind one weight update in each rank, where ipubench cannot count them",
    )
    return group


def refuse_script_flags(arguments: argparse.Namespace) -> None:
    for name in _FLAGS:
        if getattr(arguments, name, None) is not None:
            key = f"; for a config, set --benchmark.{name}" if name in _FLAGS[:2] else ""
            raise InputError(f"--{name.replace('_', '-')} is for a script, whose command follows --{key}")


def spec_from(arguments: argparse.Namespace) -> TrialSpec:
    if launcher := find_rank().launcher:
        raise InputError(
            f"ipubench starts the script itself, so put {launcher} after --, in the script's command"
        )
    for name, default in (
        ("config", shared.DEFAULT_CONFIG),
        ("instances", 1),
        ("launcher", []),
        ("race", False),
    ):
        if getattr(arguments, name, default) != default:
            raise InputError(f"--{name} is for a config, and cannot be given with a script's command")
    if arguments.overrides:
        raise InputError(
            f"--{next(iter(arguments.overrides))} is a config key; put the script's own flags after --"
        )
    program = arguments.script[0]
    if not shutil.which(program):
        hint = f"; did you mean `-- python {program}`?" if program.endswith(".py") else ""
        raise InputError(f"cannot start {program}: no such program{hint}")
    script = Script(arguments.script, arguments.steps, arguments.warmup_steps, arguments.samples_per_step)
    return TrialSpec("the script", None, {}, script=script)
