"""Find the settings with which a job runs fastest, and write them as a config."""

from __future__ import annotations

import argparse
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ipubench.analysis.records import Tuning
from ipubench.analysis.tune.search import INSTANCES
from ipubench.analysis.tune.tune import Request, tune
from ipubench.cli import arguments as shared
from ipubench.cli import trials
from ipubench.cli.progress import say
from ipubench.config import config_files, flatten, load_config, nest
from ipubench.errors import Exit, InputError
from ipubench.measure.records import write_whole
from ipubench.report.ci import trials_csv
from ipubench.report.findings import of_tuning, trial_cells
from ipubench.report.terminal import summary_lines
from ipubench.trials.client import Spec

_MOST_COMBINATIONS = 1000
_HEADER = "# Written by `ipubench tune`.\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser, 600)
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B,C",
        help="try these values of a config key, or of `instances`, in place of the search; repeat for a grid",
    )
    parser.add_argument(
        "--trial-seconds",
        type=shared.number_between(0, math.inf),
        default=120,
        metavar="S",
        help="give up on a trial after this long (default: %(default)s)",
    )
    shared.add_threshold(parser)
    shared.add_output(parser, "--write-config", "the tuned config", "NAME.tuned.yaml, beside --output")
    shared.add_output(parser)
    shared.add_output(parser, "--csv", "the trials as CSV")
    shared.add_output(parser, "--html", "a report")


def execute(arguments: argparse.Namespace) -> int:
    spec = trials.spec_from(arguments)
    config = load_config(spec.config, spec.overrides)
    vary = dict(_choices(spec, text) for text in arguments.vary)
    if math.prod(map(len, vary.values())) > _MOST_COMBINATIONS:
        raise InputError(f"--vary makes over {_MOST_COMBINATIONS} combinations, the limit")
    tuned = arguments.write_config or _default_path(spec, arguments.output)
    shared.check_apart(config_files(spec.config), tuned, arguments.output, arguments.csv, arguments.html)
    with trials.budget(arguments) as (deadline, tell):
        request = Request(
            spec=spec,
            config=config,
            vary=vary,
            threshold=arguments.threshold,
            trial_seconds=arguments.trial_seconds,
            deadline=deadline,
            state=tuned.with_suffix(".state"),
            on_row=lambda row: tell("{:>10} samples/s  {:<8} {}".format(*trial_cells(row))),
            tell=tell,
        )
        found = tune(request)
    section = of_tuning(found)
    # The trials were shown as they ended.
    say([*summary_lines(replace(section, tables=section.tables[1:])), f"wrote {tuned}"])
    write_whole(tuned, _tuned_config(arguments.config, spec, found, tuned))
    if arguments.output:
        write_whole(arguments.output, found.to_json())
    if arguments.csv:
        write_whole(arguments.csv, trials_csv(found))
    if arguments.html:
        from ipubench.report.page import page

        write_whole(arguments.html, page([(arguments.config, found)]))
    return Exit.OK


def _choices(spec: Spec, text: str) -> tuple[str, list[Any]]:
    key, _, listed = text.partition("=")
    key, values = key.replace("-", "_"), [value.strip() for value in listed.split(",") if value.strip()]
    if not values:
        raise InputError(f"--vary is {text!r}, but should be KEY=A,B,C")
    if key == INSTANCES:
        try:
            return key, list(map(shared.count, values))
        except argparse.ArgumentTypeError as error:
            raise InputError(f"--vary {INSTANCES}: {error}") from None
    configs = [
        flatten(load_config(spec.config, {**spec.overrides, key: value}).to_dict()) for value in values
    ]
    if key not in configs[0]:
        raise InputError(f"--vary: {key} is a section; name one of its keys")
    return key, [config[key] for config in configs]


def _default_path(spec: Spec, output: Path | None) -> Path:
    folder = output.parent if output and (output.is_file() or not output.exists()) else Path()
    path = folder / f"{spec.config.stem}.tuned.yaml"
    if path.is_file() and not path.read_bytes().startswith(_HEADER.strip().encode()):
        raise InputError(
            f"{path} exists and was not written by tune; move it, or name a file with --write-config"
        )
    return path


def _tuned_config(name: str, spec: Spec, found: Tuning, path: Path) -> str:
    """It holds the command line's overrides too, since the search ran with them."""
    changes = {key: value for key, value in found.changes.items() if key != INSTANCES}
    settings = {**spec.overrides, **changes}
    resolved = flatten(load_config(spec.config, settings).to_dict())
    own = {
        key: value
        for key, value in resolved.items()
        if any(f"{key}.".startswith(f"{given}.") for given in settings)
    }
    is_bundled = not os.path.exists(os.path.expanduser(name))
    extends = (
        spec.config.stem if is_bundled else os.path.relpath(spec.config.resolve(), path.resolve().parent)
    )
    advice = f"# Run it with --instances {found.changes[INSTANCES]}.\n" if INSTANCES in found.changes else ""
    return (
        _HEADER
        + advice
        + yaml.safe_dump({"extends": extends, **nest(own)}, sort_keys=False, allow_unicode=True)
    )
