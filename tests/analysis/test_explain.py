"""What a gate says besides the rate: why it is slower, peak memory, and the losses."""

import json
import re

import pytest

from ipubench.analysis.gate.explain import _changes
from ipubench.jobs.trial import Turn
from ipubench.probe.profiling.costs import Cost
from tests.analysis.repositories import CONFIG, commit, write
from tests.support import ROOT

JOB = """\
import time
import torch

def transform(row):
    time.sleep({transform})
    return row

class Data(torch.utils.data.Dataset):
    def __init__(self, config):
        self.rows = torch.randn(16, 2)
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return transform(self.rows[index])

class Pause(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()
    @staticmethod
    def backward(context, gradient):
        time.sleep({backward})
        return gradient

class Gate(torch.nn.Module):
    def forward(self, values):
        return Pause.apply(values)

class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.blocks = torch.nn.Sequential(torch.nn.Linear(2, 2), Gate(), torch.nn.Linear(2, 1))
        self.ballast = bytearray(b"x") * {ballast}
    def forward(self, values):
        time.sleep(0.01)
        return self.blocks(values).square().mean() * {factor}
"""
GATE = "gate", "--base=HEAD", "--config=bench.yaml", "--threshold=20"


def job(transform=0, backward=0, ballast=0, factor=1):
    return {"work.py": JOB.format(**locals())}


@pytest.fixture
def project(repo, few_pairs, monkeypatch):
    write(repo, {**job(), "bench.yaml": CONFIG})
    commit(repo, "layers")
    few_pairs(2)
    seconds = dict.fromkeys(["phases", "functions", "operators"], 0.1)
    monkeypatch.setattr("ipubench.analysis.gate.explain._SECONDS", seconds)
    return repo


def names(rows, kind):
    return [row["name"] for row in rows if row["kind"] == kind]


def test_an_edited_line_shows_what_it_gained_and_an_unrelated_one_all_its_time():
    def turn(lines):
        costs = [
            Cost("function", f"train_one_epoch: {text}", size, "train.py") for text, size in lines.items()
        ]
        return Turn(1, sum(lines.values()), 0, costs=costs)

    base = turn({"loss = model(x).mean()": 0.05, "print(step)": 0.01, "optimizer.step()": 0.02})
    candidate = turn(
        {"loss = model(x.repeat(2, 1)).mean()": 0.09, "gc.collect()": 0.03, "optimizer.step()": 0.02}
    )
    rows = {
        after.name.partition(": ")[2]: (round(before.seconds, 3), round(after.seconds, 3))
        for before, after in _changes([(base, candidate)] * 6, 1, 0.06)
    }
    assert rows == {
        "loss = model(x.repeat(2, 1)).mean()": (0.05, 0.09),
        "gc.collect()": (0, 0.03),
        "print(step)": (0.01, 0),
    }


@pytest.mark.slow
def test_a_slower_backward_pass_is_traced_to_its_module(cli, project, tmp_path):
    write(project, job(backward=0.04))
    done = cli(*GATE, "--train_iterator.num_workers=0", "--markdown", tmp_path / "gate.md")
    rows = done.json["explanation"]
    assert done.code == 1 and done.json["failed"] == ["throughput"]
    assert [names(rows, kind)[0] for kind in ("phase", "module", "operator")] == [
        "backward",
        "blocks.1",
        "PauseBackward",
    ]
    changes = [abs(row["candidate_ms"] - row["base_ms"]) for row in rows]
    assert changes == sorted(changes, reverse=True) and changes[0] >= 35
    assert done.json["explained_percent"]["module"] > 50
    assert "blocks.1" in done.out and "blocks.1" in (tmp_path / "gate.md").read_text()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_slower_transform_in_a_worker_is_named_with_its_line(cli, project):
    write(project, job(transform=0.05))
    rows = cli(*GATE).json["explanation"]
    assert (names(rows, "phase")[0], names(rows, "function")[0]) == ("loader_wait", "transform (work.py:4)")


@pytest.mark.slow
def test_more_memory_and_another_loss_fail_a_gate_only_with_their_flags(cli, project):
    write(project, job(ballast=400 * 2**20, factor=0))
    done = cli(*GATE, "--memory-threshold=20", "--loss-tolerance=1", "--threshold=90", "--no-explain")
    assert (done.code, done.json["failed"]) == (1, ["memory", "loss"])
    assert done.json["loss"]["difference_percent"] == pytest.approx(100)
    assert done.json["loss"]["same_code_percent"] == 0
    assert "regression: peak host memory rose " in done.out


def test_the_profile_of_one_run_names_modules_and_the_loader_s_functions(cli, project, tmp_path):
    write(project, job(transform=0.02, backward=0.02))
    done = cli("train", "--config=bench.yaml", "--profile", tmp_path / "trace.json")
    rows = done.json["profile"]
    assert "blocks.1" in names(rows, "module") and "transform (work.py:4)" in names(rows, "function")
    assert done.json["phases"]["backward"] >= 0.02 and "blocks.1" in done.out
    assert len(re.findall(r"^  phases .* backward |phase +backward$", done.out, re.MULTILINE)) == 1
    assert "module blocks.1" in (tmp_path / "trace.json").read_text()


@pytest.fixture
def compare(cli, tmp_path):
    """Compares two runs a side. Each run's losses are those of the fixture, times its factor."""
    stored = json.loads((ROOT / "tests/fixtures/result_v1.json").read_text())

    def call(factors, *flags, memory=1, **changes):
        for at, factor in enumerate(factors):
            run = {**stored, "started": str(at), "losses": [loss * factor for loss in stored["losses"]]}
            if at > 1:
                run.update(peak_memory_bytes=stored["peak_memory_bytes"] * memory, **changes)
            write(tmp_path, {f"{'ab'[at // 2]}/{at}.json": json.dumps(run)})
        return cli("compare", "a", "b", *flags)

    return call


@pytest.mark.parametrize(
    ("factors", "flags", "code", "differs"),
    [
        ((1, 1, 1, 1), ["--loss-tolerance=0"], 0, False),
        ((1, 1, 0, 0), [], 0, True),
        ((1, 1, 1.02, 1.02), ["--loss-tolerance=5"], 0, True),
        ((1, 1, 1.02, 1.02), ["--loss-tolerance=1"], 1, True),
        ((1, 1.1, 1.02, 1.12), [], 0, False),
        ((1, 1.1, 1.02, 1.12), ["--loss-tolerance=1"], 3, False),
    ],
)
def test_losses_differ_only_beyond_what_the_same_code_shows(compare, factors, flags, code, differs):
    done = compare(factors, *flags)
    assert (done.code, done.json["loss"]["differs"], "The losses differ" in done.out) == (
        code,
        differs,
        differs,
    )


def test_a_limit_that_cannot_be_checked_does_not_pass(compare):
    done = compare((1, 1, 1, 1), "--loss-tolerance=1", losses=[])
    assert done.code == 3 and "could not be checked" in done.out


@pytest.mark.parametrize(
    ("flags", "code"), [([], 0), (["--memory-threshold=150"], 0), (["--memory-threshold=50"], 1)]
)
def test_memory_is_always_shown_and_fails_only_past_its_threshold(compare, flags, code):
    done = compare((1, 1, 1, 1), *flags, memory=2)
    assert (
        done.code == code and done.json["memory"]["host"]["change_percent"] == 100 and "+100.0%" in done.out
    )
