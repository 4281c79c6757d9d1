"""`poptorch.DataLoader`. Async mode starts no process here, but keeps the rules that PopTorch's process imposes."""

import enum
import pickle

import torch
from torch.utils.data import IterableDataset, Subset

from poptorch.options import Error, Options

DataLoaderMode = enum.IntEnum("DataLoaderMode", "Sync Async AsyncRebatched", start=0)
SharingStrategy = enum.IntEnum("SharingStrategy", "SharedMemory FileSystem Fork ForkServer", start=0)
loaders = []


def _async_settings(
    buffer_size=3,
    miss_sleep_time_in_ms=0.1,
    load_indefinitely=True,
    early_preload=False,
    sharing_strategy=SharingStrategy.ForkServer,
):
    return locals()


class DataLoader(torch.utils.data.DataLoader):
    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        shuffle=None,
        num_workers=0,
        drop_last=True,
        persistent_workers=None,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        async_options=None,
        rebatched_worker_size=None,
        **kwargs,
    ):
        assert drop_last and not shuffle and "batch_sampler" not in kwargs, "not supported by the stand-in"
        assert isinstance(options, Options)
        options.values.frozen = True
        self.combinedBatchSize = step = batch_size * options._micro_batches()
        if options.Distributed.numProcesses > 1 and auto_distributed_partitioning:
            dataset = _shard(dataset, step, options.Distributed.processId, options.Distributed.numProcesses)
        # As in PopTorch, a string is not an error: it matches no mode, which gives Sync.
        is_rebatched = mode == DataLoaderMode.AsyncRebatched
        is_async = is_rebatched or mode == DataLoaderMode.Async
        self.async_settings = _async_settings(**(async_options or {})) if is_async else None
        worker_size = rebatched_worker_size if is_rebatched and rebatched_worker_size else step
        assert worker_size <= step, "rebatched_worker_size must be <= to the combined batch size"
        assert step > 1 or not is_rebatched, "rebatched_size must be None or greater than 1"
        if is_async and self.async_settings["sharing_strategy"] != SharingStrategy.Fork:
            dataset, kwargs = pickle.loads(pickle.dumps((dataset, kwargs)))
        super().__init__(
            dataset,
            worker_size,
            num_workers=num_workers,
            drop_last=not is_rebatched,
            persistent_workers=num_workers > 0 if persistent_workers is None else persistent_workers,
            **kwargs,
        )
        self.terminated = False
        self._accessor = _Accessor(super().__iter__, step if is_rebatched else None) if is_async else None
        loaders.append(self)

    def __len__(self):
        return len(self.dataset) // self.combinedBatchSize

    def __iter__(self):
        return super().__iter__() if self._accessor is None else iter(self._accessor)

    def terminate(self):
        self.terminated = True
        # Only Async mode stops here. Sync mode's workers live until the loader is garbage-collected.
        if self._accessor is not None:
            self._accessor.batches = self._iterator = None


def _shard(dataset, step, rank, world_size):
    assert not isinstance(dataset, IterableDataset), (
        "auto_distributed_partitioning not supported for IterableDataset"
    )
    size = step * (len(dataset) // (step * world_size))
    if not size:
        raise ZeroDivisionError
    return Subset(dataset, range(rank * size, (rank + 1) * size))


class _NotFlatTensors(Exception):
    pass


class _Accessor:
    """The Async iterator. There is one per loader, and `iter()` restarts the epoch once a batch was taken."""

    def __init__(self, start_epoch, rebatched_size):
        self._start_epoch, self._rebatched_size = start_epoch, rebatched_size
        self._layout, self._current, self._was_used = None, [], False
        self.batches = self._epoch()
        try:
            self._preloaded = [next(self.batches)]
        except _NotFlatTensors:
            # PopTorch raises this or the Error below, by a race. This is the one that is easier to overlook.
            raise ConnectionResetError("Connection reset by peer") from None
        except Exception:
            raise Error("AsynchronousDataAccessor worker thread failed to start") from None
        # The first batch fixes the shapes and types of the shared-memory buffers.
        self._layout = [torch.empty_like(tensor) for tensor in self._preloaded[0]]

    def __iter__(self):
        assert self.batches is not None
        if self._was_used:
            self.batches, self._was_used = self._epoch(), False
        return self

    def __next__(self):
        assert self.batches is not None
        # PopTorch reuses the previous batch's buffer some time from now. Spoil it at once, so that misuse shows.
        for tensor in self._current:
            tensor.fill_(float("nan") if tensor.is_floating_point() else -1)
        self._was_used = True
        try:
            tensors = self._preloaded.pop() if self._preloaded else next(self.batches)
            self._current = [like.clone().copy_(tensor) for like, tensor in zip(self._layout, tensors)]
        except StopIteration:
            raise
        except Exception:
            raise AssertionError("An error occurred in the data fetcher") from None
        if self._is_tensor:
            return self._current[0]
        return dict(zip(self._keys, self._current)) if self._keys else list(self._current)

    def _epoch(self):
        """Yield each batch as a flat list of tensors."""
        size, pending = self._rebatched_size, None
        for batch in self._start_epoch():
            self._is_tensor, self._keys = (
                torch.is_tensor(batch),
                list(batch) if isinstance(batch, dict) else [],
            )
            tensors = [batch] if self._is_tensor else list(batch.values() if self._keys else batch)
            if not all(torch.is_tensor(tensor) for tensor in tensors):
                raise _NotFlatTensors
            if size is None:
                yield tensors
                continue
            pending = tensors if pending is None else [torch.cat(pair) for pair in zip(pending, tensors)]
            if len(pending[0]) >= size:
                yield [tensor[:size] for tensor in pending]
                pending = [tensor[size:] for tensor in pending]
