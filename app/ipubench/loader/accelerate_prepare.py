"""Keep this loader's speed under Accelerate, and under transformers' Trainer, which is built on it."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from ipubench.loader.accelerate_view import SEED_WARNING
from ipubench.loader.loader import DataLoader

_TORCH_SETTINGS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)
_OWN_SETTINGS = ("seed", "worker_mode", "use_background_prefetcher", "prefetch_factor", "timeout")


def prepare(accelerator: Any, loader: Any) -> Any:
    """Like `accelerator.prepare(loader)`, but the batches are still loaded by ipubench.

    Accelerate shards the data and wraps the loader as it always does. Then torch's loader inside the wrapper
    is replaced. `loader` may be ipubench's, torch's, or one that Accelerate has already prepared.
    """
    prepared = loader
    if not hasattr(loader, "base_dataloader"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", SEED_WARNING)
            prepared = accelerator.prepare(loader)
    base = getattr(prepared, "base_dataloader", prepared)
    if isinstance(base, DataLoader):
        return prepared
    if base is prepared or type(base) is not torch.utils.data.DataLoader:
        warnings.warn(
            f"ipubench cannot replace Accelerate's {type(base).__name__}, so that is used", stacklevel=2
        )
        return prepared
    settings = {name: getattr(base, name) for name in _TORCH_SETTINGS if hasattr(base, name)}
    if isinstance(loader, DataLoader):
        settings.update({name: getattr(loader.config, name) for name in _OWN_SETTINGS})
    if isinstance(base.dataset, torch.utils.data.IterableDataset):
        settings.update(batch_size=base.batch_size, drop_last=base.drop_last)
    elif base.batch_sampler is not None:
        settings.update(batch_sampler=base.batch_sampler)
    else:
        settings.update(sampler=base.sampler, batch_size=None)
    prepared.base_dataloader = _InsideAccelerate(base.dataset, **settings)
    return prepared


class _InsideAccelerate(DataLoader[Any]):
    @property
    def state_dict(self) -> Any:
        # Accelerate takes any loader with this method for torchdata's, and edits torchdata's keys in its state.
        raise AttributeError("state_dict")
