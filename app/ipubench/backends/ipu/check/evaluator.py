"""Running ATen operators on meta tensors, with real values alongside where they are cheap to know.

The values of whatever depends only on the batch, such as a mask, let the trace take the branches that the model
really takes. Where a model reads a value that depends on its weights, the value is guessed.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any, Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ipubench.backends.batches import map_tensors, tensors_in
from ipubench.loader.tree import map_leaves

# Values are followed through tensors up to this size, which holds an attention mask of 4,096 tokens.
_MAX_FOLLOWED_VALUES = 2**24
# An operator without a meta kernel runs on the CPU, with at most 1 GiB of FLOAT32 in each argument.
_MAX_GUESSED_VALUES = 2**28
_CPU, _META = torch.device("cpu"), torch.device("meta")
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.int32: torch.int64}


def storage_of(tensor: Tensor) -> int:
    """Equal for a tensor and its views, as long as one of them is alive."""
    return int(tensor.untyped_storage()._cdata)


class Evaluator:
    def __init__(self) -> None:
        self.guesses = 0
        """How many times a value was made up."""
        self._values: dict[int, Tensor] = {}
        self._overwritten: set[int] = set()
        self._likely_true: set[int] = set()
        self._reads: Counter[Hashable] = Counter()
        # Tensors are identified by their addresses, so they are kept alive to stop an address from being reused.
        self._alive: list[Tensor] = []

    def set_value(self, tensor: Tensor, value: Tensor) -> None:
        self._alive.append(tensor)
        if not value.is_meta and value.numel() <= _MAX_FOLLOWED_VALUES:
            self._values[id(tensor)] = value.detach().to(tensor.dtype, copy=True)

    def read(self, tensor: Tensor, place: Hashable = None) -> Tensor:
        """A tensor's value on the CPU. `place` is the line of code that reads it."""
        if (known := self._value(tensor)) is not None:
            return known
        if tensor.numel() > _MAX_GUESSED_VALUES:
            raise MemoryError(f"a tensor of shape {list(tensor.shape)} is too large to make up its values")
        self.guesses += 1
        guess = True
        if place and tensor.dtype == torch.bool:
            # `assert x.all()` and `if x.any(): raise` should pass. The answer then alternates, to end any loop.
            guess = (id(tensor) in self._likely_true) ^ bool(self._reads[place] % 2)
            self._reads[place] += 1
        return torch.full(tensor.shape, guess, dtype=tensor.dtype)

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Tensor]) -> Any:
        """The operator's result. `written` are the arguments that it changes in place."""
        result = self._shapes(op, args, kwargs, written)
        outputs = tensors_in(result)
        self._alive += outputs
        if op.overloadpacket.__name__ == "all":
            self._likely_true.update(map(id, outputs))
        if not self._follow_values(op, args, kwargs, outputs):
            self._overwritten.update(map(storage_of, written))
        return result

    def _shapes(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Tensor]
    ) -> Any:
        with contextlib.suppress(Exception):
            return _call(op, args, kwargs, _on_meta)
        try:
            # PopTorch mixes FLOAT16 with FLOAT32, and takes int32 for int64.
            result = _call(op, args, kwargs, lambda tensor: _widened(tensor.to(_META)))
        except Exception:
            # The operator has no meta kernel, or it needs values. If the call is simply wrong, this raises too.
            result = _call(op, args, kwargs, lambda tensor: _widened(self.read(tensor).clone()), _CPU)
        if len(written) == 1 and isinstance(result, Tensor):
            return written[0]
        floats = {tensor.dtype for tensor in tensors_in([args, kwargs]) if tensor.is_floating_point()}
        dtype = floats.pop() if len(floats) == 1 else None
        return map_tensors(result, lambda out: out.to(_META, dtype if out.is_floating_point() else None))

    def _follow_values(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[Tensor]
    ) -> bool:
        if is_random(op) or any(output.numel() > _MAX_FOLLOWED_VALUES for output in outputs):
            return False
        if any(self._value(tensor) is None for tensor in tensors_in([args, kwargs])):
            return False
        try:
            values = tensors_in(_call(op, args, kwargs, self.read, _CPU))
        except Exception:
            # torch 2.0 lacks many FLOAT16 kernels on the CPU.
            return False
        self._values.update((id(output), value) for output, value in zip(outputs, values))
        return True

    def _value(self, tensor: Tensor) -> Tensor | None:
        if not tensor.is_meta:
            return tensor
        return None if storage_of(tensor) in self._overwritten else self._values.get(id(tensor))


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _on_meta(tensor: Tensor) -> Tensor:
    """torch lets a scalar on the host mix with tensors of any device, so it stays there."""
    return tensor.to(_META) if tensor.dim() else tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def _call(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    convert: Callable[[Tensor], Tensor],
    device: torch.device = _META,
) -> Any:
    args, kwargs = map_leaves((args, kwargs), torch.is_tensor, convert)
    return op(*args, **{**kwargs, "device": device} if kwargs.get("device") else kwargs)
