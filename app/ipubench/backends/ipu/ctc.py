"""A CTC loss that needs less IPU memory, for any model that calls `F.ctc_loss` or `nn.CTCLoss`.

PopTorch's own CTC copies the scores of every class to each tile that it uses. PopART's `Ctc` operator can
first gather the only classes that matter: the blank and each sample's labels. PopTorch has no option for
that, so the operator is called through `poptorch.custom_op`, as Graphcore's Conformer does.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ipubench.backends.ipu.sdk import import_poptorch

# "none" is left to PopTorch, which refuses it: a model must not run here that fails without ipubench.
_POPART_REDUCTIONS = {"sum": "Sum", "mean": "Mean"}
# ONNX's UNDEFINED data type, which tells the operator to return the type of its scores.
_SAME_TYPE_AS_INPUT = 0


class ReducedClassCtc(TorchFunctionMode):
    """Inside this context, `F.ctc_loss` calls PopART's operator with reduced classes where it can."""

    def __init__(self) -> None:
        super().__init__()
        self.was_applied = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.ctc_loss and (loss := _reduced_class_loss(*args, **kwargs)) is not None:
            self.was_applied = True
            return loss
        return func(*args, **kwargs)


def _reduced_class_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor | None:
    """Take the arguments of `F.ctc_loss`. Return None if the operator does not support them or saves nothing."""
    if not (isinstance(input_lengths, Tensor) and isinstance(target_lengths, Tensor)):
        return None
    if reduction not in _POPART_REDUCTIONS or log_probs.dim() != 3 or targets.dim() != 2:
        return None
    (_, batch_size, classes), max_labels = log_probs.shape, targets.shape[1]
    if not targets.shape[:1] == input_lengths.shape == target_lengths.shape == (batch_size,):
        return None
    if classes <= max_labels + 1:
        return None

    # The operator also gathers the scores at padded positions, so padding such as -1 must become a real class.
    is_padding = torch.arange(max_labels, device=targets.device).unsqueeze(0) >= target_lengths.unsqueeze(1)
    labels = targets.masked_fill(is_padding, blank)
    example_loss = torch.zeros((), dtype=log_probs.dtype, device=log_probs.device, requires_grad=True)
    # The second output is the gradient, which PopART keeps for the backward pass.
    outputs: list[Tensor] = import_poptorch().custom_op(
        [log_probs, labels.int(), input_lengths.int(), target_lengths.int()],
        "Ctc",
        "ai.graphcore",
        1,
        example_outputs=[example_loss, log_probs],
        attributes={
            "enableReducedClassesInLabel": 1,
            "reduction": _POPART_REDUCTIONS[reduction],
            "blank": int(blank),
            "zeroInfinity": int(zero_infinity),
            "outDataType": _SAME_TYPE_AS_INPUT,
        },
    )
    return outputs[0]
