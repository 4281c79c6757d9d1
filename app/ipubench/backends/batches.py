"""Counting, cutting and converting a batch, however its fields are nested."""

from __future__ import annotations

from typing import Any, Callable, Mapping, TypeVar

import torch

from ipubench.errors import InputError
from ipubench.loader.tree import leaves, map_leaves

T = TypeVar("T")


def sample_count(batch: Any) -> int:
    """The length that all the batch's fields share."""
    lengths = sorted({len(column) for column in leaves(batch, _is_column)})
    if len(lengths) != 1:
        found = f"its fields have the lengths {lengths}" if lengths else "it holds no tensor"
        raise InputError(
            f"a batch needs its samples along dimension 0 of every field, but {found}; check workload.dataset"
        )
    if not lengths[0]:
        raise InputError(
            "a batch is empty: its fields have length 0; the dataset's collate_fn must keep a sample"
        )
    return lengths[0]


def rows(batch: Any, start: int, stop: int) -> Any:
    """Some of the samples, without copying them."""
    return _map_columns(batch, lambda column: column[start:stop])


def map_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The same batch with each tensor changed."""
    return _map_columns(batch, lambda column: change(column) if torch.is_tensor(column) else column)


def call_with(model: Callable[..., T], batch: Any) -> T:
    """Pass a mapping's fields by name, a sequence's by position, and anything else as it is."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, (list, tuple)) and not _is_column(batch) else model(batch)


def _is_column(node: Any) -> bool:
    """Whether this is one field's values, one a sample. Collation leaves text as a list or tuple."""
    if isinstance(node, (list, tuple)):
        return bool(node) and all(isinstance(item, (str, bytes, int, float)) for item in node)
    return isinstance(node, torch.Tensor) and node.dim() > 0


def _map_columns(batch: Any, change: Callable[[Any], Any]) -> Any:
    return map_leaves(batch, _is_column, change, plain_dicts=True)
