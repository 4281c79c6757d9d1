"""Against torch's DataLoader with the same workers: large samples, tiny ones and expensive ones.

python -m benchmarks.loader_workers [--rounds N]
"""

from __future__ import annotations

import argparse
import sys
import time

import numpy as np
from torch.utils.data import DataLoader as TorchLoader

from benchmarks.loader_rig import STEP, Reference, Rows, passes_over, race
from benchmarks.turns import Targets, ratio
from ipubench.host.cores import usable_cores
from ipubench.loader import DataLoader


def spin(count):
    total = 0
    for number in range(count):
        total += number * number
    return total


class Expensive(Rows):
    """Each sample costs about 1 ms of pure Python: a fixed amount of work, not a wait on the clock."""

    def __init__(self, length):
        super().__init__(length, (64,), np.float32, length)
        begin = time.process_time()
        spin(2_000_000)
        self.count = round(2_000 / (time.process_time() - begin))

    def __getitem__(self, index):
        spin(self.count)
        return super().__getitem__(index)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    workers = {"num_workers": usable_cores(), "persistent_workers": True}
    tiny, targets = Rows(64_000, (64,), np.float32, 64_000), Targets()
    for name, dataset, batch_size, settings, target, turns in [
        ("reference step, process workers", Reference(30), STEP, workers, 4, rounds),
        ("64 floats, in-process", tiny, 64, {}, 1, 3 * rounds),
        ("64 floats, process workers", tiny, 64, workers, 2, rounds),
        ("1 ms of Python, process workers", Expensive(512), 32, workers, 0.95, 3 * rounds),
    ]:
        print(f"{name}, batches of {batch_size}: samples/s")
        contenders = {
            "ipubench": passes_over(dataset, DataLoader, batch_size, **settings),
            "torch": passes_over(dataset, TorchLoader, batch_size, **settings),
            "ipubench with a seed": passes_over(dataset, DataLoader, batch_size, seed=0, **settings),
        }
        rates = race(contenders, turns)
        targets.at_least(f"{name}: ipubench / torch", ratio(rates, "ipubench", "torch"), target)
        # No target: torch's loader has nothing like reseeding three generators for every batch.
        print(f"       with a seed: {ratio(rates, 'ipubench with a seed', 'torch'):.3g}")
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
