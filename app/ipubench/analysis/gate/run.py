"""Does the candidate train more slowly than the base?"""

from __future__ import annotations

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Callable, Iterator

from ipubench.analysis.comparison import of_evidence
from ipubench.analysis.gate.checkout import Checkout, check_out, repository
from ipubench.analysis.records import Comparison, SelfTest
from ipubench.analysis.verdict import percent, until_clear
from ipubench.config import config_files
from ipubench.errors import InputError, RunError
from ipubench.measure import planted
from ipubench.trials.client import TrialSpec
from ipubench.trials.pairs import Pair, TrialRunner, fresh_pairs

Log = Callable[[str], None]


def gate_revisions(
    base: TrialSpec,
    candidate: TrialSpec,
    revisions: tuple[str, str | None],
    threshold: float,
    deadline: float,
    log: Log,
) -> Comparison:
    """A revision of None is the working tree."""
    original = repository()
    with tempfile.TemporaryDirectory(prefix="ipubench-gate-") as folder:
        # Names of one length: even the size of a process's environment can shift its speed.
        old, new = (check_out(original, one, Path(folder, name)) for one, name in zip(revisions, "ab"))
        try:
            labels = old.label, new.label
            found = gate(_inside(old, base), _inside(new, candidate), threshold, deadline, log, labels)
        except (InputError, RunError) as error:
            kind = InputError if isinstance(error, InputError) else RunError
            raise kind(str(error).replace(f"{old.root}/", "").replace(f"{new.root}/", "")) from error
    # Paths into the two checkouts differ, but say nothing.
    return found.model_copy(
        update={"differences": [line for line in found.differences if folder not in line]}
    )


def gate(
    base: TrialSpec,
    candidate: TrialSpec,
    threshold: float,
    deadline: float,
    log: Log,
    labels: tuple[str, str],
) -> Comparison:
    runner = TrialRunner([base, candidate])
    found = until_clear(logged(fresh_pairs(runner, base, candidate, deadline), log), threshold)
    notes = []
    if found.verdict == "inconclusive" and len(found.pairs) < 3:
        shorter = "lower benchmark.steps" if runner.whole_runs else "use a config with shorter steps"
        notes.append(f"There was time for fewer than three pairs; raise --max-seconds, or {shorter}.")
    elif found.verdict == "inconclusive":
        notes.append("The interval spans the threshold; raise --max-seconds, or use a quieter machine.")
    return of_evidence(labels, found, runner.whole_runs, notes)


def self_test(spec: TrialSpec, threshold: float, deadline: float, log: Log) -> SelfTest:
    """The planted slowdown is twice the threshold: what a gate should all but always catch."""
    slowdown = min(2 * threshold, (100 + threshold) / 2)
    halfway = (time.monotonic() + deadline) / 2
    log("the same code on both sides")
    unchanged = gate(spec, spec, threshold, halfway, log, ("this code", "this code"))
    log(f"a planted slowdown of {slowdown:g}%")
    slowed = replace(spec, variables={**spec.variables, planted.VARIABLE: str(slowdown / 100)})
    caught = gate(
        spec, slowed, threshold, deadline, log, ("this code", f"this code, slowed by {slowdown:g}%")
    )
    can_gate = unchanged.verdict == "pass" and caught.verdict == "regression"
    return SelfTest(
        verdict="pass" if can_gate else "inconclusive",
        can_gate=can_gate,
        planted_percent=slowdown,
        unchanged=unchanged,
        planted=caught,
    )


def logged(pairs: Iterator[Pair], log: Log) -> Iterator[Pair]:
    for number, pair in enumerate(pairs, 1):
        log(f"pair {number}: {percent(pair.typical):+.1f}%")
        yield pair


def _inside(checkout: Checkout, spec: TrialSpec) -> TrialSpec:
    # A config that the revision lacks must still extend the revision's own files.
    for file in config_files(spec.config):
        checkout.borrow(file)
    config = checkout.counterpart(spec.config)
    return replace(spec, config=config, folder=checkout.working_folder(), imports=checkout.imports())
