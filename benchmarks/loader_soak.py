"""Many epochs with early breaks must leave memory, open files and shared memory flat (Linux).

python -m benchmarks.loader_soak [--batches N]
"""

from __future__ import annotations

import argparse
import os
import random
import sys
from pathlib import Path

import numpy as np
import psutil

from benchmarks.loader_rig import Rows, footprint
from benchmarks.turns import Targets
from ipubench.loader import DataLoader

MIB = 2**20
BATCH, BATCHES_IN_EPOCH = 4, 1000
MODES = {
    "in-process": {},
    "threads": {"num_workers": 2, "worker_mode": "thread"},
    "processes": {"num_workers": 2},
    "persistent processes": {"num_workers": 2, "persistent_workers": True},
}


def shared_bytes():
    """What the loader's shared-memory files really occupy, mapped or not."""
    files = [fd for fd in Path("/proc/self/fd").iterdir() if "memfd:" in os.path.realpath(fd)]
    return sum(fd.stat().st_blocks * 512 for fd in files)


def soak(dataset, settings, batches):
    """Readings of (memory, open files, shared memory), taken once an epoch while it is under way."""
    chance, readings, done = random.Random(0), [], 0
    with DataLoader(dataset, BATCH, seed=0, **settings) as loader:
        while done < batches:
            stop_at, kept = chance.choice([None, chance.randrange(20, BATCHES_IN_EPOCH)]), []
            for number, batch in enumerate(loader):
                dataset.check(batch, number * BATCH)
                done += 1
                if number == 19:
                    readings.append((footprint(), psutil.Process().num_fds(), shared_bytes()))
                if number % 50 == 49:  # makes the pool grow, and shrink again in the next epoch
                    kept.append(batch)
                if number == stop_at:
                    break
            for count, batch in enumerate(kept):
                dataset.check(batch, (50 * count + 49) * BATCH)
    return np.array(readings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100_000, help="for each kind of worker")
    batches = parser.parse_args().batches
    dataset, targets = Rows(101, (8192,), np.float32, BATCH * BATCHES_IN_EPOCH), Targets()
    for name, settings in MODES.items():
        readings = soak(dataset, settings, batches)
        print(f"{name}: {batches:,} batches of 128 KiB in {len(readings)} epochs")
        _, early, _, late = (quarter.max(axis=0) for quarter in np.array_split(readings, 4))
        memory, files, shared = late - early
        targets.at_most(f"{name}: MiB of memory gained", memory / MIB, 4)
        targets.at_most(f"{name}: open files gained", files, 0)
        targets.at_most(f"{name}: MiB of shared memory gained", shared / MIB, 0.25)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
