"""Record the batches that a script draws from torch's, ipubench's or PopTorch's loader.

torch has no hooks on its loader, so this wraps methods that have not changed between torch 2.0 and 2.13.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
import weakref
from collections import deque
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import DataLoader, default_collate

from ..messages import LoaderInfo
from ..patching import patch
from ..settings import Settings
from ..spans import Sizes
from ..whole_run.loops import running_loops
from .inputs import InputReader, main_tensor, sizes_of, tensors_in
from .replay import Replay
from .sources import SourceTracer
from .timeline import Timeline

_FEWEST_UNTIMED, _FEWEST_SAMPLED, _SAMPLED_IN_RANKS = 2, 6, 30
"""Batches of a validation pass. Ranks must all stop at the same one, so they cannot go by the clock."""


class _Epoch:
    """One iteration over a loader."""

    def __init__(
        self, number: int, dataset: int, loader: LoaderInfo, batch_size: int | None, has_default_collate: bool
    ) -> None:
        self.number, self.dataset, self.loader = number, dataset, loader
        self.drawn, self.started = 0, time.perf_counter()
        self.is_trained_on = self.is_over = False
        self.source: Callable[[], Any] = lambda: None
        """A weak reference to its loader."""
        self.index_counts: deque[int | None] | None = None
        """How many indices the sampler gave for each batch that is still to come, if that is being followed."""
        self._batch_size = batch_size
        self._axis = 0 if has_default_collate else None

    def length(self, iterator: Any = None) -> int | None:
        for sized in (self.source(), iterator):
            with contextlib.suppress(TypeError, NotImplementedError):
                return len(sized)
        return None

    def measure(self, batch: Any) -> tuple[int | None, Sizes]:
        tensors = tensors_in(batch) or _fields_of(batch)
        fields = batch if isinstance(batch, (list, tuple)) else ()
        sizes = first, second, listed = sizes_of(main_tensor(tensors), (*fields, batch))
        samples = self._samples_in(batch, sizes)
        if first < second == samples:
            # Either time comes first, or the collate function dropped samples. The labels may show which.
            labels = {len(tensor) for tensor in tensors if tensor.dim() == 1}
            sizes = (
                (0, second, listed) if second in labels else (first, 0, listed) if first in labels else sizes
            )
        return samples, sizes

    def _samples_in(self, batch: Any, sizes: Sizes) -> int | None:
        if self.index_counts:
            return self.index_counts.popleft()
        if self._axis is None and self._batch_size in sizes:
            self._axis = sizes.index(self._batch_size)
        if self._axis is not None and sizes[self._axis]:
            return sizes[self._axis]
        is_list_of_samples = isinstance(batch, list) and len(batch) == self._batch_size
        return self._batch_size if is_list_of_samples else None


class LoaderHooks:
    def __init__(self, timeline: Timeline, inputs: InputReader, settings: Settings) -> None:
        self.loaders: dict[int, LoaderInfo] = {}
        """The description of the loader that each dataset was last drawn through, which may itself be gone."""
        self.tracer = SourceTracer()
        self._timeline, self.inputs, self._settings = timeline, inputs, settings
        self._numbers = itertools.count(1)
        self._epochs: dict[weakref.ref[Any], _Epoch] = {}
        """By iterator. It may outlive these hooks, and later ones must not find its old counts."""
        self._first_counts: deque[int | None] | None = None
        self._replays: dict[int, Replay] = {}
        self._latest: _Epoch | None = None
        self._training: _Epoch | None = None
        self._validation_seconds = math.inf
        self._most_batches: Callable[[], float] | None = None
        timeline.before_span.append(self._before_span)

    def watch_torch(self, undo: contextlib.ExitStack | None = None) -> None:
        hooks, base = self, torch.utils.data.dataloader._BaseDataLoaderIter
        map_style = torch.utils.data.dataloader._DatasetKind.Map
        start, draw, next_index = DataLoader.__iter__, base.__next__, base._next_index

        @functools.wraps(start)
        def __iter__(loader: Any) -> Any:
            if not hooks._timeline.is_recording():
                return start(loader)
            if hooks._settings.in_process:
                loader.num_workers = loader.timeout = 0
            # Workers are handed their first indices before the iterator is returned.
            counts: deque[int | None] = deque()
            hooks._first_counts = counts
            try:
                with hooks._starting(loader) as epoch:
                    iterator = start(loader)
            finally:
                hooks._first_counts = None
            epoch.index_counts = counts
            hooks._remember(iterator, epoch)
            return iterator

        @functools.wraps(draw)
        def __next__(iterator: Any) -> Any:
            if not hooks._timeline.is_recording():
                return draw(iterator)
            if not (epoch := hooks._epochs.get(weakref.ref(iterator))):
                epoch = hooks._epoch(_LoaderOf(iterator))
                hooks._remember(iterator, epoch)
            return hooks._draw(epoch, draw, iterator)

        @functools.wraps(next_index)
        def _next_index(iterator: Any) -> Any:
            index = next_index(iterator)  # type: ignore[no-untyped-call]
            if iterator._dataset_kind == map_style:
                counts = hooks._first_counts
                if counts is None and (epoch := hooks._epochs.get(weakref.ref(iterator))):
                    counts = epoch.index_counts
                if counts is not None:
                    counts.append(_length(index))
            return index

        for owner, method in ((DataLoader, __iter__), (base, __next__), (base, _next_index)):
            patch(owner, method.__name__, method, undo)

    def watch_subclass(self, kind: Any, undo: contextlib.ExitStack | None = None) -> None:
        """For a loader that has iterators of its own."""
        start = kind.__iter__

        # ipubench's loader looks through callers of this name for the framework that is iterating.
        @functools.wraps(start)
        def __iter__(loader: Any) -> Any:
            if not self._timeline.is_recording():
                return start(loader)
            with self._starting(loader) as epoch:
                iterator = start(loader)

            def draw() -> Any:
                return self._draw(epoch, next, iterator) if self._timeline.is_recording() else next(iterator)

            return _Watched(iterator, draw)

        patch(kind, "__iter__", __iter__, undo)

    def replay(self, dataset: int) -> None:
        """From now on, that dataset's loader yields its next few batches over and over."""
        self._replays[dataset] = Replay(self.loaders.get(dataset, LoaderInfo()).batches)

    def training_batches(self) -> int | None:
        if not self._training:
            return None
        return self._training.length() or self._training.loader.batches

    def end_training_epoch(self) -> None:
        if self._training:
            self._training.is_over = True

    def sample_validation(self, seconds: float, most_batches: Callable[[], float] | None) -> None:
        """From now on, end a validation pass after this long. A Trainer gives `most_batches`."""
        self._validation_seconds, self._most_batches = seconds, most_batches

    def _remember(self, iterator: Any, epoch: _Epoch) -> None:
        """A WeakKeyDictionary forgets through a callback in Python, which would swallow a pending Ctrl-C."""
        self._epochs[weakref.ref(iterator, self._epochs.pop)] = epoch

    def _before_span(self, kind: str) -> None:
        if kind in ("backward", "device") and self._latest:
            self._training, self._latest = self._latest, None
            self._training.is_trained_on = True

    def _unseen_batches(self, epoch: _Epoch, iterator: Any) -> int:
        """What is left of a validation pass that should end now; or else 0."""
        fewest = _FEWEST_SAMPLED if self._validation_seconds else _FEWEST_UNTIMED
        if epoch.is_trained_on or epoch.drawn < fewest or math.isinf(self._validation_seconds):
            return 0
        if self._training and epoch.dataset == self._training.dataset and torch.is_grad_enabled():
            return 0  # the first step of an epoch, which accumulates many batches
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            if epoch.drawn < _SAMPLED_IN_RANKS:
                return 0
        elif time.perf_counter() < epoch.started + self._validation_seconds:
            return 0
        length = epoch.length(iterator) or 0
        if self._most_batches:
            length = int(min(length, self._most_batches()))
        elif not any(loop.is_drawing and not loop.may_end_early for loop in running_loops()[-1:]):
            return 0  # its length is not the loader's
        return length - epoch.drawn if length > 1.5 * epoch.drawn else 0

    def _epoch(self, loader: Any) -> _Epoch:
        dataset = id(loader.dataset)
        batches = self.loaders.get(dataset, LoaderInfo()).batches
        # A user's `__len__` may draw random numbers, so `watch` never calls it.
        if self._settings.is_paired and dataset not in self.loaders:
            with contextlib.suppress(TypeError, NotImplementedError):
                batches = len(loader)
        packages = {
            kind.__module__.partition(".")[0] for kind in type(loader).__mro__ if kind is not _LoaderOf
        }
        info = LoaderInfo(
            kind="poptorch" if "poptorch" in packages else "native" if "ipubench" in packages else "torch",
            workers=loader.num_workers,
            prefetched=loader.num_workers * (loader.prefetch_factor or 0),
            persistent_workers=loader.persistent_workers,
            batches=batches,
        )
        size = getattr(loader, "combinedBatchSize", None) or loader.batch_size
        is_default = (size or loader.batch_sampler) is not None and loader.collate_fn in (
            default_collate,
            None,
        )
        self.inputs.may_be_padded |= not is_default
        epoch = _Epoch(next(self._numbers), dataset, info, size, is_default)
        epoch.source = weakref.ref(loader)
        return epoch

    @contextlib.contextmanager
    def _starting(self, loader: Any) -> Iterator[_Epoch]:
        epoch = self._epoch(loader)
        with self._timeline.span("iter") as span:
            span.dataset, span.epoch = epoch.dataset, epoch.number
            yield epoch

    def _draw(self, epoch: _Epoch, draw: Callable[[Any], Any], iterator: Any) -> Any:
        span = self._timeline.open("exhausted")
        span.dataset, span.epoch = epoch.dataset, epoch.number
        self.loaders[epoch.dataset] = epoch.loader
        try:
            span.unseen_batches = 0 if epoch.is_over else self._unseen_batches(epoch, iterator)
            if epoch.is_over or span.unseen_batches:
                epoch.is_over = True
                raise StopIteration
            self._latest = epoch
            replay = self._replays.get(epoch.dataset)
            if replay and replay.is_full():
                batch, span.samples, span.sizes = replay.next(epoch.drawn)
            else:
                batch = draw(iterator)
                with contextlib.suppress(Exception):  # this may call the batch's own `to_dict`
                    span.samples, span.sizes = epoch.measure(batch)
                if replay:
                    replay.keep(batch, span.samples, span.sizes)
            span.source = self.tracer.label(batch, self._timeline.spans)
            span.kind = "batch"
            epoch.drawn += 1
            return batch
        finally:
            self._timeline.close(span)


class _LoaderOf:
    """Stands for the loader of an iterator that `DataLoader.__iter__` did not make, as in torchdata and fastai."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self.dataset, self.collate_fn = iterator._dataset, iterator._collate_fn
        self.batch_sampler = iterator._index_sampler if iterator._auto_collation else None
        self.batch_size = getattr(self.batch_sampler, "batch_size", None)
        self.num_workers, self.persistent_workers = iterator._num_workers, iterator._persistent_workers
        self.prefetch_factor = getattr(iterator, "_prefetch_factor", None)

    def __len__(self) -> int:
        return len(self._iterator)


class _Watched:
    def __init__(self, iterator: Any, draw: Callable[[], Any]) -> None:
        self._iterator, self._draw = iterator, draw

    def __iter__(self) -> _Watched:
        return self

    def __next__(self) -> Any:
        return self._draw()

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def _fields_of(batch: Any) -> list[torch.Tensor]:
    """Those of a batch of graphs, or of another object. Its features come before its indices."""
    fields = batch.to_dict() if hasattr(type(batch), "to_dict") else getattr(batch, "__dict__", None)
    return sorted(tensors_in(fields), key=lambda tensor: not tensor.is_floating_point())


def _length(index: Any) -> int | None:
    """A sampler without batching gives one index, whose item may be a sample or a whole batch."""
    is_batch = isinstance(index, (list, tuple, range)) or getattr(index, "ndim", 0) == 1
    return len(index) if is_batch else None
