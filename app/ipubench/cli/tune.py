"""Make a job faster, prove the gain, and write it as a patch for a script or as a config."""

from __future__ import annotations

import argparse
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ipubench.analysis.records import Tuning
from ipubench.analysis.tune.run import TuneRequest, tune
from ipubench.analysis.tune.search import INSTANCES
from ipubench.analysis.tune.table import are_different_jobs, tabulate
from ipubench.cli import arguments as shared
from ipubench.cli import outputs, scripts, trials
from ipubench.cli.tune_script import tune_script
from ipubench.config import config_files, flatten, nest
from ipubench.config.dotted import normal_key
from ipubench.errors import Exit, InputError
from ipubench.jobs.config.job import ConfigJob
from ipubench.report.ci import trials_csv
from ipubench.report.terminal import summary_lines
from ipubench.report.tuning import trial_cells, tuning_summary
from ipubench.results.files import is_stream
from ipubench.workloads import load_config

_MOST_COMBINATIONS = 1000
_HEADER = "# Written by `ipubench tune`.\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser, 600)
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B,C",
        help="in place of the search, try these values of a config key, of `instances`, or of a {KEY} in a "
        "script's command; repeat for a grid",
    )
    parser.add_argument(
        "--trial-seconds",
        type=shared.positive,
        default=120,
        metavar="S",
        help="give up on a trial after this long (default: %(default)s)",
    )
    parser.add_argument(
        "--max-latency-ms",
        type=shared.positive,
        metavar="X",
        help="for inference, pick the fastest setting whose p99 batch latency is under X milliseconds",
    )
    shared.add_threshold(parser)
    parser.add_argument(
        "--write-config",
        metavar="PATH",
        help="write the tuned config to this file or folder (default: NAME.tuned.yaml, beside --output)",
    )
    parser.add_argument(
        "--write-patch",
        metavar="PATH",
        help="write a script's patch to this file or folder (default: speedups.patch, beside --output)",
    )
    parser.add_argument(
        "--allow-lower-precision",
        action="store_true",
        help="let bfloat16 and TF32 into the patch or the tuned config",
    )
    outputs.add_flag(parser)
    outputs.add_flag(parser, "--csv", outputs.CSV)
    outputs.add_flag(parser, "--html", outputs.HTML)
    scripts.add_arguments(
        parser, "the weight updates that the final measurement should cover (default: whole epochs)"
    )


def execute(arguments: argparse.Namespace) -> int:
    listed = dict(map(_listed_values, arguments.vary))
    if math.prod(map(len, listed.values())) > _MOST_COMBINATIONS:
        raise InputError(f"--vary makes over {_MOST_COMBINATIONS} combinations, the limit")
    tuning, answer = (tune_script if arguments.script else _tune_config)(arguments, listed)
    tuning = shared.with_job(tuning, arguments)
    summary = tuning_summary(tuning)
    if tuning.outcome != "table":
        summary = replace(summary, tables=summary.tables[1:])  # the trials were shown as they ended
    outputs.publish(
        summary_lines(summary),
        (arguments.output, tuning.to_json),
        answer,
        (arguments.csv, lambda: trials_csv(tuning)),
        (arguments.html, lambda: _page(tuning)),
    )
    return Exit.INCONCLUSIVE if tuning.outcome == "over_latency" else Exit.OK


def _listed_values(text: str) -> tuple[str, list[str]]:
    key, _, listed = text.partition("=")
    values = [value.strip() for value in listed.split(",") if value.strip()]
    if not values:
        raise InputError(f"--vary is {text!r}, but should be KEY=A,B,C")
    return key, values


def _tune_config(arguments: argparse.Namespace, listed: dict[str, list[str]]) -> tuple[Tuning, outputs.File]:
    """The record, and the tuned config to write."""
    if arguments.write_patch:
        raise InputError(
            "--write-patch is for a script, whose command follows --; for a config, use --write-config"
        )
    job = trials.config_job(arguments)
    config = job.load()
    if arguments.max_latency_ms and (config.benchmark.trains or config.benchmark.mode == "loader"):
        raise InputError(
            "--max-latency-ms limits a model's inference, so it needs --benchmark.task inference or generate"
        )
    vary = dict(_choices(job, normal_key(key), values) for key, values in listed.items())
    tuned, state = _config_and_state(arguments, job.file.stem)
    outputs.check(config_files(job.file), tuned, state, arguments.output, arguments.csv, arguments.html)
    with trials.budget(arguments) as (deadline, log):
        request = TuneRequest(
            job=job,
            config=config,
            vary=vary,
            threshold=arguments.threshold,
            trial_seconds=arguments.trial_seconds,
            deadline=deadline,
            state=state.path,
            on_row=lambda row: log("{:>10} samples/s  {:<8} {}".format(*trial_cells(row))),
            log=log,
            max_latency=arguments.max_latency_ms and arguments.max_latency_ms / 1000,
            allows_lower_precision=arguments.allow_lower_precision,
        )
        tuning = tabulate(request) if are_different_jobs(config, vary) else tune(request)
    has_pick = tuning.outcome not in ("over_latency", "table")
    return tuning, (
        tuned if has_pick else None,
        lambda: _tuned_config(arguments.config, job, tuning, tuned.path),
    )


def _choices(job: ConfigJob, key: str, values: list[str]) -> tuple[str, list[Any]]:
    if key == INSTANCES:
        try:
            return key, list(map(shared.count, values))
        except argparse.ArgumentTypeError as error:
            raise InputError(f"--vary {INSTANCES}: {error}") from None
    configs = [flatten(load_config(job.file, {**job.overrides, key: value}).to_dict()) for value in values]
    if key not in configs[0]:
        raise InputError(f"--vary: {key} is a section; name one of its keys")
    return key, [config[key] for config in configs]


def _config_and_state(arguments: argparse.Namespace, stem: str) -> tuple[outputs.Output, outputs.Output]:
    """Where the tuned config goes, and beside it the state from which an interrupted search resumes."""
    result = arguments.output
    folder = result.path.parent if result and not is_stream(result.path) else Path()
    tuned = outputs.Output.named(
        arguments.write_config or f"{folder}/", outputs.TUNED_CONFIG, "--write-config", stem
    )
    state = folder / f"{stem}.tuned.state" if is_stream(tuned.path) else tuned.path.with_suffix(".state")
    return tuned, outputs.Output(state, outputs.TUNE_STATE, "--write-config")


def _page(tuning: Tuning) -> str:
    from ipubench.report.page import page  # plotly is slow to import

    return page([("tune", tuning)])


def _tuned_config(name: str, job: ConfigJob, tuning: Tuning, path: Path) -> str:
    """The tuned config as YAML. It includes the command line's overrides, since the search ran with them."""
    changes = {key: value for key, value in tuning.changes.items() if key != INSTANCES}
    settings = {**job.overrides, **changes}
    resolved = flatten(load_config(job.file, settings).to_dict())
    own = {
        key: value
        for key, value in resolved.items()
        if any(f"{key}.".startswith(f"{given}.") for given in settings)
    }
    is_bundled = not os.path.exists(os.path.expanduser(name))
    extends = job.file.stem if is_bundled else os.path.relpath(job.file.resolve(), path.resolve().parent)
    advice = (
        f"# Run it with --instances {tuning.changes[INSTANCES]}.\n" if INSTANCES in tuning.changes else ""
    )
    if tuning.outcome == "unconfirmed" and not tuning.changes:
        advice = f"# It changes nothing; {tuning_summary(tuning).headline}.\n"
    text = yaml.safe_dump({"extends": extends, **nest(own)}, sort_keys=False, allow_unicode=True)
    return _HEADER + advice + text
