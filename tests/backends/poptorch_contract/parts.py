"""Datasets and models for the contract tests, in a module so that PopTorch's Async loader can pickle them."""

import os

import torch
from torch import nn


class Indices(torch.utils.data.Dataset):
    """Each sample is its own index. If `log` is a path, every read is appended to that file."""

    def __init__(self, length, form=torch.tensor, log=None):
        self.length, self.form, self.log = length, form, log

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as file:
                print(index, file=file)
        return self.form(index)


class IndexStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(torch.tensor, range(10))


def values_and_index(index):
    return torch.full((3,), index / 100), index


def sixteen_samples(config):
    return Indices(16, values_and_index, os.environ.get("READ_LOG"))


def eighteen_samples(config):
    return Indices(18, values_and_index)


class Regression(nn.Module):
    """Two layers and a squared loss. `finish` turns that loss into the model's output."""

    def __init__(self, finish):
        super().__init__()
        self.first, self.second, self.finish = nn.Linear(3, 3), nn.Linear(3, 1), finish

    def forward(self, x, scale=1):
        return self.finish(self.second(self.first(x * scale)).square().mean())


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)
