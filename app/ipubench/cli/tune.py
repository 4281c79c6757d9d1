"""Make a job faster, prove the gain, and write it as a patch for a script or as a config."""

from __future__ import annotations

import argparse
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from ipubench.analysis.records import DEFAULT_THRESHOLD, Tuning
from ipubench.analysis.tune.run import tune
from ipubench.analysis.tune.search import Request
from ipubench.cli import arguments as shared
from ipubench.cli import outputs, scripts, trials
from ipubench.config import config_files, flatten
from ipubench.config.dotted import normal_key
from ipubench.errors import Exit, InputError
from ipubench.jobs.config.job import ConfigJob
from ipubench.jobs.config.tuning.candidates import INSTANCES
from ipubench.jobs.config.tuning.tuner import ConfigTuner
from ipubench.jobs.script.tuning.largest import LargestSearch
from ipubench.jobs.tuning import Options, Tuner
from ipubench.report.kinds.tuning import summary, trial_line, trials_csv
from ipubench.report.terminal import summary_lines
from ipubench.results.files import is_stream
from ipubench.results.labels import as_names

_MOST_COMBINATIONS = 1000


class _Setup(NamedTuple):
    tuner: Tuner
    answer: outputs.Output
    """Where the patch or the tuned config goes."""
    state: outputs.Output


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
        "--largest",
        metavar="NAME[=N]",
        help="in place of the search, find the largest value of a {NAME} in a script's command that fits in "
        "memory; with N, try only multiples of it",
    )
    parser.add_argument(
        "--memory-limit",
        type=shared.byte_count,
        metavar="SIZE",
        help="with --largest, plan for this much memory, such as 16GiB: the GPU's if the script uses one",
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
    if arguments.largest:
        return _find_largest(arguments)
    if arguments.memory_limit:
        raise InputError("--memory-limit is for --largest NAME; for a config, give it to `ipubench plan`")
    listed = dict(map(_listed_values, arguments.vary))
    if math.prod(map(len, listed.values())) > _MOST_COMBINATIONS:
        raise InputError(f"--vary makes over {_MOST_COMBINATIONS} combinations, the limit")
    options = Options(
        vary=listed,
        allows_lower_precision=arguments.allow_lower_precision,
        threshold=arguments.threshold,
        trial_seconds=arguments.trial_seconds,
        max_latency=arguments.max_latency_ms and arguments.max_latency_ms / 1000,
    )
    tuner, answer, state = (_for_script if arguments.script else _for_config)(arguments, options)
    with trials.budget(arguments) as (deadline, log):
        tuning = tune(Request(tuner, deadline, state.path, lambda row: log(trial_line(row)), log))
    if tuning.patch and not is_stream(answer.path):
        tuning = tuning.model_copy(update={"patch_file": str(answer.path)})
    longer = argparse.Namespace(
        max_seconds=2.0 * arguments.max_seconds, trial_seconds=2.0 * arguments.trial_seconds
    )
    again = [
        *shared.as_words(longer, "max_seconds", "trial_seconds"),
        *shared.as_words(arguments, "vary", "max_latency_ms", "write_patch", "write_config"),
        *(shared.as_words(arguments, "threshold") if arguments.threshold != DEFAULT_THRESHOLD else []),
        *(["--allow-lower-precision"] if arguments.allow_lower_precision else []),
        # The saved trials lie beside it.
        *(
            ["--output", str(arguments.output.path)]
            if arguments.output and not is_stream(arguments.output.path)
            else []
        ),
    ]
    tuning = shared.with_job(tuning.model_copy(update={"resume_arguments": again}), arguments)
    content = tuner.file(tuning, summary(tuning).headline, answer.path)
    return _publish(tuning, arguments, (answer if content else None, lambda: content or b""))


def _find_largest(arguments: argparse.Namespace) -> int:
    name, _, unit = arguments.largest.partition("=")
    if not arguments.script:
        raise InputError(
            "--largest is for a script, whose command follows --; for a config, use `ipubench plan`"
        )
    if not any(f"{{{name}}}" in word for word in arguments.script[1:]):
        raise InputError(f"--largest {name}: the script's command has no {{{name}}} to fill")
    if unit and not (unit.isdecimal() and int(unit)):
        raise InputError(f"--largest {name}={unit}: {unit!r} should be a whole number above 0")
    for flag in ("vary", "write_config", "write_patch", "max_latency_ms"):
        if getattr(arguments, flag):
            raise InputError(f"--largest cannot be given with --{flag.replace('_', '-')}")
    outputs.check((), arguments.output, arguments.csv, arguments.html)
    script = scripts.job_from(arguments)
    search = LargestSearch(
        script, name, int(unit) if unit else None, arguments.memory_limit, arguments.trial_seconds
    )
    with trials.budget(arguments) as (deadline, log):
        conclusion, rows = search.run(deadline, lambda row: log(trial_line(row)))
    tuning = Tuning(**dict(conclusion), changes_label=as_names(conclusion.changes), trials=rows)
    return _publish(shared.with_job(tuning, arguments), arguments)


def _publish(tuning: Tuning, arguments: argparse.Namespace, *files: outputs.File) -> int:
    shown = summary(tuning)
    if tuning.outcome != "table":
        shown = replace(shown, tables=shown.tables[1:])  # the trials were shown as they ended
    outputs.publish(
        summary_lines(shown),
        (arguments.output, tuning.to_json),
        *files,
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


def _for_script(arguments: argparse.Namespace, options: Options) -> _Setup:
    for flag in ("write_config", "max_latency_ms"):
        if getattr(arguments, flag):
            raise InputError(
                f"--{flag.replace('_', '-')} is for a config, and cannot be given with a script's command"
            )
    if options.vary and arguments.write_patch:
        raise InputError(
            "--vary changes the script's command and not its code, so there is no patch to write"
        )
    for name in options.vary:
        if not any(f"{{{name}}}" in word for word in arguments.script[1:]):
            raise InputError(f"--vary {name}: the script's command has no {{{name}}} to fill")
    folder = _result_folder(arguments)
    patch = outputs.Output.named(
        arguments.write_patch or f"{folder}/", outputs.PATCH, "--write-patch", "speedups"
    )
    state = _state_beside(patch, folder / "speedups.state", "--output" if options.vary else "--write-patch")
    outputs.check((), None if options.vary else patch, state, arguments.output, arguments.csv, arguments.html)
    script = scripts.job_from(arguments)
    from ipubench.jobs.script.tuning import speedups, sweep  # LibCST is slow to import

    tuner = (sweep.SweepTuner if options.vary else speedups.SpeedupTuner)(script, options)
    return _Setup(tuner, replace(patch, in_folder=False), state)


def _for_config(arguments: argparse.Namespace, options: Options) -> _Setup:
    if arguments.write_patch:
        raise InputError(
            "--write-patch is for a script, whose command follows --; for a config, use --write-config"
        )
    job = trials.config_job(arguments)
    benchmark = job.load().benchmark
    if options.max_latency and (benchmark.trains or benchmark.mode == "loader"):
        raise InputError(
            "--max-latency-ms limits a model's inference, so it needs --benchmark.task inference or generate"
        )
    vary = dict(_choices(job, normal_key(key), values) for key, values in options.vary.items())
    folder, stem = _result_folder(arguments), job.file.stem
    tuned = outputs.Output.named(
        arguments.write_config or f"{folder}/", outputs.TUNED_CONFIG, "--write-config", stem
    )
    state = _state_beside(tuned, folder / f"{stem}.tuned.state", "--write-config")
    outputs.check(config_files(job.file), tuned, state, arguments.output, arguments.csv, arguments.html)
    is_bundled = not os.path.exists(os.path.expanduser(arguments.config))
    return _Setup(ConfigTuner(job, replace(options, vary=vary), is_bundled), tuned, state)


def _choices(job: ConfigJob, key: str, values: Sequence[str]) -> tuple[str, list[Any]]:
    if key == INSTANCES:
        try:
            return key, list(map(shared.count, values))
        except argparse.ArgumentTypeError as error:
            raise InputError(f"--vary {INSTANCES}: {error}") from None
    configs = [flatten(job.with_settings({key: value}).load().to_dict()) for value in values]
    if key not in configs[0]:
        raise InputError(f"--vary: {key} is a section; name one of its keys")
    return key, [config[key] for config in configs]


def _result_folder(arguments: argparse.Namespace) -> Path:
    result = arguments.output
    return Path(result.path.parent if result and not is_stream(result.path) else "")


def _state_beside(answer: outputs.Output, if_stream: Path, flag: str) -> outputs.Output:
    """The file from which an interrupted search resumes."""
    path = if_stream if is_stream(answer.path) else answer.path.with_suffix(".state")
    return outputs.Output(path, outputs.TUNE_STATE, flag)


def _page(tuning: Tuning) -> bytes:
    from ipubench.report.page import page  # SciPy, which histories need, is slow to import

    return page([("tune", tuning)])
