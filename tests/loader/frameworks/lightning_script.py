"""Lightning's Trainer and Fabric, as one of two ranks or alone."""

import logging

import lightning
import torch

import ipubench
from tests.loader.frameworks.common import (
    BATCH,
    CASES,
    LOADERS,
    OWN_CASES,
    WORLD,
    Net,
    Points,
    main,
    makers,
    seed_everything,
)

PLACE = {"accelerator": "cpu", "devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto"}


class Module(lightning.LightningModule):
    def __init__(self, make_loader, dropout=0.2):
        super().__init__()
        self.net, self.make_loader = Net(dropout), make_loader

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def predict_step(self, batch):
        return self.net(**batch)["seen"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)


def trainer(**settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        **PLACE, **quiet, enable_checkpointing="callbacks" in settings, max_epochs=2, **settings
    )


def fit(make, in_hook=False, checkpoint=None, dropout=0.2, **settings):
    """Lightning rebuilds a loader from its arguments if a hook made it, and otherwise from its attributes."""
    lightning.seed_everything(0, workers=True)
    module, runner = Module(make, dropout), trainer(**settings)
    runner.fit(module, None if in_hook else make(), ckpt_path=checkpoint)
    return module.net.report(loader=type(runner.train_dataloader).__module__)


def saving(folder, **when):
    return {"callbacks": lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)}


def resumed(folder, make, step=None, **settings):
    """Train for two epochs, then again from the checkpoint at `step` or at the first epoch's end."""
    when = {} if step is None else {"every_n_train_steps": step}
    whole = fit(make, dropout=0, **saving(folder, **when), **settings)
    first = min(folder.iterdir(), key=lambda path: int(path.stem.split("=")[1]))
    return {"whole": whole, "resumed": fit(make, checkpoint=first, dropout=0, **settings)}


def with_fabric(fabric, make, checkpoint):
    """Train for two epochs, then the second again from a checkpoint."""
    reports = {}
    for name, epochs in ("whole", (0, 1)), ("resumed", (1,)):
        seed_everything()
        net, loader = Net(), fabric.setup_dataloaders(make())
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.05, momentum=0.5))
        state = {"model": model, "optimizer": optimizer}
        if name == "resumed":
            fabric.load(checkpoint, state)
        for epoch in epochs:
            for batch in loader:
                optimizer.zero_grad()
                fabric.backward(model(**batch)["loss"])
                optimizer.step()
            if epoch == 0:
                fabric.save(checkpoint, state)
        reports[name] = net.report(loader=type(loader._dataloader).__module__)
    return reports


def predict(make):
    seed_everything()
    return torch.cat(trainer().predict(Module(make), make())).tolist()


def two_ranks(folder):
    fabric = lightning.Fabric(**PLACE)
    fabric.launch()
    for number, (name, make) in enumerate(makers()):
        yield f"trainer/{name}", fit(make)
        yield f"hook/{name}", fit(make, in_hook=True, reload_dataloaders_every_n_epochs=1)
        if name.startswith(("in order", "seed", "dp/")):
            yield f"predict/{name}", predict(make)
        yield f"fabric/{name}", with_fabric(fabric, make, folder / f"fabric{number}")
    for name, kind in LOADERS.items():
        yield f"resume/{name}", resumed(folder / name, lambda kind=kind: kind(Points(), BATCH, shuffle=True))

    def make():
        return ipubench.DataLoader(**OWN_CASES["seed"](), num_workers=1)

    for step in None, 2, 5:
        yield f"resume/step {step}", resumed(folder / f"step{step}", make, step)


def one_rank(folder):
    """Here Lightning rebuilds nothing, and most samplers have no `set_epoch` to tell them the epoch."""
    for case in "shuffled", "persistent":
        for name, kind in LOADERS.items():
            yield f"trainer/{case}/{name}", fit(lambda kind=kind, case=case: kind(**CASES[case]()))
    for case, arguments in {
        "seeded sampler": lambda: {**CASES["sampler"](), "seed": 1},
        "in order": CASES["in order"],
        "iterable": CASES["iterable"],
    }.items():

        def make(arguments=arguments):
            return ipubench.DataLoader(**arguments())

        # Step 9 is an epoch's last. Lightning 2.3 cannot tell that of a stream, and repeats the epoch.
        for step in (None, 2) if case == "iterable" else (None, 2, 9):
            yield f"resume/{case}/step {step}", resumed(folder / f"{case}{step}", make, step)
        yield f"resume/{case}/limited", resumed(folder / f"{case} limited", make, limit_train_batches=3)


if __name__ == "__main__":
    for logger in "lightning", "lightning.pytorch", "lightning.fabric":
        logging.getLogger(logger).setLevel(logging.ERROR)
    main(two_ranks if WORLD > 1 else one_rank)
