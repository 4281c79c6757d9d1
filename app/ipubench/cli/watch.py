"""Measure an unchanged training script: ipubench watch -- python train.py"""

from __future__ import annotations

import argparse
import contextlib
import math
import signal
import sys
from dataclasses import replace

from ipubench.cli import arguments as shared
from ipubench.cli import outputs, scripts
from ipubench.cli.progress import is_terminal, progress, say
from ipubench.cli.signals import termination_as_interrupt
from ipubench.errors import Exit, InputError, RunError
from ipubench.jobs.script.process import TIMEOUT
from ipubench.jobs.script.watch import DEFAULT_STEPS, watch
from ipubench.jobs.script.whole_run.follow import follow
from ipubench.report.kinds.result import all_notes, result_lines
from ipubench.report.terminal import note_lines
from ipubench.results.files import is_stream
from ipubench.results.result import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scripts.add_arguments(
        parser, f"the weight updates to measure (default: {DEFAULT_STEPS}, or more of a long run)"
    )
    parser.add_argument(
        "--timeout",
        type=shared.number_between(0, math.inf),
        metavar="S",
        help=f"give up if the script takes no step for this long (default: when it hangs, or after {TIMEOUT})",
    )
    parser.add_argument(
        "--profile",
        nargs="?",
        const="profiles/",
        metavar="PATH",
        help="say where the time goes, and write a trace for Perfetto to this file or folder (default: profiles/)",
    )
    parser.add_argument(
        "--to-end",
        action="store_true",
        help="follow the real run: in place, with its own input, output and exit code, until it ends by itself",
    )
    outputs.add_flag(parser)
    outputs.add_flag(parser, "--html", outputs.HTML)


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.script:
        raise InputError("watch needs a command after --, as in `ipubench watch -- python train.py`")
    if arguments.to_end:
        return _follow(arguments)
    job = scripts.job_from(arguments)
    trace = arguments.profile and outputs.Output.named(arguments.profile, outputs.TRACE, "--profile", "trace")
    outputs.check((), arguments.output, arguments.html, trace)
    with termination_as_interrupt(), progress() as advance:

        def progressed(steps: int, wanted: int) -> None:
            if is_terminal():
                advance(steps / wanted, f"step {steps}/{wanted}")

        result, notes = watch(job, arguments.timeout, progressed, _warn, trace.path if trace else None)
    if result is None:  # the host of rank 0 has it
        if notes:
            say(note_lines(notes))
        return Exit.OK
    _publish(result if job.launch.launcher else shared.with_job(result, arguments), arguments)
    return Exit.OK


def _follow(arguments: argparse.Namespace) -> int:
    for name in ("steps", "timeout", "profile", "share"):
        if getattr(arguments, name):
            raise InputError(f"--to-end follows the real run as it is, so it takes no --{name}")
    arguments.in_place = True
    job = scripts.job_from(arguments)
    outputs.check((), arguments.output, arguments.html)
    # The same files are written again and again.
    arguments.output, arguments.html = (
        output and replace(output, in_folder=False) for output in (arguments.output, arguments.html)
    )

    def update(result: Result) -> None:
        for output, render in _files(shared.with_job(result, arguments), arguments):
            with contextlib.suppress(RunError):  # the last write reports it
                if output and not is_stream(output.path):
                    output.write(render())

    # The terminal sends Ctrl-C to the script too, which decides what to do with it.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    result, code = follow(job, update, _warn)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is the script's
            if result:
                _publish(shared.with_job(result, arguments), arguments)
    except RunError as error:
        _warn(str(error))
    return code


def _publish(result: Result, arguments: argparse.Namespace) -> None:
    outputs.publish([*result_lines(result), *note_lines(all_notes(result))], *_files(result, arguments))


def _files(result: Result, arguments: argparse.Namespace) -> list[outputs.File]:
    def html() -> bytes:
        # Both import SciPy, which is slow.
        from ipubench.analysis.history.series import histories
        from ipubench.report.page import page

        return page([("watch", result)], histories([("watch", result)]))

    return [(arguments.output, result.to_json), (arguments.html, html)]


def _warn(text: str) -> None:
    print(f"ipubench: {text}", file=sys.stderr, flush=True)
