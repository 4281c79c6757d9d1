"""What to do after reading each kind of record, with commands and YAML that work when they are pasted."""

from __future__ import annotations

import functools
import shlex
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import yaml

from ipubench.analysis.records import Bisection, Comparison, SelfTest, Tuning
from ipubench.analysis.tune.search import INSTANCES
from ipubench.backends.ipu.check.record import Check
from ipubench.config import as_text, flatten
from ipubench.report.figures import cost_name
from ipubench.results.diagnosis import Diagnosis
from ipubench.results.formatting import counted
from ipubench.results.result import Result
from ipubench.workloads import load_config
from ipubench.workloads.registry import effective_settings


@dataclass(frozen=True)
class NextStep:
    text: str
    listing: str | None = None
    """A command or YAML to copy."""


def command(*words: object) -> str:
    return shlex.join(["ipubench", *map(str, words)])


def flags(settings: Mapping[str, Any]) -> list[str]:
    return [word for key, value in settings.items() for word in (f"--{key}", as_text(value))]


def job_arguments(result: Result) -> list[str] | None:
    """The arguments with which another command measures the same job. None if only a launcher can start it."""
    is_script = "script" in result.config
    several = len(result.instances) > 1
    if len({instance.host for instance in result.instances}) > 1 or (
        several and is_script and not result.job
    ):
        return None
    if is_script:
        return result.job or stored_job(result.config)
    if several and result.backend == "ipu":
        return None
    instances = ["--instances", str(len(result.instances))] * several
    return [*(result.job or stored_job(result.config, result.no_effect)), *instances]


def stored_job(config: Mapping[str, Any], no_effect: Sequence[str] = ()) -> list[str]:
    """For a record that does not say which file it came from: its config, as flags over the default one."""
    if "script" in config:
        return ["--", *shlex.split(config["script"]["command"])]
    defaults = _default_settings()
    settings = effective_settings(config, no_effect)
    return flags({key: value for key, value in settings.items() if defaults.get(key) != value})


@functools.lru_cache(maxsize=None)
def _default_settings() -> dict[str, Any]:
    return flatten(load_config("train").to_dict())


def after_result(result: Result) -> NextStep | None:
    job = job_arguments(result)
    if result.balance and result.balance.phase:
        text = f"Look at rank {result.straggler} on {result.balance.host} first: the other ranks wait for it."
        return NextStep(text, None if job is None else command("diagnose", *job))
    return None if job is None else NextStep("Find out what holds it back.", command("diagnose", *job))


def after_comparison(comparison: Comparison) -> NextStep:
    job, sides = comparison.job, comparison.gate_arguments
    if comparison.verdict == "pass":
        return NextStep("There is nothing to do.")
    if comparison.verdict == "not_comparable":
        return NextStep("Measure both sides on one machine and with one workload, or use `ipubench gate`.")
    if comparison.verdict == "inconclusive":
        text, seconds = (
            comparison.reason or "Measure for longer, or store more runs.",
            comparison.seconds_needed,
        )
        if not (seconds and job and sides):
            return NextStep(text)
        return NextStep(text, command("gate", *sides, "--max-seconds", f"{seconds:.0f}", *job))
    text = "Look at what the candidate changed."
    if "memory" in comparison.failed:
        text = "Look for what the candidate keeps that the base does not, such as a list of tensors."
    elif rows := [row for row in comparison.explanation if row.change_ms > 0]:
        first = next((row for row in rows if row.kind == "function"), rows[0])
        text = f"Begin with {cost_name(first)}, which takes {first.change_ms:,.1f} ms more in each step."
    if job is not None and comparison.commits and comparison.failed == ["throughput"]:
        good, bad = (commit[:12] for commit in comparison.commits)
        threshold = f"{comparison.threshold_percent:g}"
        search = command("bisect", "--good", good, "--bad", bad, "--threshold", threshold, *job)
        return NextStep(f"{text} If several commits lie between the sides, this finds the slow one.", search)
    return NextStep(text)


def after_bisection(bisection: Bisection) -> NextStep:
    if bisection.commit:
        return NextStep("Read that commit.", shlex.join(["git", "show", bisection.commit]))
    if bisection.outcome == "no_slowdown":
        return NextStep("If you saw a slowdown elsewhere, check that this is the same job and machine.")
    if bisection.outcome == "unconfirmed":
        return NextStep("Run the same command again, which resumes the search, or raise --max-seconds.")
    return NextStep("Read the commits that are listed below.")


def after_self_test(self_test: SelfTest) -> NextStep:
    if self_test.can_gate:
        return NextStep("Add `ipubench gate` to this machine's CI job.")
    return NextStep("Raise --max-seconds or --threshold, or use a quieter machine.")


def after_diagnosis(diagnosis: Diagnosis) -> NextStep:
    job = diagnosis.job or stored_job(diagnosis.config)
    text = diagnosis.causes[0].fix if diagnosis.causes else diagnosis.advice
    if diagnosis.try_next and "--launcher" not in job:
        return NextStep(
            f"{text} Measure the settings to try:", command("train", *job, *flags(diagnosis.try_next))
        )
    return NextStep(
        f"{text} The usual speed-ups can also be tried and measured for you:", command("tune", *job)
    )


def after_tuning(tuning: Tuning) -> NextStep:
    if tuning.patch_file:
        return NextStep("Read the patch below, and apply it.", apply_command(tuning.patch_file))
    if tuning.patch:
        return NextStep("Save the patch below to a file, and give that to `git apply`.")
    if tuning.changes and tuning.command:
        return NextStep("Run the script with the settings that were picked.", filled_command(tuning))
    if tuning.changes and tuning.job is not None and "--launcher" not in tuning.job:
        return NextStep(
            "Use the tuned config, or these flags.", command("train", *tuning.job, *flags(tuning.changes))
        )
    if tuning.changes:
        text = "Use the tuned config, or add these flags to your command."
        return NextStep(text, shlex.join(flags({k: v for k, v in tuning.changes.items() if k != INSTANCES})))
    if tuning.instructions:
        return NextStep(tuning.instructions[0].text)
    if tuning.outcome == "unconfirmed":
        return NextStep("Run the same command again with a higher --max-seconds.")
    if tuning.outcome == "table":
        return NextStep("Compare the jobs by the figure that matters to you.")
    if tuning.outcome == "over_latency":
        return NextStep("Raise --max-latency-ms, or use a smaller model.")
    return NextStep(tuning.leads[0].fix if tuning.leads else "There is nothing to change.")


def apply_command(patch_file: str) -> str:
    return shlex.join(["git", "apply", f"./{patch_file}" if patch_file.startswith("-") else patch_file])


def filled_command(tuning: Tuning) -> str:
    """A script's command, with the pick of a sweep in place of each `{NAME}`."""
    words = shlex.split(tuning.command or "")
    for name, value in tuning.changes.items():
        words = [word.replace(f"{{{name}}}", value) for word in words]
    return shlex.join(words)


def after_check(check: Check) -> NextStep:
    if check.proposed_pipeline is not None:
        mend = "Mend the problems below. Then put" if check.problems else "Put"
        return NextStep(f"{mend} these settings into your config.", proposed_yaml(check))
    if check.problems:
        return NextStep(check.problems[0].fix)
    return NextStep(
        "Compile it on an IPU host with `ipubench train --compile-only`, which shows whether it fits."
    )


def proposed_yaml(check: Check) -> str:
    cuts = check.proposed_pipeline or ()
    ipus = 1 + max((ipu for _, ipu in cuts), default=0)
    options = {**check.proposed_options, "pipeline": [list(cut) for cut in cuts]}
    comment = (
        f"# For {counted(ipus, 'IPU')}{', the fewest that are not ruled out' * bool(check.fewest_ipus)}:\n"
    )
    return comment + yaml.safe_dump({"ipu_options": options}, default_flow_style=None, sort_keys=False)
