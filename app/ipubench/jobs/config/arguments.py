"""How a batch becomes the arguments of the model's `forward`."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping

import torch

from ipubench.backends.batches import as_one_argument, call_with
from ipubench.errors import InputError
from ipubench.workloads.registry import Selection


def argument_adapter(workload: Selection, model: torch.nn.Module, batch: Any) -> Callable[[Any], Any]:
    """A function that makes batches like this one fit `forward`: field by field, or else as one argument."""
    signature = inspect.signature(model.forward)
    try:
        call_with(signature.bind, batch)
    except TypeError as error:
        if len(signature.parameters) == 1:
            return as_one_argument
        raise InputError(
            f"the fields of a batch from {workload.data.label} do not fit "
            f"forward({', '.join(signature.parameters)}) of {workload.model.label}: {error}; "
            "see the config's workload section"
        ) from None
    return lambda batch: batch


def named_fields(model: torch.nn.Module | None) -> Callable[[Any], Mapping[str, Any]]:
    """A function that gives an adapted batch's fields by name: a mapping's keys, or `forward`'s parameters."""
    names = [] if model is None else list(inspect.signature(model.forward).parameters)

    def fields(batch: Any) -> Mapping[str, Any]:
        if not isinstance(batch, (Mapping, list, tuple)):
            batch = [batch]
        if isinstance(batch, Mapping):
            return batch
        return batch[0] if len(batch) == 1 and isinstance(batch[0], Mapping) else dict(zip(names, batch))

    return fields
