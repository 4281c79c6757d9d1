"""The reference step inside each training framework: ipubench against torch, each at its best worker count.

The model is one weight, so that the loader and the framework's own loop are all that is timed. One process
trains, so that it has the cores to itself; Lightning and Fabric still shard, and so rebuild, the loader.

python -m benchmarks.loader_frameworks [--rounds N] [--steps N] [FRAMEWORK ...]
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import io
import logging
import sys
import tempfile
import time
import warnings

import torch
from torch.utils.data import DataLoader as TorchLoader

from benchmarks.loader_rig import STEP, Reference, best_ratio, race
from benchmarks.turns import Targets
from ipubench.host.cores import usable_cores
from ipubench.loader import DataLoader, prepare

# Each run starts its workers and fills its buffers anew, which a real run does once. These steps are not timed.
WARM_UP = 8


class Named(Reference):
    def __getitem__(self, index):
        index, features, _, target, *_ = super().__getitem__(index)
        return {"index": index, "features": features, "labels": target}


class Model(torch.nn.Module):
    """Checks each batch, and notes when it came."""

    def __init__(self, dataset):
        super().__init__()
        self.weight, self.rows, self.times = torch.nn.Parameter(torch.ones(())), len(dataset.table), []

    def forward(self, index, features, labels):
        if len(index) != STEP or not torch.equal(features[:, 0, 0].long(), index % self.rows):
            raise AssertionError("wrong data in a batch")
        self.times.append(time.perf_counter())
        return {"loss": self.weight * features[0, 0, 1].float()}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def rate(self):
        return STEP * (len(self.times) - 1 - WARM_UP) / (self.times[-1] - self.times[WARM_UP])


def train(model, optimizer, loader, backward):
    for batch in loader:
        optimizer.zero_grad()
        backward(model(**batch)["loss"])
        optimizer.step()


def with_lightning(lightning, model, loader):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return model.optimizer()

    module = Module()
    module.model = model
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    lightning.Trainer(accelerator="cpu", devices=1, strategy="ddp", max_epochs=1, **quiet).fit(module, loader)


def with_fabric(lightning, model, loader):
    fabric = lightning.Fabric(accelerator="cpu", devices=1, strategy="ddp")
    fabric.launch()
    train(*fabric.setup(model, model.optimizer()), fabric.setup_dataloaders(loader), fabric.backward)


def prepared(accelerator, loader):
    return prepare(accelerator, loader) if isinstance(loader, DataLoader) else accelerator.prepare(loader)


def with_accelerate(accelerate, model, loader):
    accelerator = accelerate.Accelerator(cpu=True)
    train(*accelerator.prepare(model, model.optimizer()), prepared(accelerator, loader), accelerator.backward)


def with_transformers(transformers, model, loader):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return prepared(self.accelerator, loader)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, num_train_epochs=1, **quiet)
        Trainer(model, arguments, train_dataset=loader.dataset).train()


FRAMEWORKS = {
    "lightning": ("lightning", with_lightning),
    "fabric": ("lightning", with_fabric),
    "accelerate": ("accelerate", with_accelerate),
    "transformers": ("transformers", with_transformers),
}


def contender(fit, kind, dataset, workers):
    def run():
        model = Model(dataset)
        fit(model, kind(dataset, STEP, shuffle=True, num_workers=workers))
        return model.rate()

    return lambda: run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FRAMEWORK", help=f"any of {', '.join(FRAMEWORKS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(FRAMEWORKS):
        parser.error(f"no such framework: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    dataset, targets = Named(WARM_UP + 1 + arguments.steps), Targets()
    for name in arguments.names or FRAMEWORKS:
        module, function = FRAMEWORKS[name]
        try:
            fit = functools.partial(function, importlib.import_module(module))
        except ImportError as error:
            print(f"skipped {name}: {error}")
            continue
        print(f"{name}: samples/s")
        ours, theirs = (
            {f"{label}, {n} workers": contender(fit, kind, dataset, n) for n in (0, usable_cores())}
            for label, kind in [("ipubench", DataLoader), ("torch", TorchLoader)]
        )
        rates = race({**ours, **theirs}, arguments.rounds)
        targets.at_least(f"{name}: ipubench / torch", best_ratio(rates, ours, theirs), 2)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
