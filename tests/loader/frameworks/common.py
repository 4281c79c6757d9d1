"""What the framework scripts share. Each rank runs every scenario, and writes what it saw as JSON."""

import json
import os
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import BatchSampler, Dataset, IterableDataset, RandomSampler, get_worker_info

import ipubench

LENGTH, BATCH = 33, 4
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
OWN_SPLIT = {"dp_rank": RANK, "dp_world_size": WORLD}
LOADERS = {"torch": torch.utils.data.DataLoader, "ipubench": ipubench.DataLoader}


class Points(Dataset):
    """Samples carry their index. With `noisy`, they also draw from all three global generators."""

    def __init__(self, noisy=False):
        self.noisy = noisy

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(()).item() if self.noisy else 0.0
        x = torch.tensor([index / LENGTH, index % 3, 1.0 + noise])
        return {"index": index, "x": x, "labels": torch.tensor(index % 2.0)}


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return map(Points().__getitem__, range(info.id, LENGTH, info.num_workers) if info else range(LENGTH))


class OwnBatchSampler(BatchSampler):
    pass


# Arguments that both loaders take.
CASES = {
    "in order": lambda: {"dataset": Points(), "batch_size": BATCH},
    "shuffled": lambda: {"dataset": Points(noisy=True), "batch_size": BATCH, "shuffle": True},
    "workers": lambda: {**CASES["shuffled"](), "num_workers": 1, "drop_last": True},
    "persistent": lambda: {**CASES["shuffled"](), "num_workers": 1, "persistent_workers": True},
    "sampler": lambda: {"dataset": Points(), "batch_size": BATCH, "sampler": RandomSampler(Points())},
    "batch sampler": lambda: {
        "dataset": Points(),
        "batch_sampler": OwnBatchSampler(RandomSampler(Points()), BATCH, False),
    },
    "iterable": lambda: {"dataset": Stream(), "batch_size": BATCH},
}
# Arguments that only ipubench takes.
OWN_CASES = {
    "seed": lambda: {**CASES["shuffled"](), "seed": 5},
    "background": lambda: {
        **CASES["in order"](),
        "use_background_prefetcher": True,
        "persistent_workers": True,
        "timeout": 100,
    },
    "dp": lambda: {**CASES["shuffled"](), **OWN_SPLIT},
    "dp sampler": lambda: {**CASES["sampler"](), **OWN_SPLIT},
    "dp batch sampler": lambda: {**CASES["batch sampler"](), **OWN_SPLIT},
    "dp iterable": lambda: {**CASES["iterable"](), **OWN_SPLIT},
}


def makers():
    """Yield a name and a function that makes the loader, for every case and each loader that takes it."""
    for case, arguments in {**CASES, **OWN_CASES}.items():
        for name in LOADERS if case in CASES else ["ipubench"]:
            yield f"{case}/{name}", lambda kind=LOADERS[name], arguments=arguments: kind(**arguments())


class Net(torch.nn.Module):
    """Dropout makes the weights depend on every draw from torch's global generator, the loader's included."""

    def __init__(self, dropout=0.2):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 4), torch.nn.Dropout(dropout), torch.nn.Linear(4, 1)
        )
        self.batches, self.inputs = [], []

    def forward(self, index, x, labels):
        self.batches.append(index.tolist())
        self.inputs += x[:, 2].tolist()
        outputs = self.layers(x)[:, 0]
        return {"loss": (outputs - labels).square().mean(), "seen": index}

    def report(self, **more):
        weights = torch.nn.utils.parameters_to_vector(self.parameters()).tolist()
        return {"batches": self.batches, "inputs": self.inputs, "weights": weights, **more}


def seed_everything():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def message_of(action):
    """The error that `action` raises, or else its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            action()
        except ValueError as error:
            return f"error: {error}"
    return " ".join(f"warning: {warning.message}" for warning in caught)


def main(scenarios):
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    (folder / f"rank{RANK}.json").write_text(json.dumps(dict(scenarios(folder))))
