"""Datasets whose samples carry their own index, and ways to watch processes and shared memory."""

from __future__ import annotations

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

ROOT = Path(__file__).parents[2]
# Floats in a sample: enough for even a batch of one to lie in a recycled buffer.
WIDE = 16_384
FORKING = "import multiprocessing; multiprocessing.set_start_method('fork')\n"
MODES = {
    "in-process": {},
    "background": {"use_background_prefetcher": True},
    "threads": {"num_workers": 2, "worker_mode": "thread"},
    "processes": {"num_workers": 2},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=list(MODES))
both_kinds = pytest.mark.parametrize("worker_mode", ["thread", "process"])
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


class Numbered:
    """Sample i is (i, a tensor full of i). `trouble` maps an index to a function to call first."""

    def __init__(self, length, width=WIDE, trouble=None):
        self.length, self.width, self.trouble = length, width, trouble or {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.trouble:
            self.trouble[index]()
        return index, torch.full((self.width,), float(index))


class Sharded(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, self.length, info.num_workers) if info else range(self.length))


class Draws:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn(), torch.rand(()).item()


def indices(batch):
    """The indices of a batch of Numbered, after checking that its data is intact."""
    numbers, data = batch
    assert (data.numpy() == numbers.numpy()[:, None]).all()
    return numbers.tolist()


def order(batches):
    return [index for batch in batches for index in indices(batch)]


def lists(batches):
    return [batch.tolist() for batch in batches]


def hang():
    time.sleep(60)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Pids:
    """Each sample is the id of the process that loaded it."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return os.getpid(), torch.zeros(WIDE)


def arena_files():
    """Inode to path, for this process's open loader files."""
    files = [fd for fd in Path("/proc/self/fd").iterdir() if "ipubench-loader" in os.path.realpath(fd)]
    return {fd.stat().st_ino: fd for fd in files}


def start_script(source, *arguments, **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "app"), str(ROOT)])}
    return subprocess.Popen(
        [sys.executable, "-c", FORKING + source, *arguments],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **options,
    )
