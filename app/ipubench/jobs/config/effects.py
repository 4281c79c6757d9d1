"""Which of the keys that a user gave make no difference to a run."""

from __future__ import annotations

from typing import Iterable, Iterator

from ipubench.backends.protocol import Backend
from ipubench.backends.registry import all_backends
from ipubench.config import Config
from ipubench.config.data_keys import TrainIterator
from ipubench.config.dotted import PARAMS
from ipubench.config.fields import Mark
from ipubench.workloads.registry import Selection, unread_keys


def without_effect(config: Config, workload: Selection, backend: Backend | None, loader: str) -> list[str]:
    """The given keys that this run ignores; `backend` is None when there is no model.

    A section in which every given key is ignored appears as `section.*`.
    """
    given = list(config.given())
    ignored = set(_with_prefix(given, _ignored_prefixes(config, workload, backend, loader)))
    brief = []
    for key in given:
        if key in ignored:
            sections = (key[: at + 1] for at, letter in enumerate(key) if letter == ".")
            members = ((section, _with_prefix(given, [section])) for section in sections)
            whole = (f"{section}*" for section, keys in members if len(keys) > 1 and ignored.issuperset(keys))
            brief.append(next(whole, key))
    return list(dict.fromkeys(brief))


def _with_prefix(keys: Iterable[str], prefixes: Iterable[str]) -> list[str]:
    wanted = tuple(prefixes)
    return [key for key in keys if f"{key}.".startswith(wanted)]


def _ignored_prefixes(
    config: Config, workload: Selection, backend: Backend | None, loader: str
) -> Iterator[str]:
    unread = unread_keys(workload, with_model=backend is not None)
    yield from (f"{key}." for key in [*unread, *config.marked(Mark.UNUSED)])
    if not _with_prefix([PARAMS], workload.data.keys + (workload.model.keys if backend else ())):
        yield f"{PARAMS}."
    if config.benchmark.steps is not None:
        yield "trainer.num_epochs"
    yield from _ignored_by_backend(config, backend)
    yield from _ignored_by_loader(config.train_iterator, loader)


def _ignored_by_backend(config: Config, backend: Backend | None) -> Iterator[str]:
    for other in all_backends():
        yield from other.ignored_keys(config.ipu_options) if other is backend else other.own_keys
    if not (backend and backend.runs_eagerly):
        eager = ("path", "micro_batches_per_pass", "compile", "bfloat16", "channels_last")
        yield from (f"benchmark.{key}" for key in eager)
    if not (backend and backend.computes_on_host):
        yield "benchmark.matmul"
    if backend is None:
        yield from ("trainer.dtype", "benchmark.backend")
    if backend is None or not config.benchmark.trains:
        yield from ("optimizer.", "scheduler.", "benchmark.cuda.fused_optimizer")
    if not config.benchmark.trains:
        yield from ("ipu_options.gradient_accumulation", "benchmark.micro_batches_per_pass")
    if config.optimizer.name != "sgd":
        yield "optimizer.momentum"


def _ignored_by_loader(iterator: TrainIterator, loader: str) -> Iterator[str]:
    ahead = "train_iterator.async_options."
    if loader != "poptorch":
        yield from (ahead + key for key in ("early_preload", "miss_sleep_time_in_ms", "sharing_strategy"))
    if loader != "native":
        yield "benchmark.cuda.overlap_copies"
    if loader != "native" or not iterator.num_workers:
        yield "train_iterator.worker_mode"
    if not iterator.num_workers:
        yield "train_iterator.persistent_workers"
    if not iterator.async_mode or (loader == "torch" and not iterator.num_workers):
        yield ahead
