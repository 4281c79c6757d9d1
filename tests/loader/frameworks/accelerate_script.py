"""Accelerate and transformers' Trainer, as one of two ranks."""

import accelerate
import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import BatchSampler, SequentialSampler
from torch.utils.data.datapipes.iter import IterableWrapper

import ipubench
from ipubench.loader import LengthBudget, prepare
from tests.loader.frameworks.common import (
    BATCH,
    CASES,
    LENGTH,
    LOADERS,
    OWN_CASES,
    OWN_SPLIT,
    RANK,
    Net,
    Points,
    main,
    makers,
    message_of,
    seed_everything,
)

WAYS = {"plain": lambda accelerator, loader: accelerator.prepare(loader), "fast": prepare}


def loader_module(loader):
    return type(getattr(loader, "base_dataloader", loader)).__module__


def with_accelerate(make, way, checkpoint, **loading):
    """Train for two epochs, then again from a checkpoint two batches into the second."""
    reports = {}
    for name in "whole", "resumed":
        seed_everything()
        accelerator = accelerate.Accelerator(
            cpu=True,
            gradient_accumulation_steps=2,
            dataloader_config=accelerate.DataLoaderConfiguration(**loading),
        )
        net, loader, gathered, synced = Net(), way(accelerator, make()), [], []
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.05, momentum=0.5))
        epochs = [loader, loader]
        if name == "resumed":
            if not hasattr(loader, "base_dataloader"):
                break
            accelerator.load_state(checkpoint)
            loader.set_epoch(1)
            epochs = (
                [way(accelerator, accelerator.skip_first_batches(loader, 2))]
                if way is prepare
                else [accelerator.skip_first_batches(loader, 2)]
            )
        for epoch, batches in enumerate(epochs):
            for step, batch in enumerate(batches):
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
                synced.append(accelerator.sync_gradients)
                if hasattr(loader, "base_dataloader"):
                    gathered += accelerator.gather_for_metrics(batch["index"]).tolist()
                if (epoch, step) == (1, 1):
                    accelerator.save_state(checkpoint)
        accelerator.wait_for_everyone()
        reports[name] = net.report(gathered=gathered, synced=synced, loader=loader_module(loader))
    return reports


def with_trainer(make, way, folder):
    """Train for two epochs, then again from the checkpoint at step 7. Without `make`, use Trainer's own loader."""

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            loader = way(self.accelerator, make() if make else super().get_train_dataloader())
            self.loader = loader_module(loader)
            return loader

    reports = {}
    for name, checkpoint in ("whole", None), ("resumed", str(folder / "checkpoint-7")):
        seed_everything()
        arguments = transformers.TrainingArguments(
            str(folder),
            use_cpu=True,
            ddp_backend="gloo",
            num_train_epochs=2,
            per_device_train_batch_size=BATCH,
            learning_rate=0.05,
            save_steps=7,
            report_to=[],
            disable_tqdm=True,
        )
        net = Net()
        trainer = Trainer(net, arguments, train_dataset=Points())
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.accelerator.wait_for_everyone()
        reports[name] = net.report(loader=trainer.loader)
    return reports


def guards():
    accelerator = accelerate.Accelerator(cpu=True)

    def loader(case):
        return ipubench.DataLoader(**OWN_CASES[case]())

    budget = ipubench.DataLoader(Points(), batch_strategy=LengthBudget(4, lambda _: 1))
    return {
        "strategy": message_of(lambda: accelerator.prepare(budget)),
        "generator": message_of(lambda: accelerator.prepare(ipubench.DataLoader(iter(range(4))))),
        "dp": message_of(lambda: accelerator.prepare(loader("dp"))),
        "dp by function": message_of(lambda: prepare_data_loader(loader("dp"))),
        "dp iterable skipped": message_of(lambda: accelerator.skip_first_batches(loader("dp iterable"), 1)),
        "seed": message_of(lambda: accelerator.prepare(loader("seed"))),
        "seed fast": message_of(lambda: prepare(accelerator, loader("seed"))),
    }


def datapipe_epochs(kind, **settings):
    torch.manual_seed(RANK)
    loader = kind(IterableWrapper(range(32)).shuffle().sharding_filter(), BATCH, shuffle=True, **settings)
    return [torch.cat(list(loader)).tolist() for _ in range(2)]


def scenarios(folder):
    for number, (name, make) in enumerate(makers()):
        for way in ["plain"] if name.endswith("torch") else WAYS:
            yield f"{way}/{name}", with_accelerate(make, WAYS[way], folder / f"{way}{number}")
    whole_batches = {"sampler": BatchSampler(SequentialSampler(Points()), BATCH, False), "batch_size": None}
    for name, kind in LOADERS.items():
        way = WAYS["plain" if name == "torch" else "fast"]
        for option, case, loading in [
            ("split_batches", "shuffled", {"split_batches": True}),
            ("dispatch_batches", "in order", {"dispatch_batches": True}),
            ("sharded stream", "iterable", {"dispatch_batches": False}),
            ("seedable", "shuffled", {"use_seedable_sampler": True}),
        ]:

            def make(kind=kind, case=case):
                return kind(**CASES[case]())

            yield f"option/{option}/{name}", with_accelerate(make, way, folder / f"{option}{name}", **loading)
        loader = way(accelerate.Accelerator(cpu=True), kind(torch.arange(LENGTH), **whole_batches))
        yield f"option/batches as sampler/{name}", [batch.tolist() for batch in loader]
        yield f"datapipe/{name}", [datapipe_epochs(kind, num_workers=workers) for workers in (0, 2)]
    yield "datapipe/dp", datapipe_epochs(ipubench.DataLoader, **OWN_SPLIT)
    yield "guards", guards()
    for number, (name, make) in enumerate(makers()):
        if name.startswith(("shuffled", "persistent", "seed", "dp/")):
            for way in ["plain"] if name.endswith("torch") else WAYS:
                yield f"trainer/{way}/{name}", with_trainer(make, WAYS[way], folder / f"trainer{way}{number}")
    for name, way in WAYS.items():
        yield f"trainer/own loader/{name}", with_trainer(None, way, folder / f"own{name}")


if __name__ == "__main__":
    if not hasattr(torch.cpu, "device_count"):
        # With any loader, Accelerate 1.0 needs these two functions for CPU ranks, and torch 2.0 lacks them.
        torch.cpu.device_count, torch.cpu.set_device = lambda: 1, lambda device: None
        # Nor can it load onto the device "cpu:0", as transformers 4.46 asks when CPU ranks resume.
        torch.serialization.register_package(11, lambda storage: None, lambda storage, location: storage)
    main(scenarios)
