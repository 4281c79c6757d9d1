"""What the example scripts share. Each writes down the samples of every weight update, for the tests to compare."""

import json
import os
import time

import torch
from torch import nn


def seconds(name):
    return float(os.environ.get(name, 0))


def rank():
    names = "RANK", "SLURM_PROCID", "PMI_RANK", "OMPI_COMM_WORLD_RANK"
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if seconds("SAMPLE_SECONDS"):
            time.sleep(seconds("SAMPLE_SECONDS"))
        return {"x": self.rows[index], "labels": self.rows[index].sum(0, keepdim=True)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))

    def forward(self, x, labels):
        time.sleep(seconds("FORWARD_SECONDS"))
        if self.training:
            Ledger.samples += len(x)
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


class Ledger:
    samples = 0

    @classmethod
    def updated(cls, *_):
        with open(f"ledger.{rank()}", "a") as file:
            print(json.dumps([cls.samples, time.perf_counter()]), file=file)
        cls.samples = 0

    @classmethod
    def follow(cls, optimizer):
        optimizer.register_step_post_hook(cls.updated)
        return optimizer


def loaders(**options):
    """37 rows make nine batches of 4 and one of 1."""
    return (torch.utils.data.DataLoader(Rows(count), batch_size=4, **options) for count in (37, 10))
