"""Seed a script from outside, so that two copies of it can be compared loss by loss."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import sys
import zlib
from collections import Counter
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset

from .facts import Seeding
from .inputs import tensors_in
from .speedups.hooks import at_first_pass

_FINGERPRINT_VALUES = 64
"""Of each tensor. Reading a whole batch would slow the steps that are being timed."""


def seed_script(seeding: Seeding, fingerprints: list[int]) -> None:
    """Call this when torch is imported. `fingerprints` gets a checksum of each batch, if loading is isolated."""
    if "numpy" in sys.modules:
        import numpy.random

        # NumPy seeds a generator that was given no seed through this name.
        vars(numpy.random.bit_generator)["randbits"] = random.getrandbits
    _seed_host(0)
    torch.manual_seed(0)
    if seeding.loading_seed is not None:
        _isolate_loading(seeding.loading_seed, fingerprints)
    if seeding.model_seed is not None or seeding.weight_noise:
        at_first_pass(functools.partial(_vary, seeding))


def _vary(seeding: Seeding, model: torch.nn.Module) -> None:
    if seeding.model_seed is not None:
        _seed_host(seeding.model_seed)
        torch.manual_seed(seeding.model_seed)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters() if seeding.weight_noise else ():
        if weight.is_floating_point():
            noise = seeding.weight_noise * torch.randn(weight.shape, generator=generator, device="cpu")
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


def _isolate_loading(seed: int, fingerprints: list[int]) -> None:
    """With this, torch's loader gives the same batches with any workers, unless the dataset has state."""
    iterator_class, fetch = torch.utils.data.dataloader._BaseDataLoaderIter, torch.utils.data._utils.fetch
    starts = itertools.count()
    epochs: Counter[int] = Counter()

    def start(original: Any, loader: Any) -> Any:
        with _isolated(seed, "start", next(starts)):
            return original(loader)

    def next_index(original: Any, iterator: Any) -> Any:
        # A sampler draws its seed at its first index, which workers ask for earlier than the main process does.
        state = vars(iterator)
        if state.get("_seeded_sampler") is iterator._sampler_iter:
            return original(iterator)
        state["_seeded_sampler"] = iterator._sampler_iter
        epochs[id(iterator._dataset)] += 1
        with _isolated(seed, "order", epochs[id(iterator._dataset)]):
            return original(iterator)

    def load(original: Any, fetcher: Any, index: Any) -> Any:
        count = vars(fetcher)["_fetched"] = vars(fetcher).get("_fetched", 0) + 1
        with _isolated(seed, count if isinstance(fetcher.dataset, IterableDataset) else index):
            return original(fetcher, index)

    def draw(original: Any, iterator: Any) -> Any:
        batch = original(iterator)
        if torch.utils.data.get_worker_info() is None:
            fingerprints.append(_fingerprint(batch))
        return batch

    _around(DataLoader, "__iter__", start)
    _around(iterator_class, "_next_index", next_index)
    _around(iterator_class, "__next__", draw)
    _around(fetch._MapDatasetFetcher, "fetch", load)
    _around(fetch._IterableDatasetFetcher, "fetch", load)


def _around(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args: wrapper(original, *args)))


def _fingerprint(batch: Any) -> int:
    dense = (
        tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided and not tensor.is_nested
    )
    # An odd stride does not fall on the same column of every row.
    values = [tensor.flatten()[:: tensor.numel() // _FINGERPRINT_VALUES | 1].tolist() for tensor in dense]
    return zlib.crc32(repr(values).encode())
