"""Version 1 of the trial protocol, frozen as the first release spoke it. Never edit the two peers below."""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import time

import pytest

from ipubench.errors import InputError, RunError
from ipubench.jobs.config.job import ConfigJob
from ipubench.jobs.trial import TrialInfo
from ipubench.trials.runner import TrialRunner
from ipubench.trials.whole_runs import WholeRuns
from tests.support import ROOT

FROZEN_SERVER = """
import json, sys, time
from multiprocessing.connection import Connection

with Connection(int(sys.argv[1])) as channel:
    def send(**message):
        channel.send_bytes(json.dumps(message).encode())

    request = json.loads(channel.recv_bytes())
    assert request["protocol"] == 1 and isinstance(request["config"], str)
    fate = request["overrides"].get("fate")
    if fate == "exclusive":
        send(exclusive=True)
    elif fate in ("bad input", "failure"):
        send(error=fate, bad_input=fate == "bad input")
    else:
        send(stride=2, step_seconds=0.5, backend="cpu", config={"benchmark": {"steps": None}})
        while True:
            steps = json.loads(channel.recv_bytes())["steps"]
            time.sleep(0.3)  # it discards prefetched batches without saying so
            send(samples=3 * steps, seconds=0.01 * steps, loader_seconds=0.001)
"""


@contextlib.contextmanager
def frozen_client():
    """Yields a function that sends a message to today's trial and returns the answer."""
    near, far = multiprocessing.Pipe()
    command = [sys.executable, "-m", "ipubench.trial", str(far.fileno())]
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "app")}
    with near, subprocess.Popen(command, env=variables, pass_fds=[far.fileno()]) as process:
        far.close()

        def ask(**message):
            near.send_bytes(json.dumps(message).encode())
            return json.loads(near.recv_bytes())

        try:
            yield ask
        finally:
            process.kill()


def test_a_first_release_gate_drives_todays_trial(tiny):
    with frozen_client() as ask:
        ready = ask(protocol=1, config=str(tiny), overrides={"train_iterator.batch_size": "3"})
        assert not ready.get("exclusive") and "error" not in ready
        assert ready["stride"] >= 1 and ready["step_seconds"] > 0 and ready["backend"] == "cpu"
        assert ready["config"]["train_iterator"]["batch_size"] == 3
        for steps in (1, 4):
            turn = ask(steps=steps)
            assert turn["samples"] == 3 * steps and 0 <= turn["loader_seconds"] < turn["seconds"]


def test_a_first_release_gate_understands_todays_errors(tiny):
    with frozen_client() as ask:
        answer = ask(protocol=1, config=str(tiny), overrides={"optimizer.lr": "fast"})
    assert answer["bad_input"] is True and "optimizer.lr" in answer["error"]


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old/ipubench").mkdir(parents=True)
    main = "import sys; print('ipubench: no such key', file=sys.stderr); sys.exit(2)"
    for name, text in {"__init__.py": "", "trial.py": FROZEN_SERVER, "__main__.py": main}.items():
        (tmp_path / "old/ipubench" / name).write_text(text)
    return lambda **overrides: ConfigJob(
        "base", file=tmp_path / "bench.yaml", overrides=overrides, imports=[tmp_path / "old"]
    )


def test_todays_gate_drives_a_first_release_trial(old):
    deadline = time.monotonic() + 200
    with contextlib.closing(TrialRunner([old()])) as runner:
        with runner.open([old()], deadline) as (trial,):
            assert (trial.stride, trial.step_seconds) == (2, 0.5)
            assert trial.info == TrialInfo("cpu", {"benchmark": {"steps": None}})
            turn = trial.turn(4, deadline)
            assert (turn.samples, turn.seconds, turn.loader_seconds, turn.steps) == (12, 0.04, 0.001, 4)
            assert turn.untimed_seconds > 0.2
        for fate, kind in (("bad input", InputError), ("failure", RunError)):
            with pytest.raises(kind, match=f"base: {fate}"), runner.open([old(fate=fate)], deadline):
                pass
        with runner.open([old(fate="exclusive")], deadline):
            assert runner.whole_runs


def test_a_whole_run_reports_its_error_as_data_and_an_old_one_by_its_log(old, tiny):
    deadline = time.monotonic() + 200
    with pytest.raises(InputError) as new:
        WholeRuns(ConfigJob("base", file=tiny, overrides={"optimizer.lr": "ipubench: fast"})).turn(
            1, deadline
        )
    assert new.value.reason.startswith("command line: optimizer.lr")
    with pytest.raises(InputError, match="status 2\nipubench: no such key"):
        WholeRuns(old()).turn(1, deadline)
