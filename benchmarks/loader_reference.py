"""The reference step (288 distinct samples of 1220 x 80 FLOAT16): speed against peers, and memory.

python -m benchmarks.loader_reference [--rounds N] [--steps N]
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import functools
import importlib
import itertools
import platform
import sys
import time
from multiprocessing.util import Finalize

import numpy as np
import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import default_collate

from benchmarks.loader_rig import (
    STEP,
    STEP_BYTES,
    Reference,
    best_ratio,
    footprint,
    in_own_process,
    passes_over,
    race,
    timed_pass,
)
from benchmarks.turns import Targets
from ipubench.host.cores import usable_cores
from ipubench.loader import DataLoader

WORKERS = usable_cores()
OURS = {
    "ipubench, in-process": {},
    "ipubench, threads": {"num_workers": WORKERS, "worker_mode": "thread", "persistent_workers": True},
    "ipubench, processes": {"num_workers": WORKERS, "worker_mode": "process", "persistent_workers": True},
}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def load_step(dataset, start):
    return default_collate([dataset[index] for index in range(start, start + STEP)])


def spdl(dataset):
    from spdl.pipeline import PipelineBuilder

    def batches():
        pipeline = (
            PipelineBuilder()
            .add_source(range(0, len(dataset), STEP))
            .pipe(functools.partial(load_step, dataset), concurrency=WORKERS, output_order="input")
            .add_sink(2)
            .build(num_threads=WORKERS)
        )
        with pipeline.auto_stop():
            yield from pipeline

    return lambda: timed_pass(dataset, batches())


def torchdata_nodes(dataset):
    from torchdata import nodes

    starts = nodes.IterableWrapper(range(0, len(dataset), STEP))
    steps = nodes.ParallelMapper(starts, functools.partial(load_step, dataset), WORKERS, method="thread")
    return functools.partial(timed_pass, dataset, nodes.Loader(steps))


def poptorch_loader(dataset, mode):
    import poptorch

    loader = poptorch.DataLoader(
        poptorch.Options(),
        dataset,
        STEP,
        num_workers=WORKERS,
        mode=getattr(poptorch.DataLoaderMode, mode),
        async_options={"sharing_strategy": poptorch.SharingStrategy.Fork},
    )
    # PopTorch stops its process at exit, but a contender's process ends without running exit handlers.
    Finalize(None, loader.terminate, exitpriority=100)
    return functools.partial(timed_pass, dataset, loader)


def tuned_torch(dataset):
    """The same as MALLOC_MMAP_MAX_=0 with a huge MALLOC_TRIM_THRESHOLD_."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    return passes_over(dataset, TorchLoader, STEP)()


def memory_copy(dataset):
    destination = np.empty_like(dataset.array[:STEP])

    def run():
        begin = time.perf_counter()
        for start in range(0, len(dataset), STEP):
            start %= len(dataset.array) - STEP
            np.copyto(destination, dataset.array[start : start + STEP])
        return len(dataset) / (time.perf_counter() - begin)

    return run


def peers(dataset):
    found = {
        "torch, in-process": passes_over(dataset, TorchLoader, STEP),
        "torch, processes": passes_over(
            dataset, TorchLoader, STEP, num_workers=WORKERS, persistent_workers=True
        ),
    }
    for name, module, set_up in [
        ("SPDL", "spdl.pipeline", spdl),
        ("torchdata.nodes", "torchdata.nodes", torchdata_nodes),
        ("PopTorch, Sync", "poptorch", functools.partial(poptorch_loader, mode="Sync")),
        ("PopTorch, Async", "poptorch", functools.partial(poptorch_loader, mode="Async")),
    ]:
        try:
            importlib.import_module(module)
        except ImportError as error:
            print(f"skipped {name}: {error}")
        else:
            found[name] = functools.partial(set_up, dataset)
    return found


def memory_use(dataset, settings):
    """The peak, in batches, over one pass and over ten, above the same workers on one-frame samples."""

    def peak(loader, steps):
        highest, held = 0, []
        for step, batch in enumerate(itertools.islice(loader, steps)):
            # A loop holds two batches for an instant. Holding them while the queue fills is the worst case.
            held.append(batch)
            if step % 10 == 9:
                time.sleep(0.03)
                highest = max(highest, footprint())
            del held[:-1]
        return highest

    steps = len(dataset) // STEP
    dataset.length *= 10
    torch.set_num_threads(1)
    tiny = copy.copy(dataset)
    tiny.features = dataset.table[:, :1].unbind()
    with DataLoader(tiny, STEP, **settings) as loader:
        base = peak(loader, steps)
    with DataLoader(dataset, STEP, **settings) as loader:
        allowed = loader.num_workers * (loader.prefetch_factor or 0) + 2
        return allowed, *((peak(loader, count) - base) / STEP_BYTES for count in (steps, 10 * steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    dataset, targets = Reference(arguments.steps), Targets()
    others = peers(dataset)
    contenders = {name: passes_over(dataset, DataLoader, STEP, **settings) for name, settings in OURS.items()}
    contenders["plain memory copy"] = functools.partial(memory_copy, dataset)
    tuned = "torch, glibc keeping freed memory"
    if platform.libc_ver()[0] == "glibc":
        contenders[tuned] = functools.partial(tuned_torch, dataset)
    print(f"Samples/s on {WORKERS} cores")
    rates = race({**contenders, **others}, arguments.rounds)
    targets.at_least("ipubench / best peer", best_ratio(rates, OURS, others), 5)
    targets.at_least("ipubench / plain memory copy", best_ratio(rates, OURS, ["plain memory copy"]), 0.9)
    if tuned in rates:
        targets.at_least(f"ipubench / {tuned}", best_ratio(rates, OURS, [tuned]), 1)
    if sys.platform != "linux":
        print("skipped memory: it is measured through /proc")
        return targets.exit_code
    for name, settings in OURS.items():
        with in_own_process(
            lambda settings=settings: functools.partial(memory_use, dataset, settings)
        ) as run:
            allowed, short, long = run()
        # To a tenth of a batch: the interpreters' own heaps move by a few megabytes.
        targets.at_most(f"{name}: batches of memory", round(long, 1), allowed)
        targets.at_most(f"{name}: growth over ten times the steps", long / short, 1.05)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
