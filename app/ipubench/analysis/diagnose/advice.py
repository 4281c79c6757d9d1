"""Name the bottleneck from the three rates, and suggest the next setting to try."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Dict, Literal, Mapping, Tuple

from ipubench.analysis.records import Diagnosis
from ipubench.analysis.tune.search import MOST_WORKERS, PERSISTENT, WORKERS
from ipubench.backends.protocol import Backend
from ipubench.config import Config
from ipubench.planning.prefetch import prefetch
from ipubench.workloads.registry import select

Advice = Tuple[str, Dict[str, Any]]

CLEARLY = 1.15
"""One rate is clearly above another from this ratio."""


@dataclass(frozen=True)
class Measurements:
    config: Config
    backend: Backend
    loader: str
    rates: Mapping[str, float]
    """Of `loader`, `device` and `train`."""
    busy: Mapping[str, float]
    """The cores that each kept busy; empty where that was not measured."""
    cores: int
    loaders: Mapping[str, float]

    @property
    def workers(self) -> int:
        return self.config.train_iterator.num_workers

    @property
    def overlaps(self) -> bool:
        return prefetch(self.config.train_iterator, self.loader).batches > 0

    @property
    def loses_together(self) -> bool:
        """Whether the job is clearly slower than either part alone."""
        return self.rates["train"] * CLEARLY < min(self.rates["loader"], self.rates["device"])

    @property
    def loader_is_slower(self) -> bool:
        return self.rates["loader"] * CLEARLY < self.rates["device"]

    @property
    def loader_waits(self) -> bool:
        """Whether its workers mostly sleep, on a disk or a network, rather than compute."""
        return self.busy.get("loader", math.inf) < 0.6 * min(max(self.workers, 1), self.cores)

    @property
    def fight_over_cores(self) -> bool:
        """With prefetching the slower part sets the rate. A further loss is contention, if cores are short."""
        pace = min(self.rates["loader"], self.rates["device"])
        wanted = sum(self.busy.get(name, math.inf) * pace / self.rates[name] for name in ("loader", "device"))
        return self.overlaps and self.loses_together and wanted > 0.85 * self.cores


def advise(found: Measurements) -> Diagnosis:
    loader, device, train = (found.rates[name] for name in ("loader", "device", "train"))
    bottleneck = _bottleneck(found)
    notes = []
    if found.fight_over_cores:
        notes.append(
            f"The loader and the model compete for {found.cores} cores: together they reach "
            f"{train / min(loader, device):.0%} of the slower one's own rate."
        )
    elif bottleneck == "loader" and not found.loader_is_slower:
        notes.append(
            "Alone, the loader would keep up with the model, but its work does not overlap the model's."
        )
    if found.workers > found.cores:
        harm = (
            "which is harmless while they mostly wait" if found.loader_waits else "so some only add overhead"
        )
        notes.append(f"The {found.workers} workers exceed the CPU quota of {found.cores} cores, {harm}.")
    advice, try_next = _next(found, bottleneck)
    return Diagnosis(
        bottleneck=bottleneck,
        rates={"loader": loader, "device": device, "train": train},
        perfect_loader_gain_percent=max(0.0, 100 * (device / train - 1)),
        busy_cores=dict(found.busy),
        usable_cores=found.cores,
        fight_over_cores=found.fight_over_cores,
        loaders=dict(found.loaders),
        advice=advice,
        try_next=try_next,
        notes=notes,
        config=found.config.to_dict(),
    )


def _bottleneck(found: Measurements) -> Literal["loader", "device", "balanced"]:
    """The model is named only where a perfect loader would gain little."""
    loader, device, train = (found.rates[name] for name in ("loader", "device", "train"))
    if found.loader_is_slower:
        return "loader"
    if train * CLEARLY < device:
        return "loader" if found.loses_together and not found.fight_over_cores else "balanced"
    return "device" if device * CLEARLY < loader else "balanced"


def _next(found: Measurements, bottleneck: str) -> Advice:
    if found.workers and not found.config.train_iterator.persistent_workers and bottleneck != "device":
        return "The workers are started again for every epoch; keep them alive.", {PERSISTENT: True}
    if found.loader_is_slower:
        return _for_loader(found)
    if found.fight_over_cores:
        return _share_cores(found)
    if found.loses_together and not found.workers:
        return "Loading and training take turns in one process; let workers load ahead.", {WORKERS: 2}
    if found.loses_together:
        size = 2 * max(prefetch(found.config.train_iterator, found.loader).batches, 2)
        deeper = {"train_iterator.async_mode": True, "train_iterator.async_options.buffer_size": size}
        return "Batches arrive unevenly; load further ahead.", deeper
    return _for_loader(found) if bottleneck == "balanced" else _for_device(found)


def _for_loader(found: Measurements) -> Advice:
    fastest = max(found.loaders, key=found.loaders.__getitem__)
    if found.loaders[fastest] > CLEARLY * found.rates["loader"]:
        return f"The {fastest} loader was faster on this dataset.", {"benchmark.loader": fastest}
    parallel = max(found.workers, 1)
    wanted = max(parallel + 1, math.ceil(CLEARLY * parallel * found.rates["device"] / found.rates["loader"]))
    if found.loader_waits and found.workers < MOST_WORKERS:
        return "The loader mostly waits, so more workers help, even past the cores.", {
            WORKERS: min(wanted, MOST_WORKERS)
        }
    if found.workers < found.cores:
        return "Cores are free for more workers.", {WORKERS: min(wanted, found.cores)}
    advice = "Loading is bound by the processor: make samples cheaper, or use a host with more cores."
    if found.workers > found.cores:
        return f"{advice} Meanwhile, use one worker a core.", {WORKERS: found.cores}
    if found.config.benchmark.threads == 1 or found.cores == 1:
        return advice, {}
    return f"{advice} Meanwhile, leave the workers more of them.", {"benchmark.threads": 1}


def _share_cores(found: Measurements) -> Advice:
    threads = found.config.benchmark.threads or found.cores
    if found.workers > found.cores or threads == 1:
        return "Fewer workers leave the model more of the cores.", {
            WORKERS: min(found.workers // 2, found.cores)
        }
    return "Leave the loader cores of its own.", {
        "benchmark.threads": max(1, min(threads - 1, found.cores - found.workers))
    }


def _for_device(found: Measurements) -> Advice:
    config = found.config
    batch, accumulation = config.train_iterator.batch_size, config.ipu_options.gradient_accumulation
    if found.backend.runs_eagerly and config.benchmark.path == "plain":
        return "The tuned path is faster.", {"benchmark.path": "tuned"}
    if suggestion := found.backend.suggest(config.benchmark, found.cores):
        return suggestion.reason, dict(suggestion.settings)
    if not config.benchmark.trains:
        advice = "The loader keeps up. Larger batches may raise the throughput, at the cost of latency."
        return advice, {"train_iterator.batch_size": 2 * batch}
    if accumulation % 2 == 0 and not (found.backend.runs_eagerly and select(config).model.has_tuned_path):
        larger = {
            "train_iterator.batch_size": 2 * batch,
            "ipu_options.gradient_accumulation": accumulation // 2,
        }
        return "Larger micro-batches use the device better, at the same global batch.", larger
    advice = "The loader keeps up. If the global batch may grow, larger steps spread the update's cost."
    return advice, {"train_iterator.batch_size": 2 * batch}
