"""`tune` for a script: its arguments, and what it prints and writes."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from ipubench.analysis.records import Tuning
from ipubench.analysis.tune.script.request import ScriptRequest
from ipubench.cli import outputs, scripts, trials
from ipubench.errors import InputError
from ipubench.report.script_tuning import script_trial_line
from ipubench.results.files import is_stream

_STEM = "speedups"


def tune_script(arguments: argparse.Namespace, vary: dict[str, list[str]]) -> tuple[Tuning, outputs.File]:
    """The record, and the patch to write."""
    for flag in ("write_config", "max_latency_ms"):
        if getattr(arguments, flag):
            raise InputError(
                f"--{flag.replace('_', '-')} is for a config, and cannot be given with a script's command"
            )
    if vary and arguments.write_patch:
        raise InputError(
            "--vary changes the script's command and not its code, so there is no patch to write"
        )
    for name in vary:
        if not any(f"{{{name}}}" in word for word in arguments.script[1:]):
            raise InputError(f"--vary {name}: the script's command has no {{{name}}} to fill")
    result = arguments.output
    folder = result.path.parent if result and not is_stream(result.path) else Path()
    patch = outputs.Output.named(arguments.write_patch or f"{folder}/", outputs.PATCH, "--write-patch", _STEM)
    state_path = folder / f"{_STEM}.state" if is_stream(patch.path) else patch.path.with_suffix(".state")
    state = outputs.Output(state_path, outputs.TUNE_STATE, "--output" if vary else "--write-patch")
    outputs.check((), None if vary else patch, state, arguments.output, arguments.csv, arguments.html)
    job = scripts.job_from(arguments)
    with trials.budget(arguments) as (deadline, log):
        # These import torch and LibCST, which are slow to import.
        from ipubench.analysis.tune.script import run, sweep

        request = ScriptRequest(
            script=job,
            vary=vary,
            allows_lower_precision=arguments.allow_lower_precision,
            threshold=arguments.threshold,
            trial_seconds=arguments.trial_seconds,
            deadline=deadline,
            state=state.path,
            on_row=lambda row: log(script_trial_line(row)),
            log=log,
        )
        tuning, text = (sweep.sweep(request), None) if vary else run.tune_script(request)
    if not text:
        return tuning, (None, str)
    named = None if is_stream(patch.path) else str(patch.path)
    return tuning.model_copy(update={"patch_file": named}), (replace(patch, in_folder=False), lambda: text)
