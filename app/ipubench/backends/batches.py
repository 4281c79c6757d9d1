"""The samples of one step, and how they reach the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence, TypeVar

import numpy as np
import torch

from ipubench.errors import InputError, RunError
from ipubench.loader.tree import leaves, map_leaves

T = TypeVar("T")


@dataclass(frozen=True)
class StepBatch:
    """One whole step's samples, in parts of equal size.

    A part is what one call of the collate function made. If it holds exactly one pass, the model gets it
    untouched, whatever its form. A larger part has its micro-batches concatenated along dimension 0.
    """

    parts: Sequence[Any]
    samples: int
    """As the sampler counted them, whatever the shapes of the tensors."""

    def rows(self, start: int, stop: int) -> Any:
        """These samples, which must lie in one part, without copying them."""
        size = self.samples // len(self.parts)
        index, first = divmod(start, size)
        if stop - start == size:
            return self.parts[index]
        last = first + stop - start
        return map_leaves(
            self.parts[index],
            _is_column,
            lambda column: column[len(column) * first // size : len(column) * last // size],
            plain_dicts=True,
        )

    def concatenated(self) -> Any:
        """All the samples as one batch."""
        return concatenate(self.parts)

    def map_parts(self, change: Callable[[Any], Any]) -> StepBatch:
        return StepBatch([change(part) for part in self.parts], self.samples)


def concatenate(micro_batches: Sequence[Any]) -> Any:
    """Join micro-batches along dimension 0, so that cutting the result into equal pieces gives them back."""
    if len(micro_batches) == 1:
        return micro_batches[0]
    fields = [list(leaves(batch, _is_field)) for batch in micro_batches]
    shapes = list(dict.fromkeys(tuple(map(_shape, columns)) for columns in fields))
    if len(shapes) > 1:
        raise InputError(
            "an IPU and PopTorch's loader need micro-batches of one shape, but the fields of two have the shapes "
            f"{list(shapes[0])} and {list(shapes[1])}; pad every sample to a fixed length"
        )
    joined = (_concatenate_field(across) for across in zip(*fields))
    return map_leaves(micro_batches[0], _is_field, lambda _: next(joined), plain_dicts=True)


def tensors_in(batch: Any) -> list[torch.Tensor]:
    return list(leaves(batch, torch.is_tensor))


def map_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The same batch with each tensor changed. If none changes, it is the very same object."""
    before = tensors_in(batch)
    after = [change(tensor) for tensor in before]
    if all(new is old for new, old in zip(after, before)):
        return batch
    replacements = iter(after)
    return map_leaves(batch, torch.is_tensor, lambda _: next(replacements))


def to_device(batch: Any, device: torch.device, copy: bool = False) -> Any:
    """Move a batch's tensors, and any other field with a `to` method, such as a graph.

    The copy blocks, because the loader may reuse the batch's memory once the step has returned.
    """
    return map_leaves(
        batch,
        _is_movable,
        lambda field: field.to(device, copy=copy) if torch.is_tensor(field) else field.to(device),
    )


def fields_on_host(output: Any) -> list[Any]:
    """An output's fields, copied to the host. Its containers, such as a ModelOutput, may be read-only."""
    return [field.to("cpu") for field in leaves(output, _is_movable)]


def with_float_type(batch: Any, dtype: torch.dtype) -> Any:
    return map_tensors(batch, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def call_with(model: Callable[..., T], batch: Any) -> T:
    """Pass a mapping's fields by name, a sequence's by position, and anything else as it is."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, (list, tuple)) and not _is_column(batch) else model(batch)


def check_output(output: Any) -> None:
    """Inference has no loss, so its first output shows whether the model computes anything."""
    if any(tensor.isnan().any() for tensor in tensors_in(output)):
        raise RunError("invalid run: the model's output holds NaN; check its inputs and its compute type")


def as_one_argument(batch: Any) -> tuple[Any]:
    """A batch that `call_with` passes whole."""
    return (batch,)


def _is_column(node: Any) -> bool:
    """Whether this is one field that can be cut along dimension 0. Collation leaves text as a list or tuple."""
    if isinstance(node, (list, tuple)):
        return bool(node) and all(isinstance(item, (str, bytes, int, float)) for item in node)
    return isinstance(node, (torch.Tensor, np.ndarray)) and node.ndim > 0


def _is_field(node: Any) -> bool:
    return _is_column(node) or not (node is None or isinstance(node, (Mapping, list, tuple)))


def _is_movable(node: Any) -> bool:
    return hasattr(node, "to") and not isinstance(node, Mapping)


def _shape(field: Any) -> tuple[int, ...]:
    if not _is_column(field):
        raise InputError(
            f"an IPU and PopTorch's loader take a step's micro-batches concatenated, but a field of "
            f"type {type(field).__name__} has no dimension 0; make it a tensor, or use the native loader on a CPU "
            "or GPU"
        )
    return tuple(getattr(field, "shape", [len(field)]))


def _concatenate_field(columns: Sequence[Any]) -> Any:
    if isinstance(columns[0], torch.Tensor):
        return torch.cat(list(columns))
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return type(columns[0])(item for column in columns for item in column)
