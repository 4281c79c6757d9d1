import enum
import pickle

import torch

from poptorch.options import Error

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
        **kwargs,
    ):
        assert drop_last and not shuffle, "beyond the stand-in"
        options.frozen = True
        step, (index, count) = batch_size * options.micro_batches, options.process
        # As in PopTorch, a string is not an error: it just never matches.
        self.async_settings = (
            _async_settings(**(async_options or {})) if mode == DataLoaderMode.Async else None
        )
        self.terminated = False
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        if count > 1 and auto_distributed_partitioning:
            assert not is_stream, "auto_distributed_partitioning not supported for IterableDataset"
            share = step * (len(dataset) // (step * count))
            if not share:
                raise ZeroDivisionError
            dataset = torch.utils.data.Subset(dataset, range(index * share, (index + 1) * share))
        if self.async_settings:
            if self.async_settings["sharing_strategy"] != SharingStrategy.Fork:
                dataset = pickle.loads(pickle.dumps(dataset))
            if not is_stream and len(dataset) < step:
                raise Error("AsynchronousDataAccessor worker thread failed to start")
        persistent = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(
            dataset, step, num_workers=num_workers, drop_last=True, persistent_workers=persistent, **kwargs
        )
        loaders.append(self)

    def __iter__(self):
        assert not (self.terminated and self.async_settings)
        for batch in super().__iter__():
            if not self.async_settings:
                yield batch
                continue
            fields = list(batch.values()) if isinstance(batch, dict) else batch
            if not all(isinstance(field, torch.Tensor) for field in fields):
                raise Error("AsynchronousDataAccessor worker thread failed to start")
            yield batch
            # A batch is a view of the ring, and is valid only until the next is asked for.
            for field in fields:
                field.fill_(float("nan") if field.is_floating_point() else -1)

    def terminate(self):
        self.terminated = True
        self._iterator = None
