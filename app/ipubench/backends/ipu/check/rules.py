"""PopTorch's limits on operators and their arguments, applied to one call at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch

from ipubench.backends.batches import tensors_in
from ipubench.backends.ipu.check import operators

_MASK_TYPES = (torch.bool, torch.uint8)


@dataclass(frozen=True)
class Limitation:
    """Something that PopTorch cannot do. The tracer reports a `Problem` for each line that does it."""

    what: str
    fix: str = ""
    is_certain: bool = True
    fails_in_trace: bool = False
    """PopTorch fails on tracing the call. Otherwise it fails only if the result is used and not constant."""


_BRANCH = Limitation(
    "The model branches on a tensor's value, but an IPU runs a static graph.",
    "Compute both sides and choose with torch.where, or remove the test.",
    fails_in_trace=True,
)
_NUMBER = Limitation(
    "The model turns a tensor into a Python number, which has no value while PopTorch traces.",
    "Keep it a tensor, or take the number from a shape or a setting.",
    fails_in_trace=True,
)
_SIZE = Limitation(
    "A size or the bound of a slice comes from a tensor's value, but an IPU needs static shapes.",
    "Use a fixed size and a mask; poptorch.dynamic_slice takes a variable start.",
    fails_in_trace=True,
)
TO_HOST = Limitation(
    "The model moves a tensor to the host in the middle of the graph.",
    "Keep it on the device, and convert it after the model has returned it.",
    fails_in_trace=True,
)
FROM_HOST = Limitation(
    "An operation gets a tensor that is on the host.",
    "Register it as a buffer, or move it with .to(x.device).",
    fails_in_trace=True,
)
AUTOCAST = Limitation(
    "torch 2.0.1 refuses autocast for the IPU's device type, even with enabled=False.",
    "Remove the autocast block, and cast with .float() where needed.",
    fails_in_trace=True,
)
EQUAL = Limitation(
    "torch.equal or allclose cannot compare values while PopTorch traces.",
    is_certain=False,
    fails_in_trace=True,
)
STRIDED_WRITE = Limitation(
    "PopTorch may refuse a change in place to a slice whose step is not 1.",
    "Build the tensor with torch.stack and reshape.",
    is_certain=False,
)
_READS = {
    **dict.fromkeys(("__bool__", "is_nonzero", "__contains__"), _BRANCH),
    **dict.fromkeys(("item", "__int__", "__float__"), _NUMBER),
    **dict.fromkeys(("__index__", "arange", "zeros", "ones", "view", "reshape", "expand", "topk"), _SIZE),
}


def read_limitation(function: str, is_slice_bound: bool) -> Limitation:
    """The limitation that this torch function runs into by reading a tensor's value."""
    if is_slice_bound:
        return _SIZE
    # A function that is not listed reads the value inside torch, whose releases differ in that.
    what = f"{function or 'torch'} reads a tensor's value, which has none while PopTorch traces."
    return _READS.get(function, Limitation(what, is_certain=False, fails_in_trace=True))


def operator_limitations(
    qualified: str, function: str, arguments: Mapping[str, Any], constants: Sequence[str]
) -> Iterator[Limitation]:
    """`function` is the torch function that the model called. `constants` names the constant arguments."""
    name = operators.plain_name(qualified.partition("::")[2])
    is_direct = operators.is_direct(function, name)
    called = name.strip("_") if is_direct or not function else f"{function}, through {name},"
    fix = operators.REPLACEMENTS.get(name, "")
    if not qualified.startswith("aten::"):
        if not qualified.startswith(operators.EXTENSIONS_THAT_COMPILE):
            yield Limitation(f"PopTorch has no handler for the extension {qualified}.", is_certain=False)
    elif name in operators.DYNAMIC_SHAPE:
        yield _dynamic_shape(called, fix, is_direct)
    elif name == "index" and any(index.dtype in _MASK_TYPES for index in tensors_in(arguments["indices"])):
        yield Limitation("Indexing with a mask gives a shape that depends on the data.", fix, is_direct, True)
    elif name == "bincount" and not arguments.get("minlength"):
        yield _dynamic_shape("bincount", "Give minlength.", is_direct)
    elif name == "repeat_interleave":
        what = "repeat_interleave with counts that depend on the data has no handler."
        yield Limitation(what, "Repeat by a fixed count, or use index_select.", is_direct)
    elif name in operators.NO_HANDLER:
        limit = "except on constants" if name in ("tril", "triu") else ""
        yield Limitation(f"PopTorch cannot compile {called} {limit}".rstrip(", ") + ".", fix, is_direct)
    elif name not in operators.COMPILES:
        what = f"PopTorch has no handler for {name}; it compiles only if torch 2.0.1 breaks it into others."
        yield Limitation(what, is_certain=False)
    else:
        for what, fix in _unsupported_arguments(name, arguments, constants):
            yield Limitation(what, fix, is_direct)
        if name == "convolution" and arguments["transposed"] and max(arguments["dilation"]) > 1:
            what = "PopTorch's guide says that a transposed convolution cannot be dilated."
            yield Limitation(what, is_certain=False)


def _dynamic_shape(function: str, fix: str, is_certain: bool) -> Limitation:
    what = f"The shape that {function} returns depends on the data."
    return Limitation(what, fix, is_certain, fails_in_trace=True)


def _unsupported_arguments(
    name: str, arguments: Mapping[str, Any], constants: Sequence[str]
) -> Iterator[tuple[str, str]]:
    if name in ("embedding", "_embedding_bag"):
        for flag in ("sparse", "scale_grad_by_freq"):
            if arguments.get(flag):
                yield f"PopTorch cannot compile an embedding with {flag}=True.", f"Leave out {flag}."
    if name == "_embedding_bag":
        if arguments.get("padding_idx", -1) >= 0:
            yield "PopTorch cannot compile EmbeddingBag with padding_idx.", "Use nn.Embedding and a sum."
        if "offsets" not in constants:
            fix = "Pad the bags to one length, and pass them in 2-D."
            yield "EmbeddingBag's offsets depend on the data.", fix
    if name in ("nll_loss_forward", "nll_loss2d_forward") and arguments["weight"] is not None:
        fix = 'Use reduction="none", and multiply each loss by weight[target].'
        yield "PopTorch cannot compile cross_entropy or nll_loss with class weights.", fix
    if name == "native_layer_norm" and (arguments["weight"] is None) != (arguments["bias"] is None):
        yield "PopTorch's layer norm needs both a weight and a bias, or neither.", "Leave out bias=False."
    if name.startswith("_adaptive_avg_pool"):
        yield from _uneven_pooling(arguments["self"].shape, arguments["output_size"])
    if name == "upsample_bicubic2d" and arguments["align_corners"]:
        yield "PopTorch cannot compile bicubic upsampling with align_corners=True.", "Set it to False."
    if name == "upsample_bilinear2d":
        yield from _inexact_resize(list(arguments["self"].shape[-2:]), list(arguments["output_size"]))


def _inexact_resize(before: list[int], wanted: list[int]) -> Iterator[tuple[str, str]]:
    """PopTorch passes on only the height's factor, to six decimals, and floors both sizes in FLOAT32."""
    factor = np.float32(f"{wanted[0] / before[0]:.6f}")
    sizes = [int(np.float32(size) * factor) for size in before]
    if sizes != wanted:
        what = f"A bilinear resize goes from {before} to {wanted}, but PopTorch's would give {sizes}."
        yield what, "Resize by one whole factor for both sides, and then crop or pad."


def _uneven_pooling(shape: Sequence[int], output: Sequence[int]) -> Iterator[tuple[str, str]]:
    before, after = list(shape[-len(output) :]), list(output)
    if any(size % wanted for size, wanted in zip(before, after)):
        what = (
            f"Adaptive average pooling goes from {before} to {after}, but PopTorch needs sizes that divide."
        )
        yield what, "Change the input's size, or use a pooling with a fixed kernel."


def function_limitations(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Iterator[Limitation]:
    """The limits that show only in the call of a torch function, since torch breaks it into other operators."""

    def argument(position: int, keyword: str, default: Any = None) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword, default)

    if name == "one_hot" and argument(1, "num_classes", -1) == -1:
        yield _dynamic_shape("one_hot", "Give num_classes.", is_certain=True)
    elif name == "ctc_loss" and argument(5, "reduction") == "none":
        yield Limitation('PopTorch cannot compile ctc_loss with reduction="none".', 'Use "sum" or "mean".')
    elif name.startswith("adaptive_avg_pool"):
        for what, fix in _uneven_pooling(argument(0, "input").shape, result.shape[-int(name[-2]) :]):
            yield Limitation(what, fix)
    elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and len(args) == 9 and isinstance(args[3], bool):
        yield from _recurrent_limitations(name, *args[3:8])
    elif name.startswith("max_pool") and name.endswith("with_indices"):
        what = "PopTorch's max pooling returns no indices, so it fails if they are used."
        yield Limitation(what, is_certain=False)
    elif name == "cross_entropy" and argument(7, "label_smoothing"):
        what = "PopTorch never tests label_smoothing, and torch's releases break it into different operators."
        yield Limitation(what, "Build the loss from log_softmax and one_hot.", is_certain=False)
    elif name == "rms_norm" or (
        name == "scaled_dot_product_attention" and {"scale", "enable_gqa"} & {*kwargs}
    ):
        what = f"torch 2.0.1, which PopTorch needs, has no {name} with these arguments."
        yield Limitation(what, "Write it out in plain operations.", is_certain=False, fails_in_trace=True)


def _recurrent_limitations(
    name: str, has_bias: bool, layers: int, dropout: float, _trains: bool, is_bidirectional: bool
) -> Iterator[Limitation]:
    used = {
        "num_layers > 1": layers > 1,
        "bidirectional=True": is_bidirectional,
        "dropout": dropout > 0,
        "bias=False": not has_bias and name != "gru",
    }
    if settings := " and ".join(setting for setting, is_used in used.items() if is_used):
        fix = "Stack single layers that have a bias and one direction; flip the sequence for the other direction."
        if name == "lstm":
            yield Limitation(f"PopTorch cannot compile an LSTM with {settings}.", fix)
        else:
            # PopTorch's handlers refuse these too, but torch may break the layer up before they see it.
            what = f"PopTorch's guide rules out a GRU or RNN with {settings}."
            yield Limitation(what, fix, is_certain=False)
