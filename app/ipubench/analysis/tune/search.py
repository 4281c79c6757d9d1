"""Which settings to try, and which to pick. Nothing runs here, so a saved search can be replayed."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable, Dict, Iterable, Mapping, Sequence

from ipubench.analysis.records import TrialRow
from ipubench.analysis.tune.latency import is_far_over, meets
from ipubench.backends.registry import backend_named, loader_name
from ipubench.config import Config
from ipubench.jobs.config.advice import MOST_WORKERS, PERSISTENT, WORKERS
from ipubench.workloads.registry import select

Settings = Dict[str, Any]
_Directions = Iterable[Iterable[Settings]]
"""The ways to move along one axis, such as more workers and fewer. Each lists its changes in order."""

INSTANCES = "instances"
MODE = "train_iterator.worker_mode"
BUFFER = "train_iterator.async_options.buffer_size"
ASYNC = "train_iterator.async_mode"
THREADS = "benchmark.threads"
BATCH = "train_iterator.batch_size"
ACCUMULATION = "ipu_options.gradient_accumulation"
CHANNELS_LAST = "benchmark.channels_last"
MATMUL = "benchmark.matmul"
COMPILE = "benchmark.compile"
BFLOAT16 = "benchmark.bfloat16"
ALLOCATOR = "benchmark.keep_freed_memory"
_FOR_GPUS = ("benchmark.cuda.fused_optimizer", "benchmark.cuda.overlap_copies")
SEARCHED = (WORKERS, MODE, ASYNC, BUFFER, THREADS, BATCH, ACCUMULATION)

_LARGEST_BATCH = 2**16
_SOME_WAIT = 0.02


class SettingsSearch:
    def __init__(
        self,
        config: Config,
        instances: int,
        cores: int,
        tie: float,
        max_latency: float | None = None,
        allows_lower_precision: bool = False,
    ) -> None:
        """Rates within the share `tie` of each other count as equal. `max_latency` limits the p99, in seconds."""
        self._max_latency, self._allows_lower_precision = max_latency, allows_lower_precision
        self.rows: list[TrialRow] = []
        self._config, self._cores, self._tie = config, cores, tie
        self._instances = instances

    def value(self, settings: Mapping[str, Any], key: str) -> Any:
        if key in settings:
            return settings[key]
        return self._instances if key == INSTANCES else self._config.value(key)

    def cost(self, settings: Mapping[str, Any]) -> tuple[int, ...]:
        return (
            self.value(settings, INSTANCES),
            self.value(settings, WORKERS),
            self.value(settings, THREADS) or self._cores,
            self.value(settings, BUFFER),
            # Of two batch sizes with one rate, the smaller has the lower latency.
            0 if self._config.benchmark.trains else self.value(settings, BATCH),
        )

    def pick(self) -> TrialRow | None:
        """The cheapest setting that ties with the best; among those, the one that changes least."""
        allowed = [row for row in self.rows if meets(row, self._max_latency)]
        best = max(map(_rate, allowed), default=0.0)
        ties = [row for row in allowed if best and _rate(row) >= best * (1 - self._tie)]
        return min(
            ties, key=lambda row: (self.cost(row.settings), len(row.settings), -_rate(row)), default=None
        )

    def sweep(self, choices: Mapping[str, Sequence[Any]], measure: Callable[[Settings], TrialRow]) -> None:
        for settings in self.combinations(choices):
            self.attempt(settings, measure)

    def combinations(self, choices: Mapping[str, Sequence[Any]]) -> Iterable[Settings]:
        for values in itertools.product(*choices.values()):
            settings = dict(zip(choices, values))
            if BATCH in settings and ACCUMULATION not in settings:
                settings.update(self._resized(settings[BATCH]))
            yield settings

    def climb(self, measure: Callable[[Settings], TrialRow]) -> None:
        """Coordinate search. The worker count is searched again last, since other settings move its optimum."""
        loading = self._persistence, self._workers, self._persistence, self._mode, self._buffer
        if not self._config.benchmark.trains:
            self._sweep_batch(measure)
        computing = (
            self._matmul,
            self._allocator,
            self._threads,
            self._batch,
            partial(self._switch_on, CHANNELS_LAST),
        )
        on_gpus = [partial(self._on_gpu, key) for key in _FOR_GPUS]
        # Compiling comes last, because every later trial would have to compile too.
        axes: list[Callable[[TrialRow], _Directions]] = [*loading, *computing, *on_gpus, self._precision]
        for axis in [*axes, self._workers, self._compile]:
            row = self.pick() or self.rows[0]
            for changes in axis(row):
                if self._walk(row, changes, measure):
                    break

    def attempt(self, settings: Settings, measure: Callable[[Settings], TrialRow]) -> TrialRow:
        changes = {key: value for key, value in settings.items() if value != self.value({}, key)}
        known = next((row for row in self.rows if row.settings == changes), None)
        if known is None:
            known = measure(changes)
            self.rows.append(known)
        return known

    def _sweep_batch(self, measure: Callable[[Settings], TrialRow]) -> None:
        """Double the batch size from 1, until it fails, misses the latency limit, or twice brings no gain."""
        rates: list[float] = []
        for size in [1, *_doublings(1, _LARGEST_BATCH)]:
            row = self.attempt({BATCH: size}, measure)
            rates.append(_rate(row))
            has_levelled = len(rates) > 2 and max(rates[-2:]) < max(rates[:-2]) * (1 + self._tie)
            if not rates[-1] or has_levelled or is_far_over(row.latency_percentiles, self._max_latency):
                return

    def _walk(
        self, start: TrialRow, changes: Iterable[Settings], measure: Callable[[Settings], TrialRow]
    ) -> bool:
        """Try the changes in order; stop at the first that is not the new best. Returns whether any was."""
        last = start
        for change in changes:
            row = self.attempt({**last.settings, **change}, measure)
            if row is not self.pick() and WORKERS not in change and _waits(row) and not _waits(last):
                # The change made the device faster, but the loader could not follow.
                more = min(2 * max(self.value(row.settings, WORKERS), 1), MOST_WORKERS)
                row = self.attempt({**row.settings, WORKERS: more}, measure)
            if row is not self.pick():
                break
            last = row
        return last is not start

    def _workers(self, row: TrialRow) -> _Directions:
        now = self.value(row.settings, WORKERS)
        # With no workers a loader can slow the model without being waited for, by holding the GIL.
        if not now or _waits(row):
            yield ({WORKERS: count} for count in _doublings(max(now, 1), MOST_WORKERS))
        if now:
            yield [{WORKERS: 0}]
            yield ({WORKERS: count} for count in _halvings(now))

    def _persistence(self, row: TrialRow) -> _Directions:
        if self.value(row.settings, WORKERS) and not self.value(row.settings, PERSISTENT) and _waits(row):
            yield [{PERSISTENT: True}]

    def _mode(self, row: TrialRow) -> _Directions:
        loader = loader_name(
            self._config.benchmark.loader, backend_named(row.backend) if row.backend else None
        )
        if loader == "native" and self.value(row.settings, WORKERS):
            # `auto` means processes for nearly every dataset, so threads are the alternative to it.
            yield [{MODE: "process" if self.value(row.settings, MODE) == "thread" else "thread"}]

    def _buffer(self, row: TrialRow) -> _Directions:
        if _waits(row):
            ahead = max(self.value(row.settings, BUFFER), self.value(row.settings, WORKERS))
            yield ({ASYNC: True, BUFFER: size} for size in _doublings(ahead, 4 * ahead))

    def _threads(self, row: TrialRow) -> _Directions:
        if row.backend and backend_named(row.backend).computes_on_host:
            now = self.value(row.settings, THREADS) or self._cores
            yield ({THREADS: count} for count in _doublings(now, self._cores))
            yield ({THREADS: count} for count in _halvings(now))

    def _batch(self, row: TrialRow) -> _Directions:
        now, whole = self.value(row.settings, BATCH), self._per_replica
        if not self._config.benchmark.trains:
            # The other settings may have made room for a larger batch since the sweep.
            yield ({BATCH: size} for size in _doublings(now, _LARGEST_BATCH))
            return
        sizes = [size for size in range(1, min(whole, _LARGEST_BATCH) + 1) if whole % size == 0]
        yield map(self._resized, _spaced([size for size in sizes if size > now], now))
        yield map(self._resized, _spaced([size for size in reversed(sizes) if size < now], now))

    def _matmul(self, row: TrialRow) -> _Directions:
        """Try the library that is not in use."""
        benchmark = self._config.benchmark
        is_on_cpu = row.backend and backend_named(row.backend).computes_on_host
        if is_on_cpu and not (benchmark.compile or benchmark.bfloat16):
            yield from self._switch_on(MATMUL, row, "default" if row.matmul_library == "oneDNN" else "onednn")

    def _allocator(self, row: TrialRow) -> _Directions:
        """A tuned path keeps freed memory already."""
        is_tuned = self._config.benchmark.path == "tuned" and select(self._config).model.has_tuned_path
        is_on_cpu = row.backend and backend_named(row.backend).computes_on_host
        return self._switch_on(ALLOCATOR, row) if is_on_cpu and not is_tuned else ()

    def _on_gpu(self, key: str, row: TrialRow) -> _Directions:
        return self._switch_on(key, row) if row.backend and backend_named(row.backend).is_asynchronous else ()

    def _precision(self, row: TrialRow) -> _Directions:
        return self._switch_on(BFLOAT16, row) if self._allows_lower_precision else ()

    def _compile(self, row: TrialRow) -> _Directions:
        return () if self._config.benchmark.generates else self._switch_on(COMPILE, row)

    def _switch_on(self, key: str, row: TrialRow, value: Any = True) -> _Directions:
        """Try `value`, unless the user set this key, or the job mostly waits for its loader and so cannot gain."""
        has_eager_model = (
            self._config.benchmark.mode != "loader"
            and row.backend
            and backend_named(row.backend).runs_eagerly
        )
        if has_eager_model and key not in self._config.given() and (row.loader_wait_fraction or 0.0) < 0.5:
            yield [{key: value}]

    @property
    def _per_replica(self) -> int:
        return self._config.train_iterator.batch_size * self._config.ipu_options.gradient_accumulation

    def _resized(self, batch: int) -> Settings:
        """Set the micro-batch size, and keep the global batch size if the new size divides it."""
        accumulation, rest = divmod(self._per_replica, batch)
        keeps_global_size = self._config.benchmark.trains and not rest
        return {BATCH: batch, ACCUMULATION: accumulation} if keeps_global_size else {BATCH: batch}


def _rate(row: TrialRow) -> float:
    return row.samples_per_sec or 0.0


def _waits(row: TrialRow) -> bool:
    return (row.loader_wait_fraction or 0.0) > _SOME_WAIT


def _doublings(start: int, most: int) -> Iterable[int]:
    while start < most:
        start = min(2 * start, most)
        yield start


def _halvings(start: int) -> Iterable[int]:
    while start > 1:
        start //= 2
        yield start


def _spaced(sizes: Sequence[int], last: int) -> Iterable[int]:
    """Keep sizes that are a factor of two apart. Closer ones would tie, which ends the search early."""
    for size in sizes:
        if max(size, last) >= 2 * min(size, last):
            yield size
            last = size
