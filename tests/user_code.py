"""Users' datasets and models, good and bad. Delays come from variables, so that they reach any process."""

import os
import signal
import time
from types import SimpleNamespace
from typing import ClassVar

import torch
from torch import nn


def instance():
    names = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def delay(name):
    if os.environ.get("SLOW_INSTANCE", str(instance())) == str(instance()):
        time.sleep(float(os.environ.get(name, 0)))


class Numbers(torch.utils.data.Dataset):
    def __init__(self, config):
        pass

    def __len__(self):
        return 100

    def __getitem__(self, index):
        delay("SAMPLE_SECONDS")
        return torch.full((3,), index / 100), index


class Named(Numbers):
    def __getitem__(self, index):
        values, index = super().__getitem__(index)
        return {"index": index, "values": values}


class WithText(Numbers):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], str(index)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, config):
        self.numbers = Numbers(config)

    def __iter__(self):
        return (self.numbers[index] for index in range(len(self.numbers)))


class Broken(Numbers):
    def __getitem__(self, index):
        return super().__getitem__(index) if index != 5 else {}["label"]


class Stalls(Numbers):
    """Slow to start, and slow once more."""

    def __getitem__(self, index):
        time.sleep({0: 1, 10: 2}.get(index, 0))
        return super().__getitem__(index)


class Linear(nn.Module):
    """Appends the indices that it is given to the file SEEN, if that is set."""

    def __init__(self, config):
        super().__init__()
        self.layer = nn.Linear(3, 1)
        self.config, self.calls = config, 0

    def forward(self, values, index):
        delay("FORWARD_SECONDS")
        self.calls += 1
        # After the run, torch's FLOP counter sees one of the micro-batches again.
        if "SEEN" in os.environ and not torch._C._len_torch_dispatch_stack():
            with open(f"{os.environ['SEEN']}{instance()}", "a") as file:
                print(*index.tolist(), file=file)
        return self.layer(values).square().mean()


class Faulty(Linear):
    """In its third call, instance 1 fails in the way that FAULT names."""

    def forward(self, values, index):
        if self.calls == 2 and instance() == 1:
            if os.environ["FAULT"] == "hang":
                time.sleep(3600)
            if os.environ["FAULT"] == "raise":
                raise KeyError("label")
            os.kill(os.getpid(), 35 if os.environ["FAULT"] == "signal 35" else signal.SIGKILL)
        return super().forward(values, index)


class Fussy(Linear):
    """Hangs, crashes or runs out of memory, by the size of the micro-batch."""

    def forward(self, values, index):
        if len(values) == 3:
            time.sleep(3600)
        if len(values) == 4:
            os.kill(os.getpid(), signal.SIGSEGV)
        if len(values) == 5:
            torch.empty(2**60, dtype=torch.uint8)
        return super().forward(values, index)


class NoScalar(Linear):
    def forward(self, values, index):
        return self.layer(values)


class Raises(Linear):
    def forward(self, values, index):
        return self.layer(values) / {}["scale"]


class Exits(Linear):
    def forward(self, values, index):
        raise SystemExit("enough")


class SlowStart(Linear):
    def forward(self, values, index):
        time.sleep(0 if self.calls else 1)
        return super().forward(values, index)


class Diverges(Linear):
    def forward(self, values, index):
        return super().forward(values, index) * float("nan")


class MeanOfFeatures(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layer = nn.Linear(config["encoder"]["input_size"], 1)

    def forward(self, key, features, length, target_in, target_out, target_length):
        return self.layer(features).square().mean()


def frozen(config):
    return Linear(config).requires_grad_(False)


def fails(config):
    raise KeyError("no such corpus")


def nothing(config):
    return None


class LeafLoss(Linear):
    def forward(self, values, index):
        return torch.tensor(super().forward(values, index).item(), requires_grad=True)


class DetachedLoss(Linear):
    def forward(self, values, index):
        return super().forward(values, index).detach().requires_grad_() * 2


class CollatesNothing(Numbers):
    def collate_fn(self, samples):
        return torch.empty(0, 3), torch.empty(0)


class BrokenCollate(Numbers):
    def collate_fn(self, samples):
        return {}["label"]


class OneShot(Stream):
    def __init__(self, config):
        super().__init__(config)
        self.samples = super().__iter__()

    def __iter__(self):
        return self.samples


class Overstated(Stream):
    def __len__(self):
        return 400


class Sentences(torch.utils.data.Dataset):
    """Token ids of varied lengths, collated into the form that `workload.params.form` names."""

    def __init__(self, config):
        self.form = config["workload"]["params"].get("form", "masked")

    def __len__(self):
        return 512

    def __getitem__(self, index):
        return torch.full((1 + index * 37 % 50,), 1 + index % 9)

    def collate_fn(self, samples):
        ids = nn.utils.rnn.pad_sequence(samples, batch_first=True)
        return {
            "masked": {"input_ids": ids, "attention_mask": ids != 0},
            "unmasked": (ids,),
            "time first": (ids.t(),),
            "list": samples,
            "list in a tuple": (samples,),
            "numpy": (ids.numpy(),),
            "graph": SimpleNamespace(nodes=torch.cat(samples), graphs=len(samples)),
            "fixed, time first": (nn.functional.pad(ids, (0, 50 - ids.shape[1])).t(),),
        }[self.form]


class Unpadded(torch.utils.data.Dataset):
    __init__, __len__, __getitem__ = Sentences.__init__, Sentences.__len__, Sentences.__getitem__


class Classifier(nn.Module):
    """`received` keeps its inputs, for tests that run in this process."""

    received: ClassVar[list] = []

    def __init__(self, config):
        super().__init__()
        self.params = params = config["workload"]["params"]
        self.embed = nn.Embedding(10, params.get("width", 4), padding_idx=params.get("padding_idx"))
        self.out = nn.Linear(params.get("width", 4), 1)

    def forward(self, input_ids, attention_mask=None):
        self.received.append(input_ids)
        ids = torch.cat(input_ids) if isinstance(input_ids, list) else getattr(input_ids, "nodes", input_ids)
        loss = self.out(self.embed(torch.as_tensor(ids))).square().mean()
        forms = {"tensor": loss, "mapping": {"loss": loss, "ids": ids}, "object": SimpleNamespace(loss=loss)}
        return forms[self.params.get("output", "tensor")]


class TakesTheWholeBatch(Classifier):
    def forward(self, batch):
        return super().forward(batch["input_ids"] if isinstance(batch, dict) else batch)


class Observed(Linear):
    """Returns its output, and keeps whether it was in training mode and whether gradients were on."""

    modes: ClassVar[set] = set()

    def forward(self, values, index):
        delay("FORWARD_SECONDS")
        self.modes.add((self.training, torch.is_grad_enabled()))
        return {"scores": self.layer(values)}


class Pictures(torch.utils.data.TensorDataset):
    def __init__(self, config):
        super().__init__(torch.randn(32, 3, 8, 8))


class Convolutional(nn.Module):
    seen: ClassVar[set] = set()

    def __init__(self, config):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

    def forward(self, images):
        features = self.layers(images)
        self.seen.add((features.dtype, images.is_contiguous(memory_format=torch.channels_last)))
        return (features - 1).square().mean()


def enormous(config):
    model = Linear(config)
    model.extra = nn.Linear(10**6, 10**6)
    return model


class Plain(Linear):
    def forward(self, values, index):
        return self.layer(values).square().mean()


class Sleeper(Linear):
    def forward(self, values, index):
        time.sleep(0.005 + 0.001 * len(values) + 0.3 * (len(values) > 32))
        return self.layer(values)
