"""Say whether the loader or the device holds a job back, and what to try next."""

from __future__ import annotations

import argparse

from ipubench.analysis.diagnose import diagnose
from ipubench.cli import outputs, scripts, trials
from ipubench.errors import Exit
from ipubench.report.findings import diagnosis_summary
from ipubench.report.terminal import summary_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser, 80)
    parser.add_argument("--race", action="store_true", help="also time the other loaders on this dataset")
    outputs.add_flag(parser)
    scripts.add_arguments(parser, "the weight updates to measure (default: an epoch, if time allows)")


def execute(arguments: argparse.Namespace) -> int:
    job = trials.job_from(arguments)
    outputs.check(job.input_files(), arguments.output)
    with trials.budget(arguments) as (deadline, log):
        found = diagnose(job, deadline, log)
    outputs.publish(summary_lines(diagnosis_summary(found)), (arguments.output, found.to_json))
    return Exit.OK
