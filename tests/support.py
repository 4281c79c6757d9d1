"""Real processes for tests, and a way to find any that are left behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
STAND_IN = ROOT / "tests/standin"
IPUBENCH = [sys.executable, "-m", "ipubench"]
TINY = {
    "encoder": {
        "input_size": 16,
        "max_len": 64,
        "output_size": 16,
        "attention_heads": 2,
        "linear_units": 16,
        "num_blocks": 2,
        "dropout_rate": 0,
        "positional_dropout_rate": 0,
    },
    "decoder": {
        "vocab_size": 20,
        "max_len": 5,
        "attention_heads": 2,
        "linear_units": 16,
        "num_blocks": 1,
        "dropout_rate": 0,
        "positional_dropout_rate": 0,
    },
    "train_dataset": {"dtype": "FLOAT32"},
    "train_iterator": {"batch_size": 2, "num_workers": 0},
    "scheduler": {"warmup_steps": 5},
    "benchmark": {"backend": "cpu", "steps": 5, "warmup_steps": 1},
}


def workload(dataset=None, model=None):
    """Flags that name callables in tests/user_code.py."""
    names = {"dataset": dataset, "model": model}
    return [f"--workload.{key}=tests.user_code:{name}" for key, name in names.items() if name]


class Processes:
    """Starts commands with a mark in their environment, which all their descendants inherit."""

    def __init__(self, folder):
        self.folder = folder
        self._mark = uuid.uuid4().hex

    def start(self, command, **variables):
        path = os.pathsep.join([str(ROOT / "app"), str(ROOT), os.environ.get("PYTHONPATH", "")])
        return subprocess.Popen(
            [str(word) for word in command],
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": path.rstrip(os.pathsep), "TEST_MARK": self._mark, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, command, **variables):
        """The exit code and the output."""
        process = self.start(command, **variables)
        output = process.communicate(timeout=240)[0]
        return process.returncode, output

    def alive(self):
        """Process id to status. Plain values, since a process may end as soon as it has been seen."""
        found = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.environ().get("TEST_MARK") == self._mark:
                    found[pid] = process.status()
        return found

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        deadline = time.monotonic() + (0 if failure else 30)
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        left = self.alive()
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert failure or not left, f"processes were left: {left}"


def read_until(process, text):
    lines = []
    for line in process.stdout:
        if text in line:
            return
        lines.append(line)
    raise AssertionError(f"{text!r} never came:\n{''.join(lines)}")
