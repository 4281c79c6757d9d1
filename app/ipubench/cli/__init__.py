"""The command line: arguments, printing and exit codes. Commands import torch only once they need it."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
from typing import Sequence

from ipubench import __version__
from ipubench.cli import compare, diagnose, gate, plan, report, train, tune
from ipubench.cli.arguments import split_overrides
from ipubench.cli.signals import interrupts_kept, signal_of
from ipubench.config.schema import KEYS
from ipubench.errors import Exit, InputError, RunError
from ipubench.launch.children import follow_parent

_COMMANDS = (train, plan, gate, compare, report, diagnose, tune)
_EXIT_CODES = (
    "exit codes: 0 done or passed, 1 regression, 2 bad input, 3 inconclusive, 4 not comparable, 5 run failed"
)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path or a commit message may hold letters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        follow_parent()
        parser = _parser()
        rest, overrides = split_overrides(words)
        arguments, unknown = parser.parse_known_args(
            rest, argparse.Namespace(overrides=overrides, words=words)
        )
        if unknown:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}{_as_key(unknown[0])}")
        if overrides and "config" not in arguments:
            parser.error(f"{arguments.command} reads no config, so it takes no --{next(iter(overrides))}")
        with interrupts_kept():
            return int(arguments.execute(arguments))
    except (InputError, RunError) as error:
        if os.environ.get("IPUBENCH_TRACEBACK"):
            traceback.print_exc()
        print(f"ipubench: {_speaker()}{error}", file=sys.stderr, flush=True)
        return Exit.BAD_INPUT if isinstance(error, InputError) else Exit.FAILED
    except KeyboardInterrupt as interrupt:
        print("ipubench: interrupted", file=sys.stderr)
        return 128 + signal_of(interrupt)
    except Exception:
        # Python's own exit code for this would read as a throughput regression.
        traceback.print_exc()
        return Exit.FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ipubench",
        description="Training throughput from one YAML file, on Graphcore IPUs, CUDA GPUs and CPUs.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"ipubench {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in _COMMANDS:
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=module.__doc__,
            description=module.__doc__,
            epilog=_EXIT_CODES,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def _as_key(word: str) -> str:
    """A hint for a config key that was given without its section."""
    name = word.partition("=")[0].lstrip("-").replace("-", "_")
    keys = [f"--{key}" for key in KEYS if key.endswith(f".{name}")]
    return f"; did you mean {' or '.join(keys)}?" if keys else ""


def _speaker() -> str:
    """Any instance may be the only one to see an error, so each reports its own, and says which it is."""
    index = os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
    return f"[instance {index}] " if index else ""
