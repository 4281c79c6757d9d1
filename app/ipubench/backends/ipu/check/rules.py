"""PopTorch's limits on operators and their arguments, applied to one call at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import torch

from ipubench.backends.ipu.check import operators

_MASK_TYPES = (torch.bool, torch.uint8)


@dataclass(frozen=True)
class Objection:
    what: str
    fix: str = ""
    is_certain: bool = True
    while_tracing: bool = False
    """PopTorch fails on meeting the call. Otherwise it fails only if the result is used and not constant."""


_BRANCH = Objection(
    "The model branches on a tensor's value, but an IPU runs a static graph.",
    "Compute both sides and choose with torch.where, or remove the test.",
    while_tracing=True,
)
_NUMBER = Objection(
    "The model turns a tensor into a Python number, which has no value while PopTorch traces.",
    "Keep it a tensor, or take the number from a shape or a setting.",
    while_tracing=True,
)
_SIZE = Objection(
    "A size or the bound of a slice comes from a tensor's value, but an IPU needs static shapes.",
    "Use a fixed size and a mask; poptorch.dynamic_slice takes a variable start.",
    while_tracing=True,
)
TO_HOST = Objection(
    "The model moves a tensor to the host in the middle of the graph.",
    "Keep it on the device, and convert it after the model has returned it.",
    while_tracing=True,
)
FROM_HOST = Objection(
    "An operation gets a tensor that is on the host.",
    "Register it as a buffer, or move it with .to(x.device).",
    while_tracing=True,
)
AUTOCAST = Objection(
    "torch 2.0.1 refuses autocast for the IPU's device type, even with enabled=False.",
    "Remove the autocast block, and cast with .float() where needed.",
    while_tracing=True,
)
EQUAL = Objection(
    "torch.equal or allclose cannot compare values while PopTorch traces.",
    is_certain=False,
    while_tracing=True,
)
STRIDED_WRITE = Objection(
    "PopTorch may refuse a change in place to a slice whose step is not 1.",
    "Build the tensor with torch.stack and reshape.",
    is_certain=False,
)
_READS = {
    **dict.fromkeys(("__bool__", "is_nonzero", "__contains__"), _BRANCH),
    **dict.fromkeys(("item", "__int__", "__float__"), _NUMBER),
    **dict.fromkeys(("__index__", "arange", "zeros", "ones", "view", "reshape", "expand", "topk"), _SIZE),
}


def of_read(function: str, is_slice_bound: bool) -> Objection:
    """The objection to a call of this torch function that reads a tensor's value."""
    # A function that is not listed reads the value inside torch, whose releases differ in that.
    what = f"{function or 'torch'} reads a tensor's value, which has none while PopTorch traces."
    return (
        _SIZE
        if is_slice_bound
        else _READS.get(function, Objection(what, is_certain=False, while_tracing=True))
    )


def of_operator(
    qualified: str, function: str, given: Mapping[str, Any], constants: Sequence[str]
) -> Iterator[Objection]:
    """`function` is the torch function that the model called. `constants` names the constant tensors in `given`."""
    name = operators.plain_name(qualified.partition("::")[2])
    is_direct = operators.is_direct(function, name)
    called = name.strip("_") if is_direct or not function else f"{function}, through {name},"
    fix = operators.REPLACEMENTS.get(name, "")
    if not qualified.startswith("aten::"):
        if not qualified.startswith(operators.EXTENSIONS_THAT_COMPILE):
            yield Objection(f"PopTorch has no handler for the extension {qualified}.", is_certain=False)
    elif name in operators.DYNAMIC_SHAPE:
        yield Objection(f"The shape that {called} returns depends on the data.", fix, is_direct, True)
    elif name == "index" and any(one is not None and one.dtype in _MASK_TYPES for one in given["indices"]):
        yield Objection("Indexing with a mask gives a shape that depends on the data.", fix, is_direct, True)
    elif name == "bincount" and not given.get("minlength"):
        yield Objection(
            "The shape that bincount returns depends on the data.", "Give minlength.", is_direct, True
        )
    elif name == "repeat_interleave":
        what = "repeat_interleave with counts that depend on the data has no handler."
        yield Objection(what, "Repeat by a fixed count, or use index_select.", is_direct)
    elif name in operators.NO_HANDLER:
        limit = "except on constants" if name in ("tril", "triu") else ""
        yield Objection(f"PopTorch cannot compile {called} {limit}".rstrip(", ") + ".", fix, is_direct)
    elif name not in operators.COMPILES:
        what = f"PopTorch has no handler for {name}; it compiles only if torch 2.0.1 breaks it into others."
        yield Objection(what, is_certain=False)
    else:
        for what, fix in _unsupported_arguments(name, given, constants):
            yield Objection(what, fix, is_direct)
        if name == "convolution" and given["transposed"] and max(given["dilation"]) > 1:
            what = "PopTorch's guide says that a transposed convolution cannot be dilated."
            yield Objection(what, is_certain=False)


def _unsupported_arguments(
    name: str, given: Mapping[str, Any], constants: Sequence[str]
) -> Iterator[tuple[str, str]]:
    if name in ("embedding", "_embedding_bag"):
        for flag in ("sparse", "scale_grad_by_freq"):
            if given.get(flag):
                yield f"PopTorch cannot compile an embedding with {flag}=True.", f"Leave out {flag}."
    if name == "_embedding_bag":
        if given.get("padding_idx", -1) >= 0:
            yield "PopTorch cannot compile EmbeddingBag with padding_idx.", "Use nn.Embedding and a sum."
        if "offsets" not in constants:
            yield (
                "EmbeddingBag's offsets depend on the data.",
                "Pad the bags to one length, and pass them in 2-D.",
            )
    if name in ("nll_loss_forward", "nll_loss2d_forward") and given["weight"] is not None:
        fix = 'Use reduction="none", and multiply each loss by weight[target].'
        yield "PopTorch cannot compile cross_entropy or nll_loss with class weights.", fix
    if name == "native_layer_norm" and (given["weight"] is None) != (given["bias"] is None):
        yield "PopTorch's layer norm needs both a weight and a bias, or neither.", "Leave out bias=False."
    if name.startswith("_adaptive_avg_pool"):
        yield from _uneven_pooling(given["self"].shape, given["output_size"])
    if name == "upsample_bicubic2d" and given["align_corners"]:
        yield "PopTorch cannot compile bicubic upsampling with align_corners=True.", "Set it to False."


def _uneven_pooling(shape: Sequence[int], output: Sequence[int]) -> Iterator[tuple[str, str]]:
    before, after = list(shape[-len(output) :]), list(output)
    if any(size % wanted for size, wanted in zip(before, after)):
        what = (
            f"Adaptive average pooling goes from {before} to {after}, but PopTorch needs sizes that divide."
        )
        yield what, "Change the input's size, or use a pooling with a fixed kernel."


def of_function(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Iterator[Objection]:
    """The limits that show only in the call of a torch function, since torch breaks it into other operators."""

    def given(position: int, keyword: str, default: Any = None) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword, default)

    if name == "one_hot" and given(1, "num_classes", -1) == -1:
        yield Objection(
            "The shape that one_hot returns depends on the data.", "Give num_classes.", True, True
        )
    elif name == "ctc_loss" and given(5, "reduction") == "none":
        yield Objection('PopTorch cannot compile ctc_loss with reduction="none".', 'Use "sum" or "mean".')
    elif name.startswith("adaptive_avg_pool"):
        for what, fix in _uneven_pooling(given(0, "input").shape, result.shape[-int(name[-2]) :]):
            yield Objection(what, fix)
    elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and len(args) == 9 and isinstance(args[3], bool):
        yield from _of_recurrent_layer(name, *args[3:8])
    elif name.startswith("max_pool") and name.endswith("with_indices"):
        what = "PopTorch's max pooling returns no indices, so it fails if they are used."
        yield Objection(what, is_certain=False)
    elif name == "cross_entropy" and given(7, "label_smoothing"):
        what = "PopTorch never tests label_smoothing, and torch's releases break it into different operators."
        yield Objection(what, "Build the loss from log_softmax and one_hot.", is_certain=False)
    elif name == "rms_norm" or (
        name == "scaled_dot_product_attention" and {"scale", "enable_gqa"} & {*kwargs}
    ):
        what = f"torch 2.0.1, which PopTorch needs, has no {name} with these arguments."
        yield Objection(what, "Write it out in plain operations.", is_certain=False, while_tracing=True)


def _of_recurrent_layer(
    name: str, has_bias: bool, layers: int, dropout: float, _trains: bool, is_bidirectional: bool
) -> Iterator[Objection]:
    used = {
        "num_layers > 1": layers > 1,
        "bidirectional=True": is_bidirectional,
        "dropout": dropout > 0,
        "bias=False": not has_bias and name != "gru",
    }
    if settings := " and ".join(setting for setting, is_used in used.items() if is_used):
        fix = "Stack single layers that have a bias and one direction; flip the sequence for the other direction."
        if name == "lstm":
            yield Objection(f"PopTorch cannot compile an LSTM with {settings}.", fix)
        else:
            # PopTorch's handlers refuse these too, but torch may break the layer up before they see it.
            what = f"PopTorch's guide rules out a GRU or RNN with {settings}."
            yield Objection(what, fix, is_certain=False)
