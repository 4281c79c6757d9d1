"""Gates and diagnoses of real scripts in which something goes on while a side is frozen.

The scripts sleep, so their true rates are known whatever the machine is doing.
"""

import os
import shlex
import sys
import textwrap
import uuid

import pytest

from ipubench.host.cores import cgroups
from tests.analysis.repositories import write
from tests.support import IPUBENCH, Processes

pytestmark = pytest.mark.slow
SCRIPT = """\
import fcntl, itertools, os, queue, signal, sys, threading, time
import numpy, torch
SLOW = sys.argv[1] == "slow"
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
batches = itertools.repeat(torch.randn(2, 2))
def extra():
    pass
{setup}
for batch in batches:
    time.sleep(0.02)
    model(batch).square().mean().backward()
    optimizer.step()
    extra()
"""
SIDES = (
    "--base-command",
    shlex.join([sys.executable, "train.py", "fast"]),
    "--",
    sys.executable,
    "train.py",
    "slow",
)
SLOWER = "def extra():\n    time.sleep(0.06 * SLOW)\n"
READS_AHEAD = """
ready, rows = queue.Queue(1), next(batches)
def read():
    while True:
        time.sleep(0.04 if SLOW else 0.02)
        ready.put(rows)
def next_batch():
    return ready.get()
threading.Thread(target=read, daemon=True).start()
batches = (next_batch() for _ in itertools.count())
"""


def script(setup):
    return {"train.py": SCRIPT.format(setup=textwrap.dedent(setup))}


@pytest.fixture
def gate(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("ipubench.trials.free_plan._FREE_SHARE", 0.01)
    monkeypatch.setattr("ipubench.trials.pairs._SHORT_SECONDS", (1.0, 1.0))

    def call(setup, *flags, explain=False):
        write(tmp_path, script(setup))
        done = cli("gate", "--max-seconds=300", *flags, *([] if explain else ["--no-explain"]), *SIDES)
        assert done.code == 1, done.out + done.err
        return done

    return call


def test_a_thread_s_longer_read_is_caught_at_its_size(gate):
    done = gate(READS_AHEAD, "--threshold=15", "--steps=40", explain=True)
    assert done.json["method"] == "free runs" and -52 < done.json["change_percent"] < -35, done.out
    assert "next_batch (train.py" in done.out and "ruled out" not in done.out


def test_tune_finds_a_gain_that_lies_in_a_thread_s_read(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("ipubench.trials.free_plan._FREE_SHARE", 0.01)
    monkeypatch.setattr("ipubench.trials.pairs._SHORT_SECONDS", (1.0, 1.0))
    write(tmp_path, script(READS_AHEAD))
    done = cli("tune", "--vary=read=slow,fast", "--steps=40", "--", sys.executable, "train.py", "{read}")
    assert done.json["outcome"] == "faster" and done.json["confirmation"]["change_percent"] > 40, done.out


def test_a_timer_is_not_overstated(gate):
    setup = """
    last = time.time()
    def extra():
        global last
        if SLOW and time.time() - last > 0.2:
            time.sleep(0.04)
            last = time.time()
    """
    assert -23 < gate(setup).json["change_percent"] < -9


def test_a_worker_s_long_read_is_caught_at_its_size(gate):
    setup = """
    class Remote(list):
        def __getitem__(self, index):
            time.sleep(0.3 if SLOW else 0.15)
            return torch.randn(2, 2)
    batches = torch.utils.data.DataLoader(Remote(range(10_000)), batch_size=None, num_workers=1)
    """
    assert gate(setup, "--steps=10").json["change_percent"] == pytest.approx(-50, abs=5)


def test_a_commit_that_only_adds_page_faults_is_caught(gate):
    setup = """
    kept = [numpy.ones(2**17) for _ in range(200)]
    def extra():
        for block in [numpy.empty(2**17) for _ in kept] if SLOW else kept:
            block[::512] = 1
    """
    done = gate(setup, "--steps=30")
    assert done.json["change_percent"] < -25, done.out


def test_a_wait_in_each_short_epoch_is_a_regression_outside_the_model(gate):
    setup = """
    def epochs(loader):
        while True:
            yield from loader
            time.sleep(1 * SLOW)
    batches = epochs(torch.utils.data.DataLoader(torch.randn(40, 2), 2))
    """
    done = gate(setup, "--steps=60")
    assert done.json["change_percent"] < -50 and "less than the threshold" not in done.out
    assert done.json["cause"] == "other" and "outside the loader and the model" in done.out


@pytest.mark.parametrize(
    "setup",
    [
        "lock = open('lock'); fcntl.flock(lock, fcntl.LOCK_EX)\n" + SLOWER,
        "signal.signal(signal.SIGALRM, lambda *_: os._exit(143))\n" + SLOWER + "    signal.alarm(2)",
        SLOWER + "    if time.time() > start + 2:\n        sys.exit()\nstart = time.time()",
    ],
    ids=["a blocking lock", "a watchdog", "a time limit"],
)
def test_a_script_that_turns_would_block_or_end_gets_a_verdict(gate, tmp_path, setup):
    write(tmp_path, {"lock": ""})
    assert gate(setup, "--share=lock", "--steps=8", "--threshold=20").json["change_percent"] < -60


def test_a_crash_beyond_a_whole_run_s_steps_is_not_hidden_by_falling_back(cli, tmp_path):
    setup = "steps = itertools.count()\ndef extra():\n    assert not SLOW or next(steps) < 55, 'too late'"
    write(tmp_path, script(setup))
    done = cli("gate", *SIDES)
    assert done.code == 5 and "candidate" in done.err and "too late" in done.err


@pytest.fixture
def limited_group():
    """A memory cgroup of 2 GiB, inside this process's own."""
    groups = [group for group in cgroups("memory") if (group / "memory.stat").exists()]
    group = max(groups, key=lambda path: len(path.parts), default=None)
    if not (group and os.access(group, os.W_OK)):
        pytest.skip("needs a memory cgroup that can be changed")
    group /= f"test-{uuid.uuid4().hex}"
    group.mkdir()
    try:
        if not (limits := [*group.glob("memory.max"), *group.glob("memory.limit_in_bytes")]):
            pytest.skip("this cgroup does not pass its memory controller on")
        limits[0].write_text(str(2 * 2**30))
        yield group
    finally:
        group.rmdir()


def test_a_second_copy_that_would_not_fit_is_never_started(tmp_path, limited_group):
    write(tmp_path, script("held = b'1' * int(1.05 * 2**30)\n" + SLOWER))
    enter = "sh", "-c", f'echo $$ > {limited_group}/cgroup.procs && exec "$@"', "sh"
    with Processes(tmp_path) as processes:
        code, output = processes.run([*enter, *IPUBENCH, "gate", "--steps=8", "--threshold=20", *SIDES])
    assert code == 1 and "in whole runs" in output, output
    events = [*limited_group.glob("memory.events"), *limited_group.glob("memory.oom_control")]
    assert "oom_kill 0" in events[0].read_text()


def test_a_diagnosis_gives_waits_their_true_order_and_sizes(cli, tmp_path):
    source = """\
    import time, torch
    class Model(torch.nn.Linear):
        def forward(self, rows):
            time.sleep(0.021 * self.training)
            return super().forward(rows)
    def score(outputs):
        time.sleep(0.025)
    def save_checkpoint():
        time.sleep(0.033 * 8)
    model = Model(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train, held_out = (torch.utils.data.DataLoader(torch.randn(16, 2), 2) for _ in range(2))
    while True:
        model.train()
        for batch in train:
            model(batch).square().mean().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for batch in held_out:
                score(model(batch))
        save_checkpoint()
    """
    write(tmp_path, {"train.py": textwrap.dedent(source)})
    done = cli("diagnose", "--", sys.executable, "train.py")
    times = {
        row["name"].split()[0].rpartition(".")[2]: row["ms"] for row in done.json["profile"] if row["phase"]
    }
    assert [times[name] for name in ("save_checkpoint", "score", "forward")] == pytest.approx(
        [33, 25, 21], rel=0.2
    )
    assert [cause["where"].split()[0] for cause in done.json["causes"][:2]] == ["save_checkpoint", "score"]
