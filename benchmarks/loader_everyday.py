"""Everyday datasets, shuffled: ipubench against torch, each at its best worker count.

python -m benchmarks.loader_everyday [--rounds N] [CASE ...]
"""

from __future__ import annotations

import argparse
import io
import sys
import time

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import Subset, TensorDataset

from benchmarks.loader_rig import best_ratio, race
from benchmarks.turns import Targets, ratio
from ipubench.host.cores import usable_cores
from ipubench.loader import DataLoader

# The last field of every sample is its index, by which each epoch is checked. Data is made with NumPy,
# because a process that has run a parallel torch operation cannot safely be forked.
RANDOM = np.random.default_rng(0)


class Listed:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)


class Images(Listed):
    """Decodes a 320 x 240 JPEG, crops 224 x 224 at random, and converts it to FLOAT32."""

    def __init__(self, length):
        files = []
        for _ in range(32):
            image = Image.fromarray(RANDOM.integers(0, 256, (30, 40, 3), np.uint8)).resize((320, 240))
            files.append(io.BytesIO())
            image.save(files[-1], "JPEG", quality=90)
        super().__init__([files[index % 32].getvalue() for index in range(length)])

    def __getitem__(self, index):
        left = int(torch.randint(96, ()))
        image = Image.open(io.BytesIO(self.items[index])).crop((left, 8, left + 224, 232))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div_(255), index


class Table(Listed):
    """The usual hand-written dataset over a tensor of features and a tensor of labels."""

    def __init__(self, length):
        super().__init__(torch.from_numpy(RANDOM.random((length, 64), np.float32)))
        self.labels = torch.from_numpy(np.arange(length))

    def __getitem__(self, index):
        return self.items[index], self.labels[index]


class Arrays(Listed):
    def __init__(self, length):
        super().__init__(RANDOM.random((length, 3, 32, 32), np.float32))

    def __getitem__(self, index):
        return self.items[index], index


class Text(Listed):
    """Lists of 16 to 256 token ids, which `pad` pads to the longest of their batch."""

    def __init__(self, length):
        super().__init__(
            [RANDOM.integers(0, 30_000, RANDOM.integers(16, 257)).tolist() for _ in range(length)]
        )

    def __getitem__(self, index):
        return torch.tensor(self.items[index]), index


def pad(samples):
    tokens, indices = zip(*samples)
    return pad_sequence(tokens, batch_first=True), torch.tensor(indices)


def arrow(length):
    import datasets

    columns = {"input_ids": RANDOM.integers(0, 30_000, (length, 128)), "index": np.arange(length)}
    return datasets.Dataset.from_dict(columns).with_format("torch")


def tensor_subset(length):
    chosen = RANDOM.permutation(length * 5 // 4)[:length]
    labels = np.zeros(length * 5 // 4, np.int64)
    labels[chosen] = np.arange(length)
    features = RANDOM.random((len(labels), 64), np.float32)
    return Subset(TensorDataset(torch.from_numpy(features), torch.from_numpy(labels)), chosen.tolist())


# The dataset, the loader's arguments, and the target without and with a seed.
CASES = {
    "subset": (lambda: tensor_subset(50_000), {"batch_size": 256}, 10, 10),
    "images": (lambda: Images(256), {"batch_size": 32}, 1, 0.9),
    "table": (lambda: Table(16_384), {"batch_size": 256}, 1, 0.9),
    "arrays": (lambda: Arrays(8_192), {"batch_size": 128}, 1, 0.9),
    "text": (lambda: Text(3_072), {"batch_size": 64, "collate_fn": pad}, 1, 0.9),
    "arrow": (lambda: arrow(4_096), {"batch_size": 64}, 1, 0.9),
}


def contender(kind, dataset, workers, **settings):
    def set_up():
        loader = kind(dataset, shuffle=True, num_workers=workers, persistent_workers=workers > 0, **settings)

        def run():
            begin = time.perf_counter()
            # Copied, because each tensor kept from torch's workers would hold a file open.
            seen = [
                (batch["index"] if isinstance(batch, dict) else batch[-1]).numpy().copy() for batch in loader
            ]
            seconds = time.perf_counter() - begin
            if not np.array_equal(np.sort(np.concatenate(seen)), np.arange(len(dataset))):
                raise AssertionError("an epoch did not hold every sample once")
            return len(dataset) / seconds

        return run

    return set_up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    targets, counts = Targets(), sorted({0, 1, usable_cores()})
    for case in arguments.cases or CASES:
        make, settings, *wanted = CASES[case]
        try:
            dataset = make()
        except ImportError as error:
            print(f"skipped {case}: {error}")
            continue
        print(f"{case}, batches of {settings['batch_size']}: samples/s")
        groups = {
            name: {f"{name}, {n} workers": contender(kind, dataset, n, **settings, **more) for n in counts}
            for name, kind, more in [
                ("torch", TorchLoader, {}),
                ("ipubench", DataLoader, {}),
                ("ipubench with a seed", DataLoader, {"seed": 0}),
            ]
        }
        rates = race(
            {name: run for group in groups.values() for name, run in group.items()}, arguments.rounds
        )
        for name, target in zip(("ipubench", "ipubench with a seed"), wanted):
            targets.at_least(
                f"{case}: {name} / torch", best_ratio(rates, groups[name], groups["torch"]), target
            )
            # In the race above, the first and the last contender often run twice in a row, on warm caches.
            # That would bias a ratio so close to 1, so these two race alone.
            pair = {f"{side}, 0 workers": groups[side][f"{side}, 0 workers"] for side in (name, "torch")}
            in_process = ratio(race(pair, 2 * arguments.rounds), *pair)
            targets.at_least(f"{case}: {name} / torch, with no workers", in_process, min(target, 1))
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
