"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import math
from typing import Callable, Sequence

from ipubench.config.dotted import normal_key
from ipubench.errors import InputError

DEFAULT_CONFIG = "train"


def split_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separate config overrides (`--a.b value`, `--a.b=value`) from flags, which never contain a dot."""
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
        overrides[normal_key(name[2:])] = value
    return rest, overrides


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        "--config_file",
        "--config-file",
        default=DEFAULT_CONFIG,
        metavar="FILE",
        help="a YAML file, or the name of a bundled one (default: train). "
        "Override any of its keys with --section.key VALUE",
    )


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


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} should be a whole number from {low} to {high}")
        return int(text)

    return number


def number_between(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = float(text.rstrip("%"))
        if not low < value < high:
            below = f" and below {high:g}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"{text!r} should be a number above {low:g}{below}")
        return value

    return number


count = whole_number(1, 1024)
positive = number_between(0, math.inf)
