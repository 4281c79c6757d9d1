import importlib
import json
import sys

import pytest

from ipubench.analysis.records import Bisection, Comparison, ExplanationRow, MemoryChange
from ipubench.report import kinds, page
from ipubench.report.kinds import bisection, comparison
from ipubench.results.records import read_record
from tests.report.records import FIXTURES

NEW_KIND = """
from ipubench.report.card import Card, NextStep
from ipubench.report.summary import Summary
from ipubench.results.records import JobRecord


class Energy(JobRecord):
    kind: str = "energy"
    joules: float


RECORD = Energy


def summary(energy):
    return Summary(f"a step takes {energy.joules:g} J")


def card(name, energy):
    return Card(name, summary(energy), next_step=NextStep("Lower the clock."))
"""


def test_a_new_kind_of_record_needs_only_its_file(cli, tmp_path, monkeypatch):
    (tmp_path / "energy.py").write_text(NEW_KIND)
    (tmp_path / "energy.json").write_text(json.dumps({"schema_version": 1, "kind": "energy", "joules": 12}))
    assert "is of kind 'energy'" in cli("report", "energy.json").err
    try:
        with monkeypatch.context() as patch:
            patch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
            importlib.reload(page)
        assert cli("report", "energy.json").code == 0
    finally:
        sys.modules.pop(f"{kinds.__name__}.energy", None)
        importlib.reload(page)
    text = (tmp_path / "report.html").read_text()
    assert "A step takes 12 J" in text and "Lower the clock." in text


def test_a_bisection_whose_first_gate_was_inconclusive_is_no_pass():
    found = read_record(FIXTURES / "bisection_v1.json", Bisection)
    overall = found.overall.model_copy(update={"verdict": "inconclusive"})
    found = found.model_copy(update={"outcome": "no_slowdown", "commit": None, "overall": overall})
    assert bisection.card("bisect.json", found).css_class == "inconclusive"


@pytest.mark.parametrize("memory, first", [("host", "loss.item()"), ("device", "aten::mm")])
def test_on_a_gpu_a_slower_kernel_comes_before_the_line_that_waits_for_it(memory, first):
    found = read_record(FIXTURES / "bisection_v1.json", Bisection).overall
    rows = [
        ExplanationRow(name=name, kind=kind, base_ms=10, candidate_ms=20)
        for name, kind in (("loss.item()", "function"), ("aten::mm", "operator"))
    ]
    change = MemoryChange(base_bytes=1, candidate_bytes=1, change_percent=0)
    found = found.model_copy(update={"explanation": rows, "memory": {memory: change}})
    assert first in comparison.card("gate.json", found).next_step.text


@pytest.mark.parametrize(
    ("growth", "is_shown"), [((2.2e6, 2.7e6), False), ((1.5e5, 0), False), ((-1, 3e5), True)]
)
def test_growth_of_memory_is_shown_only_well_beyond_the_base_s(growth, is_shown):
    peak = MemoryChange(base_bytes=2**30, candidate_bytes=2**30, change_percent=0, growth_bytes=growth)
    rows = dict(comparison.memory_rows(Comparison.model_construct(memory={"host": peak})))
    assert ("it grows by" in rows) == is_shown
