"""Real repositories and processes. The workloads sleep, so their speed hardly depends on the machine's load."""

import math
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import psutil
import pytest

from ipubench import load_config
from ipubench.analysis.gate import run as gate
from ipubench.analysis.gate.checkout import check_out
from ipubench.errors import RunError
from ipubench.measure import planted
from ipubench.trials import pairs as turns
from ipubench.trials.client import OutOfTime, TrialSpec, Turn
from tests.support import IPUBENCH, ROOT, Processes

WORK = """\
import time
import torch

class Data(torch.utils.data.Dataset):
    def __init__(self, config): pass
    def __len__(self): return 64
    def __getitem__(self, index):
        time.sleep({load})
        return torch.ones(2)

class Model(torch.nn.Linear):
    def __init__(self, config): super().__init__(2, 1)
    def forward(self, values):
        time.sleep({compute})
        return super().forward(values).mean()
"""
CONFIG = """\
workload: {dataset: "work:Data", model: "work:Model"}
train_iterator: {batch_size: 1, num_workers: 1}
train_dataset: {dtype: FLOAT32}
benchmark: {backend: cpu, steps: 5}
"""
GATE = "gate", "--base", "HEAD", "--config", "bench.yaml", "--threshold", "20"
SELF_TEST = "gate", "--self-test", "--config", "bench.yaml"


def git(folder, *words):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    return subprocess.run(
        ["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


def commit(folder, message="first"):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", message)


def write_work(folder, load=0.0, compute=0.03):
    (folder / "work.py").write_text(WORK.format(load=load, compute=compute))


def snapshot(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


@pytest.fixture
def repo(cli, tmp_path, monkeypatch):
    folder = tmp_path / "repo"
    folder.mkdir()
    git(folder, "init", "-q")
    (folder / "bench.yaml").write_text(CONFIG)
    write_work(folder)
    commit(folder, "<b>first</b> | @someone")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("ipubench.trials.pairs._PAIR_SECONDS", (1.0, 1.0))
    return folder


@pytest.fixture
def one_pair(monkeypatch):
    all_pairs = gate.fresh_pairs
    monkeypatch.setattr(gate, "fresh_pairs", lambda *given: iter([next(all_pairs(*given))]))


def test_prefetching_does_not_hide_a_slower_loader(cli, repo, tmp_path):
    write_work(repo, load=0.05, compute=0.001)
    commit(repo, "<b>second</b> | @someone")
    write_work(repo, load=0.2, compute=0.001)
    before = snapshot(repo)
    done = cli(
        *GATE, "--max-seconds=280", "--junit", tmp_path / "gate.xml", "--markdown", tmp_path / "gate.md"
    )
    assert (done.code, done.json["verdict"], done.json["cause"]) == (1, "regression", "loader")
    assert done.json["interval"][0] <= done.json["change_percent"] <= done.json["interval"][1] < 0
    assert done.json["base"]["samples_per_sec"] < 1.1 / 0.05
    assert done.json["candidate"]["samples_per_sec"] < 1.1 / 0.2
    assert snapshot(repo) == before
    assert ElementTree.parse(tmp_path / "gate.xml").find("testsuite/testcase/failure") is not None
    assert "&lt;b&gt;second&lt;/b&gt; \\| @&#8203;someone" in (tmp_path / "gate.md").read_text()


def test_the_self_test_really_slows_one_side(cli, repo, one_pair):
    done = cli(*SELF_TEST, "--threshold", "90")
    assert (done.code, done.json["planted_percent"]) == (3, 95)
    *others, slowed = (
        done.json[half][side]["samples_per_sec"]
        for half in ("unchanged", "planted")
        for side in ("base", "candidate")
    )
    assert slowed < 0.05 / 0.03 < min(others)


@pytest.mark.parametrize(
    ("noise", "seen", "verdicts", "code"),
    [
        pytest.param(0.005, 1, ["pass", "regression"], 0, id="quiet"),
        pytest.param(0.3, 1, ["inconclusive", "inconclusive"], 3, id="noisy"),
        pytest.param(0.005, 0, ["pass", "pass"], 3, id="blind to the plant"),
    ],
)
def test_the_self_test_judges_the_machine(cli, repo, monkeypatch, noise, seen, verdicts, code):
    def simulated(_runner, _base, other, _deadline):
        seconds = 1 / (1 - seen * float(other.variables.get(planted.VARIABLE, 0)))
        for offset in [noise, -noise] * 4:
            yield turns.Pair.of([(Turn(10, 1, 0), Turn(10, seconds * math.exp(offset), 0))])

    monkeypatch.setattr(gate, "fresh_pairs", simulated)
    done = cli(*SELF_TEST)
    assert [done.json[half]["verdict"] for half in ("unchanged", "planted")] == verdicts
    assert (done.code, done.json["can_gate"]) == (code, code == 0)
    assert done.json["planted"]["cause"] == ("device" if code == 0 else None)


def test_several_instances_alternate_whole_runs_with_their_own_overrides(cli, repo, one_pair):
    done = cli(*GATE, "--instances", "2", "--candidate.train_iterator.batch_size", "32")
    assert (done.code, done.json["method"]) == (3, "whole runs")
    assert done.json["change_percent"] > 100
    assert done.json["differences"] == ["train_iterator.batch_size: 1 -> 32"]


def test_an_ipu_is_never_held_by_two_processes(cli, repo, sdk):
    spec, deadline = (
        TrialSpec("base", repo / "bench.yaml", {"benchmark.backend": "ipu"}),
        time.monotonic() + 200,
    )
    runner = turns.TrialRunner([spec])
    with runner.open([spec, spec], deadline) as (trial, _):
        assert runner.whole_runs and trial.turn(1, deadline).samples == 5 and trial.backend == "ipu"


@pytest.mark.parametrize(
    ("compute", "cause"), [("1 / 0", "work.py, line"), ("__import__('os').abort()", "SIGABRT")]
)
def test_a_candidate_that_crashes_is_neither_a_pass_nor_slower(cli, repo, compute, cause):
    write_work(repo, compute=compute)
    commit(repo)
    done = cli(*GATE, "--base", "HEAD~1", "--candidate", "HEAD")
    assert done.code == 5 and "candidate" in done.err and cause in done.err and done.json is None


def test_a_candidate_that_hangs_is_not_inconclusive(monkeypatch):
    def hang(*_):
        raise OutOfTime("candidate", waited)

    monkeypatch.setattr(turns, "_pair", hang)
    runner, waited = SimpleNamespace(longest_answer=8.0), 10.0
    assert list(turns.fresh_pairs(runner, None, None, 0)) == []
    waited = 170.0
    with pytest.raises(RunError, match="candidate hangs"):
        list(turns.fresh_pairs(runner, None, None, 0))


def test_a_new_config_extends_each_revisions_own(repo, tmp_path):
    (repo / "new.yaml").write_text("extends: bench.yaml")
    (repo / "bench.yaml").write_text(CONFIG.replace("batch_size: 1", "batch_size: 9"))
    spec = gate._inside(check_out(repo, "HEAD", tmp_path / "a"), TrialSpec("base", repo / "new.yaml", {}))
    assert load_config(spec.config).train_iterator.batch_size == 1


def test_no_time_is_inconclusive(cli, repo):
    done = cli(*GATE, "--max-seconds", "0.2")
    assert (done.code, done.json["verdict"], done.json["change_percent"]) == (3, "inconclusive", None)


def test_bad_set_ups(cli, repo, tmp_path, monkeypatch):
    assert "nowhere is not a revision" in cli(*GATE, "--base", "nowhere").err
    assert "takes no --base.KEY" in cli("gate", "--self-test", "--base.optimizer.lr=1").err
    done = cli(*GATE, "--base.optimizer.lr", "fast")
    assert done.code == 2 and "base: command line: optimizer.lr" in done.err
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert "in a git repository" in cli("gate", "--base", "HEAD").err


def test_in_its_own_repository_each_side_runs_its_own_code(cli, repo):
    shutil.copytree(ROOT / "app", repo / "app", ignore=shutil.ignore_patterns("__pycache__"))
    trial = repo / "app/ipubench/trials/protocol.py"
    current = trial.read_text()
    trial.write_text(current.replace("PROTOCOL = 1", "PROTOCOL = 0"))
    commit(repo)
    trial.write_text(current)
    done = cli(*GATE)
    assert done.code == 2 and "base: this revision speaks trial protocol 0" in done.err


def test_checkouts(repo, tmp_path, monkeypatch):
    for name, text in {
        ".gitignore": "corpus/\n",
        "corpus/a.wav": "sound",
        "src/lib.py": "old",
        "gone.py": "",
    }.items():
        (repo / name).parent.mkdir(exist_ok=True)
        (repo / name).write_text(text)
    commit(repo)
    (repo / "src/lib.py").write_text("new")
    (repo / "gone.py").rename(repo / "untracked.py")
    monkeypatch.syspath_prepend(repo / "src")
    old, new = check_out(repo, "HEAD", tmp_path / "a"), check_out(repo, None, tmp_path / "b")
    assert [(one.imports()[0] / "lib.py").read_text() for one in (old, new)] == ["old", "new"]
    assert [(one.root / "corpus/a.wav").read_text() for one in (old, new)] == ["sound", "sound"]
    assert [(one.root / "gone.py").exists() for one in (old, new)] == [True, False]
    assert [(one.root / "untracked.py").exists() for one in (old, new)] == [False, True]


@pytest.fixture
def scratch():
    """Shorter than tmp_path, under which multiprocessing's sockets would exceed the limit on their paths."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_gate_leaves_nothing(repo, scratch, number):
    before = snapshot(repo)
    with Processes(repo) as processes, processes.start([*IPUBENCH, *GATE], TMPDIR=str(scratch)) as process:
        while psutil.STATUS_STOPPED not in processes.alive().values():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.1)
        os.kill(process.pid, number)
        assert process.wait() == (130 if number == signal.SIGINT else -number)
    assert snapshot(repo) == before
    assert number == signal.SIGKILL or not list(scratch.glob("ipubench*"))
