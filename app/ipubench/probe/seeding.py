"""Seed a script from outside, so that two copies of it can be compared loss by loss."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import zlib
from collections import Counter
from typing import Any, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from .facts import Seeding
from .hooks.checksum import checksum
from .hooks.inputs import tensors_in
from .patching import around
from .speedups.hooks import at_first_pass

_starts: Counter[int] = Counter()
"""The epochs that each dataset has begun."""


def seed_script(seeding: Seeding, fingerprints: list[int]) -> None:
    """Call this when torch is imported. `fingerprints` gets a checksum of each batch, if loading is isolated."""
    if "numpy" in sys.modules:
        import numpy.random

        # NumPy seeds a generator that was given no seed through this name.
        vars(numpy.random.bit_generator)["randbits"] = random.getrandbits
    _seed_host(0)
    torch.manual_seed(0)
    if seeding.isolates_loading:
        _isolate_torch_loader(fingerprints)
    if seeding.without_dropout or seeding.weight_noise:
        at_first_pass(functools.partial(_vary, seeding))


def isolate_native_loader(package: Any, fingerprints: list[int]) -> None:
    """With this, ipubench's loader gives the batches that torch's does."""

    def load(original: Any, fetcher: Any, task: Any, *rest: Any) -> Any:
        with _isolated(
            task.indices.tolist() if hasattr(task.indices, "tolist") else task.indices or task.number
        ):
            return original(fetcher, task, *rest)

    around(package.DataLoader, "_start_epoch", _start_epoch)
    around(package.fetching.fetch.Fetcher, "fetch", load)
    around(package.iterator.LoaderIterator, "__next__", functools.partial(_draw, fingerprints))


def _vary(seeding: Seeding, model: torch.nn.Module) -> None:
    for layer in model.modules() if seeding.without_dropout else ():
        # Attention, recurrent layers and stochastic depth keep their rates under names of their own.
        for name, value in vars(layer).items():
            is_rate = "drop" in name.lower() or (name == "p" and "Drop" in type(layer).__name__)
            if is_rate and type(value) is float:
                setattr(layer, name, 0.0)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters() if seeding.weight_noise else ():
        if weight.is_floating_point():
            # Half-precision weights would round less noise away.
            size = max(seeding.weight_noise, torch.finfo(weight.dtype).eps / 2)
            noise = size * torch.randn(weight.shape, generator=generator, device="cpu")
            weight.data.mul_(1 + noise.to(weight.device))


def _seed_host(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


@contextlib.contextmanager
def _isolated(*key: Any) -> Iterator[None]:
    """Draws within this block depend only on `key`, and leave the caller's random numbers as they were."""
    numpy_random = sys.modules.get("numpy.random")
    states = random.getstate(), torch.get_rng_state(), numpy_random and numpy_random.get_state()
    _seed_host(zlib.crc32(repr(key).encode()))
    try:
        yield
    finally:
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        if numpy_random:
            numpy_random.set_state(states[2])


def _start_epoch(original: Any, loader: Any, *rest: Any) -> Any:
    dataset, sampler = id(loader.dataset), loader.sampler
    _starts[dataset] += 1
    if type(sampler) is RandomSampler and (sampler.generator is None or hasattr(sampler, "_is_seeded")):
        vars(sampler).update(_is_seeded=True, generator=torch.Generator().manual_seed(_starts[dataset]))
    with _isolated("start", _starts[dataset]):
        return original(loader, *rest)


def _isolate_torch_loader(fingerprints: list[int]) -> None:
    """With this, torch's loader gives the same batches with any workers, unless the dataset has state."""
    iterator_class, fetch = torch.utils.data.dataloader._BaseDataLoaderIter, torch.utils.data._utils.fetch
    epochs: Counter[int] = Counter()

    def next_index(original: Any, iterator: Any) -> Any:
        # Other samplers draw their seed at their first index, which is asked for earlier if there are workers.
        state = vars(iterator)
        if state.get("_seeded_sampler") is iterator._sampler_iter:
            return original(iterator)
        state["_seeded_sampler"] = iterator._sampler_iter
        epochs[id(iterator._dataset)] += 1
        with _isolated("order", epochs[id(iterator._dataset)]):
            return original(iterator)

    def load(original: Any, fetcher: Any, index: Any) -> Any:
        count = vars(fetcher)["_fetched"] = vars(fetcher).get("_fetched", 0) + 1
        with _isolated(count if isinstance(fetcher.dataset, IterableDataset) else index):
            return original(fetcher, index)

    around(DataLoader, "__iter__", _start_epoch)
    around(iterator_class, "_next_index", next_index)
    around(iterator_class, "__next__", functools.partial(_draw, fingerprints))
    around(fetch._MapDatasetFetcher, "fetch", load)
    around(fetch._IterableDatasetFetcher, "fetch", load)


def _draw(fingerprints: list[int], original: Any, iterator: Any) -> Any:
    batch = original(iterator)
    if torch.utils.data.get_worker_info() is None:
        fingerprints.append(checksum(tensors_in(batch)) or 0)
    return batch
