"""What Accelerate sees of a loader.

Accelerate discards the loader that it is given, and builds torch's own class from its attributes. That is
right only if torch's class can express the loader, and if the loader has not sharded the data already.
"""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from ipubench.loader.workarounds import accelerate_rebuilder

if TYPE_CHECKING:
    from ipubench.loader.loader import DataLoader

SEED_WARNING = "Accelerate replaces this loader with torch's, which does not seed each batch from `seed`"


class WorkerSetting:
    """An attribute that torch's loader accepts only with workers. Accelerate reads a value that it accepts."""

    def __init__(self, without_workers: Any) -> None:
        self._without_workers = without_workers

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, loader: DataLoader[Any], value: Any) -> None:
        vars(loader)[self._name] = value

    def __get__(self, loader: DataLoader[Any] | None, owner: type | None = None) -> Any:
        if loader is None:
            return self
        value = vars(loader)[self._name]
        if (function := accelerate_rebuilder()) is None:
            return value
        _check_rebuild(loader, function)
        if not loader.num_workers:
            return self._without_workers
        return max(1, value) if self._name == "prefetch_factor" else value


def accelerate_must_skip(loader: DataLoader[Any]) -> bool:
    """Return whether `Accelerator.prepare` should hand the loader back unchanged."""
    accelerate = sys.modules.get("accelerate")
    if accelerate is None:
        return False
    if loader.config.dp_world_size > 1:
        reason = "dp_world_size has split the data already"
    elif (feature := _unknown_to_torch(loader)) and accelerate.PartialState().num_processes == 1:
        reason = f"torch's loader cannot take {feature}"
    else:
        return False
    warnings.warn(
        f"Accelerate leaves this loader as it is, because {reason}. It will not move batches to the device, "
        "drop padding in gather_for_metrics, or sync accumulated gradients at the end of an epoch.",
        stacklevel=3,
    )
    return True


def _check_rebuild(loader: DataLoader[Any], function: str) -> None:
    sampling, sharding = loader._sampling, function == "prepare_data_loader"
    if feature := _unknown_to_torch(loader):
        raise ValueError(
            f"Accelerate's {function} builds torch's loader, which cannot take {feature}; shard with "
            "dp_rank and dp_world_size, and resume with load_state_dict()"
        )
    if loader.config.dp_world_size > 1 and sharding:
        raise ValueError(
            f"Accelerate's {function} and dp_world_size would split the data twice: use only one"
        )
    if loader.config.dp_world_size > 1 and (sampling.iterable or sampling.given_batches):
        raise ValueError(
            f"Accelerate's {function} would lose the split by dp_world_size; resume with load_state_dict(), "
            "or drop dp_world_size and let Accelerate split the data"
        )
    if loader.config.seed is not None and sharding:
        warnings.warn(f"{SEED_WARNING}; use ipubench.loader.prepare(accelerator, loader)", stacklevel=1)


def _unknown_to_torch(loader: DataLoader[Any]) -> str | None:
    if loader.batch_strategy is not None:
        return "a batch_strategy"
    if loader._sampling.iterable and not isinstance(loader.dataset, IterableDataset):
        return "an iterable that is not an IterableDataset"
    return None
