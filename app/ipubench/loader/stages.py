"""The stages of a pass. Each is an iterator of batches that can go on after a sample has raised."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any, Callable, Iterator

from ipubench.loader.buffers import Allocate
from ipubench.loader.crew import Crew
from ipubench.loader.fetch import Batch, Fetcher, Task
from ipubench.loader.strategies import BatchStrategy


class InProcess(Iterator[Batch]):
    def __init__(self, fetcher: Fetcher, tasks: Iterator[Task], allocator: Callable[[], Allocate]) -> None:
        self._fetcher = fetcher
        self._tasks = tasks
        self._allocator = allocator

    def __next__(self) -> Batch:
        batch = self._fetcher.fetch(next(self._tasks), self._allocator())
        if batch is None:
            raise StopIteration
        return batch


class Prefetch(Iterator[Batch]):
    """Workers take turns, as torch's do, and each is kept `depth` tasks ahead."""

    def __init__(self, crew: Crew, tasks: Iterator[Task], depth: int) -> None:
        self._crew = crew
        self._tasks = tasks
        self._depth = depth
        self._turns = deque(range(len(crew.pending)))
        self._sampler_errors: list[Exception] = []
        for worker in list(self._turns) * depth:
            self._submit(worker)

    def __next__(self) -> Batch:
        while self._turns:
            worker = self._turns.popleft()
            if not self._depth:
                self._submit(worker)
            # In a list that is emptied again: an error left in a local would keep this frame, and with it
            # the workers, until the next garbage collection.
            outcome = [self._crew.receive(worker) if self._crew.pending[worker] else None]
            if outcome[0] is None:
                continue
            self._turns.append(worker)
            if self._depth:
                self._submit(worker)
            if isinstance(outcome[0], Batch):
                return outcome[0]
            raise outcome.pop()  # type: ignore[misc]
        if self._sampler_errors:
            raise self._sampler_errors.pop()
        raise StopIteration

    def _submit(self, worker: int) -> None:
        try:
            task = next(self._tasks, None)
        except Exception as error:
            # It is due after the batches that came before it.
            self._sampler_errors.append(error)
            self._tasks, task = iter(()), None
        if task is not None:
            self._crew.submit(worker, task)


class Regroup(Iterator[Batch]):
    """Lets a strategy cut lists of samples into batches. One strategy sees them all, whoever loaded them."""

    def __init__(
        self,
        chunks: Iterator[Batch],
        strategy: BatchStrategy,
        collate: Callable[[int, list[Any]], Any],
        drop_last: bool,
    ) -> None:
        self._chunks = chunks
        self._strategy = strategy
        self._collate = collate
        self._drop_last = drop_last
        self._waiting: deque[Any] = deque()
        self._numbers = itertools.count()

    def __next__(self) -> Batch:
        samples = None
        while not samples:
            if self._waiting:
                samples = self._strategy.add(self._waiting.popleft())
            elif (chunk := next(self._chunks, None)) is not None:
                self._waiting.extend(chunk.data)
            elif self._drop_last or not (samples := self._strategy.flush()):
                raise StopIteration
        return Batch(self._collate(next(self._numbers), samples), len(samples))


class Replay(Iterator[Batch]):
    """Reaches a position that cannot be jumped to by loading, and dropping, the batches before it."""

    def __init__(self, batches: Iterator[Batch], skip: int) -> None:
        self._batches = batches
        self._skip = skip

    def __next__(self) -> Batch:
        while self._skip:
            next(self._batches)
            self._skip -= 1
        return next(self._batches)
