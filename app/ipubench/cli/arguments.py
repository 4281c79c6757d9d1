"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path
from typing import Callable, Sequence

from ipubench.errors import InputError


def split_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Take `--a.b value` and `--a.b=value` out of the command line; no flag has a dot in its name."""
    rest: list[str] = []
    overrides: dict[str, str] = {}
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if not (name.startswith("--") and "." in name and " " not in name):
            rest.append(word)
            continue
        if not equals:
            value = next(remaining, "--")
            if value.startswith("--"):
                raise InputError(f"{name} needs a value")
        overrides[name[2:].replace("-", "_")] = value
    return rest, overrides


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        "--config_file",
        "--config-file",
        default="train",
        metavar="FILE",
        help="a YAML file, or the name of a bundled one (default: train). "
        "Override any of its keys with --section.key VALUE",
    )


def add_output(
    parser: argparse.ArgumentParser, flag: str = "--output", what: str = "JSON", default: str = ""
) -> None:
    otherwise = f" (default: {default})" if default else ""
    parser.add_argument(flag, type=_output_path, metavar="FILE", help=f"write {what} here{otherwise}")


def add_instances(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--instances", type=count, default=1, metavar="N", help=what)


def add_threshold(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=number_between(0, 100),
        default=5.0,
        metavar="PERCENT",
        help="the smallest change that matters (default: 5)",
    )


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number from 1 to 1024")
    return int(text)


def number_between(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = float(text.rstrip("%"))
        if not low < value < high:
            below = f" and below {high:g}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"{text!r} should be a number above {low:g}{below}")
        return value

    return number


def _output_path(text: str) -> Path:
    try:
        return writable(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def writable(text: str) -> Path:
    """Refused now rather than after the run, whose result would be lost."""
    path = Path(text).expanduser()
    if os.path.isdir(path):
        raise InputError(f"{text} is a folder; name a file")
    if not os.path.exists(path) or path.is_file():
        folder = next(parent for parent in path.resolve().parents if os.path.exists(parent))
        if not (folder.is_dir() and os.access(folder, os.W_OK)) or folder.parts[1:2] in (("proc",), ("sys",)):
            raise InputError(f"cannot write {text}: {folder} is not a writable folder")
    return path


def check_apart(inputs: Sequence[Path], *outputs: Path | None) -> None:
    """Refuse to write over something that this command reads, or twice to one file."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, outputs):
        if path.resolve() in taken and (path.is_file() or not path.exists()):
            raise InputError(
                f"{path} would be overwritten, but this command also uses it; choose another name"
            )
        taken.add(path.resolve())
