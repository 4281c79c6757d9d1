"""Loading one batch: the same code in the caller's thread, a worker thread and a worker process."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple

from ipubench.loader.buffers import Allocate
from ipubench.loader.collate import collate_into
from ipubench.loader.config import LoaderConfig
from ipubench.loader.failures import locate, name_samples
from ipubench.loader.order import share
from ipubench.loader.seeding import Streams
from ipubench.loader.worker_info import call_unannounced


@dataclass(frozen=True)
class Job:
    """What a worker is given once."""

    dataset: Any
    config: LoaderConfig
    iterable: bool
    batched: bool
    group_size: int  # samples that one task draws from an iterable dataset
    drop_short: bool
    collate_fn: Callable[[Any], Any] | None  # None is the default collation
    worker_init_fn: Callable[[int], None] | None


class PassStart(NamedTuple):
    epoch: int
    dataset_epoch: int | None  # for the `set_epoch` of a worker's own copy of the dataset
    worker_seed: int


class Task(NamedTuple):
    number: int
    indices: Any  # None for an iterable dataset


class Batch(NamedTuple):
    data: Any
    items: int


class Fetcher:
    def __init__(self, job: Job, worker: int = 0) -> None:
        self._job = job
        self._worker = worker
        self._streams: Streams | None = None
        self._samples: Iterator[Any] = iter(())
        self._drawn = 0
        self._setup_error: Exception | None = None

    def initialise_worker(self) -> None:
        if self._job.worker_init_fn is not None:
            self._set_up("worker_init_fn", self._job.worker_init_fn, self._worker)

    def set_dataset_epoch(self, start: PassStart) -> None:
        if start.dataset_epoch is not None:
            self._set_up("set_epoch", self._job.dataset.set_epoch, start.dataset_epoch)

    def begin(self, start: PassStart) -> None:
        config = self._job.config
        # Threads share the generators with the caller, who would be disturbed by any seeding.
        if config.seed is not None and (config.uses_processes or not config.producers):
            # The ranks take turns at one iterable stream, so they must all see the same one.
            self._streams = Streams(config.seed, start.epoch, 0 if self._job.iterable else config.dp_rank)
        if self._job.iterable:
            self._samples = share(self._job.dataset, config.dp_rank, config.dp_world_size)
            self._drawn = 0

    def fetch(self, task: Task, allocate: Allocate) -> Batch | None:
        """None when an iterable dataset has run out."""
        if self._setup_error is not None:
            raise self._setup_error
        if self._streams is None:
            return self._load(task, allocate)
        if self._job.config.uses_processes:
            self._streams.enter(task.number)
            return self._load(task, allocate)
        return self._streams.call(task.number, self._load, task, allocate)

    def _set_up(self, name: str, function: Callable[[int], None], argument: int) -> None:
        try:
            function(argument)
        except Exception as error:
            self._setup_error = locate(error, f"in worker {self._worker}, in {name}")

    def _load(self, task: Task, allocate: Allocate) -> Batch | None:
        job = self._job
        if job.iterable:
            samples = self._draw()
            items = len(samples)
            if not items or (job.drop_short and items < job.group_size):
                return None
        elif job.batched:
            samples, items = self._look_up(task.indices), len(task.indices)
        else:
            samples, items = self._look_up_each([task.indices]), 1
        try:
            if job.collate_fn is None:
                return Batch(collate_into(samples, allocate, job.config.uses_processes), items)
            return Batch(call_unannounced(job.collate_fn, samples if job.batched else samples[0]), items)
        except Exception as error:
            what = "a batch" if job.iterable else name_samples(task.indices)
            raise locate(error, f"{what}, in collation")  # noqa: B904 (mostly the same error)

    def _look_up(self, indices: list[Any]) -> Any:
        look_up_all = getattr(self._job.dataset, "__getitems__", None)
        if not look_up_all:
            return self._look_up_each(indices)
        try:
            return look_up_all(indices)
        except Exception as error:
            raise locate(error, name_samples(indices))  # noqa: B904

    def _look_up_each(self, indices: list[Any]) -> list[Any]:
        dataset, samples = self._job.dataset, []
        try:
            for index in indices:
                samples.append(dataset[index])
        except Exception as error:
            raise locate(error, name_samples(index))  # noqa: B904
        return samples

    def _draw(self) -> list[Any]:
        samples: list[Any] = []
        try:
            samples.extend(itertools.islice(self._samples, self._job.group_size))
        except Exception as error:
            raise locate(error, f"sample {self._drawn + len(samples)} of the stream")  # noqa: B904
        self._drawn += len(samples)
        return samples
