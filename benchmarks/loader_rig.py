"""What the loader benchmarks share: datasets that can be checked, and one process per contender."""

from __future__ import annotations

import contextlib
import multiprocessing
import re
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

from benchmarks.turns import ratio, take_turns

STEP = 288
FRAMES, BINS, LABELS = 1220, 80, 48
STEP_BYTES = STEP * (FRAMES * BINS * 2 + 2 * LABELS * 8)


class Rows:
    """Row `index` of a table, wrapping round. The first value of a row is its number."""

    def __init__(self, rows, shape, dtype, length):
        # NumPy, because a process that has run a parallel torch operation cannot safely be forked.
        table = np.random.default_rng(0).random((rows, *shape), np.float32).astype(dtype)
        table.reshape(rows, -1)[:, 0] = np.arange(rows)
        self.array, self.table, self.length = table, torch.from_numpy(table), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.table[index % len(self.table)]

    def check(self, batch, start):
        """Every row's number and last value, and one row in full. Returns the number of samples."""
        got = batch.numpy().reshape(len(batch), -1)
        rows = np.arange(start, start + len(got)) % len(self.array)
        want = self.array.reshape(len(self.array), -1)
        probe = start // len(got) % len(got)
        whole = got[probe].tobytes() == want[rows[probe]].tobytes()
        if not (whole and (got[:, 0] == rows).all() and (got[:, -1] == want[rows, -1]).all()):
            raise AssertionError(f"wrong data in the batch that starts at sample {start}")
        return len(got)


class Reference(Rows):
    """The reference step. Its 1,201 distinct samples (224 MiB) are more than a cache holds."""

    def __init__(self, steps):
        super().__init__(1201, (FRAMES, BINS), np.float16, steps * STEP)
        self.features = self.table.unbind()
        self.target = torch.from_numpy(np.ones(LABELS, np.int64))

    def __getitem__(self, index):
        return index, self.features[index % len(self.features)], FRAMES, self.target, self.target, LABELS

    def check(self, batch, start):
        return super().check(batch[1], start)


def timed_pass(dataset, batches):
    """Samples per second over a whole pass, from `iter` to the end."""
    begin, samples = time.perf_counter(), 0
    for batch in batches:
        samples += dataset.check(batch, samples)
    seconds = time.perf_counter() - begin
    if samples != len(dataset):
        raise AssertionError(f"{samples} samples arrived, of {len(dataset)}")
    return samples / seconds


def passes_over(dataset, loader_class, *args, **settings):
    """A contender: a function that sets a loader up and returns the function that times one pass."""

    def set_up():
        loader = loader_class(dataset, *args, **settings)
        return lambda: timed_pass(dataset, loader)

    return set_up


def race(contenders, rounds):
    """Each contender has its own process, and so its own heap. A first pass of each is not counted."""
    with contextlib.ExitStack() as stack:
        remote = {name: stack.enter_context(in_own_process(set_up)) for name, set_up in contenders.items()}
        for run in remote.values():
            run()
        return take_turns(remote, rounds)


def best_ratio(rates, ours, theirs):
    """The ratio between the fastest of two groups of contenders."""
    fastest = [max(names, key=lambda name: median(rates[name])) for names in (ours, theirs)]
    return ratio(rates, *fastest)


@contextlib.contextmanager
def in_own_process(set_up):
    here, there = multiprocessing.Pipe()

    def serve():
        run = set_up()
        while there.recv():
            there.send(run())

    def call():
        here.send(True)
        return here.recv()

    process = multiprocessing.get_context("fork").Process(target=serve)
    with there:
        process.start()
    try:
        yield call
    finally:
        if process.is_alive():
            here.send(False)
        process.join()


def footprint():
    """Bytes of this process and its workers, with shared pages counted once (Linux).

    Libraries are left out: their share changes whenever another program loads them.
    """
    me = psutil.Process()
    rollups = (Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in [me, *me.children(True)])
    sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", "".join(rollups))
    if not sizes:
        raise SystemExit("measuring memory needs Linux 5.3 or later")
    return 1024 * sum(map(int, sizes))
