"""The FLOPs of torch's operators, at two for a multiply-add. Each formula takes the output, then the arguments.

torch's own formulas miss experts and the CPU's attention, ignore groups in a convolution's gradient, and count
the scores that fused attention recomputes.
"""

from __future__ import annotations

import math
import re
from typing import Any, Callable, Sequence

from torch import Tensor

_FUSED_ATTENTION = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
# The namespaces of communication and bookkeeping.
_WITHOUT_ARITHMETIC = re.compile(r"(_?c10d\w*|_dtensor|fsdp|prims?|profiler|inductor)::")
# Of torch's own operators, only those with such a word do more than a few operations for each value.
_HEAVY_WORDS = re.compile(
    r"[:_]([a-z]*mm|conv\w*tion|conv\dd|conv_tbc|rnn|attention|transformer|trilinear|fft|[cp]dist|euclidean"
    r"|linalg(?!_vector_norm|_cross)|cholesky|solve)(_|$)"
)


def may_hide_products(operator: str) -> bool:
    """Whether an operator that has no formula could do work that belongs in the count."""
    if operator.startswith("aten::"):
        return bool(_HEAVY_WORDS.search(operator))
    return not _WITHOUT_ARITHMETIC.match(operator)


def _product(_output: Any, a: Tensor, b: Tensor, *_: Any) -> int:
    """In a grouped product with a 2-D operand, each row of that meets only its own expert."""
    batch = a.shape[0] if a.dim() == b.dim() == 3 else 1
    return 2 * batch * a.shape[-2] * a.shape[-1] * b.shape[-1]


def _product_with_bias(output: Any, _bias: Tensor, a: Tensor, b: Tensor, *_: Any) -> int:
    return _product(output, a, b)


def _product_backward(output: Any, a: Tensor, b: Tensor, *_: Any) -> int:
    return _product(output, a, b) * (a.requires_grad + b.requires_grad)


def _linear(output: Tensor, inputs: Tensor, *_: Any) -> int:
    return 2 * output.numel() * inputs.shape[-1]


def _convolution(output: Tensor, inputs: Tensor, weight: Tensor, *settings: Any) -> int:
    is_transposed = settings[4]
    positions = inputs.shape[0] * math.prod((inputs if is_transposed else output).shape[2:])
    return 2 * positions * weight.numel()


def _convolution_backward(
    _output: Any, gradient: Tensor, inputs: Tensor, weight: Tensor, *settings: Any
) -> int:
    wants_input, wants_weight, _wants_bias = settings[7]
    return _convolution(gradient, inputs, weight, *settings) * int(wants_input + wants_weight)


def _attention(_output: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    """A causal mask is not subtracted, as is usual for MFU."""
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _attention_backward(output: Any, _gradient: Tensor, *arguments: Any) -> int:
    return 2 * _attention(output, *arguments)


def _lstm(_output: Any, inputs: Tensor, input_weight: Tensor, state_weight: Tensor, *_: Any) -> int:
    return 2 * math.prod(inputs.shape[:-1]) * (input_weight.numel() + state_weight.numel())


def _lstm_backward(_output: Any, inputs: Tensor, input_weight: Tensor, state_weight: Tensor, *_: Any) -> int:
    through_input = input_weight.numel() * (inputs.requires_grad + input_weight.requires_grad)
    through_state = state_weight.numel() * (1 + state_weight.requires_grad)
    return 2 * math.prod(inputs.shape[:-1]) * (through_input + through_state)


def _cudnn_rnn(_output: Any, inputs: Tensor, weights: Sequence[Tensor], *_: Any) -> int:
    """One call runs every layer, in both directions."""
    return 2 * math.prod(inputs.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _cudnn_rnn_backward(output: Any, inputs: Tensor, weights: Sequence[Tensor], *_: Any) -> int:
    through = weights if inputs.requires_grad else weights[1:]
    return _cudnn_rnn(output, inputs, [*through, *(weight for weight in weights if weight.requires_grad)])


_PRODUCTS = ("mm", "bmm", "_int_mm", "_scaled_mm", "_grouped_mm", "_scaled_grouped_mm")
FORMULAS: dict[str, Callable[..., int]] = {
    **{f"aten::{name}": _product for name in _PRODUCTS},
    **{f"aten::{name}": _product_with_bias for name in ("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm")},
    **{f"aten::_scaled_dot_product_{name}": _attention for name in _FUSED_ATTENTION},
    **{f"aten::_scaled_dot_product_{name}_backward": _attention_backward for name in _FUSED_ATTENTION},
    "aten::convolution": _convolution,
    "aten::_convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "aten::mkldnn_rnn_layer": _lstm,
    "aten::mkldnn_rnn_layer_backward": _lstm_backward,
    "aten::_cudnn_rnn": _cudnn_rnn,
    "aten::_cudnn_rnn_backward": _cudnn_rnn_backward,
    "mkldnn::_linear_pointwise": _linear,
    "transformers::grouped_mm_fallback": _product,
    "transformers::grouped_mm_fallback_backward": _product_backward,
}
