"""Counting the FLOPs of one pass with torch's counter, corrected where it misses or overcounts work."""

from __future__ import annotations

import contextlib
import math
from importlib.util import find_spec
from typing import Any, Callable, Iterator, Sequence

import torch
from torch.overrides import TorchFunctionMode

Shape = Sequence[int]
_FUSED_ATTENTION = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


def can_count_flops() -> bool:
    """torch has had its counter since 2.1."""
    return find_spec("torch.utils.flop_counter") is not None


def count_flops(forward: Callable[[], Any], backward: bool) -> int:
    """The FLOPs in the matrix products, convolutions and attention of `forward()`, and of its backward pass."""
    from torch.utils.flop_counter import FlopCounterMode

    counter = FlopCounterMode(display=False, custom_mapping=_corrections())
    with torch.set_grad_enabled(backward), _unfused(), counter:
        loss = forward()
        if backward:
            loss.backward()
    return int(counter.get_total_flops())


class _AnyFunctionMode(TorchFunctionMode):
    """While any such mode is active, nn.TransformerEncoder and nn.MultiheadAttention skip their fused kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """The counter cannot see into fused Transformer layers, or into oneDNN's and cuDNN's recurrent layers."""
    with _AnyFunctionMode(), contextlib.ExitStack() as stack:
        for library in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False  # type: ignore[attr-defined]
        yield


def _corrections() -> dict[Any, Callable[..., int]]:
    formulas: dict[str, Callable[..., int]] = {"convolution_backward": _convolution_backward}
    for kernel in _FUSED_ATTENTION:
        formulas[f"_scaled_dot_product_{kernel}"] = _attention
        formulas[f"_scaled_dot_product_{kernel}_backward"] = _attention_backward
    return {
        getattr(torch.ops.aten, name): one for name, one in formulas.items() if hasattr(torch.ops.aten, name)
    }


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    """torch's counter has no formula for the CPU's kernel. A causal mask is not subtracted, as is usual for MFU."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(_gradient: Shape, query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    """Without the scores that a fused kernel recomputes, so that the count does not depend on the kernel."""
    return 2 * _attention(query, key, value)


def _convolution_backward(gradient: Shape, inputs: Shape, weight: Shape, *settings: Any, **_: Any) -> int:
    """Each gradient costs as much as the forward pass. torch's formula ignores groups for the weight's."""
    transposed, (wants_input, wants_weight, _bias) = settings[4], settings[7]
    positions = inputs[0] * math.prod((inputs if transposed else gradient)[2:])
    return int(2 * positions * math.prod(weight) * (wants_input + wants_weight))
