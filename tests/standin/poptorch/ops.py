"""The calls that a model makes inside `forward`."""

import contextlib
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from poptorch.options import Error

_active = []


@dataclass
class Trace:
    """What one forward pass did."""

    ipus: list = field(default_factory=lambda: [0])
    losses: list = field(default_factory=list)
    ctc_classes: list = field(default_factory=list)
    """For each CTC loss, how many classes the IPU's planner would copy to every tile."""


class _BuiltInLosses(TorchFunctionMode):
    """PopTorch's own handling of losses."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.ctc_loss:
            if kwargs["reduction"] == "none":
                raise Error('CTCLoss with reduction="none" is currently not supported')
            _check_ctc_shapes(*args[:2])
            _active[-1].ctc_classes.append(args[0].shape[2])
        if func in (F.cross_entropy, F.nll_loss) and args[1].dtype == torch.int32:
            # An IPU has no int64, so PopTorch takes int32 labels, which the CPU's kernel refuses.
            args = (args[0], args[1].long(), *args[2:])
        return func(*args, **kwargs)


@contextlib.contextmanager
def tracing():
    _active.append(Trace())
    try:
        with _BuiltInLosses():
            yield _active[-1]
    finally:
        _active.pop()


def isRunningOnIpu():
    return bool(_active)


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if not isinstance(layer_to_call, torch.nn.Module):
        raise Error("module is not an instance of torch.nn.Module")
    if "_standin_ipu" in vars(layer_to_call):
        raise Error("module has already been assigned to a block.")
    layer_to_call._standin_ipu = ipu_id
    layer_to_call.register_forward_pre_hook(_start_block)
    return layer_to_call


def _start_block(module, _):
    if _active:
        _active[-1].ipus.append(module._standin_ipu)


def identity_loss(x, reduction):
    assert reduction in ("sum", "mean", "none"), "Unsupported reduction type!"
    loss = {"sum": x.sum, "mean": x.mean, "none": x.clone}[reduction]()
    if _active:
        _active[-1].losses.append(loss)
    return loss


def custom_op(inputs, name, domain, domain_version, example_outputs, attributes=None):
    """Only PopART's built-in `Ctc` operator exists here."""
    attributes = attributes or {}
    for key, value in attributes.items():
        items = value if isinstance(value, (list, tuple)) else [value]
        if not isinstance(key, str) or not all(isinstance(item, (int, float, str)) for item in items):
            raise ValueError("Attribute keys must be strings, and values numbers, strings or lists of them.")
        if len({type(item) for item in items}) > 1:
            raise ValueError("The types in a list/tuple attribute must all be the same.")
        if not all(str(text).isascii() for text in (key, *items)):
            raise ValueError(f"{key} contains non-ASCII characters.")
    if not _active:
        return [torch.zeros_like(example) for example in example_outputs]
    if (name, domain, domain_version) != ("Ctc", "ai.graphcore", 1):
        raise Error(f"No op found for {domain}.{name}:{domain_version}")
    outputs = _ctc(*inputs, attributes)
    if [(x.shape, x.dtype) for x in outputs] != [(x.shape, x.dtype) for x in example_outputs]:
        raise Error("example_outputs must have the shapes and types of the loss and of the gradient")
    return outputs


def _check_ctc_shapes(log_probs, targets):
    if log_probs.dim() != 3 or targets.dim() != 2 or len(targets) != log_probs.shape[1]:
        raise Error("Unsupported shape for input: Ctc takes scores of (T, N, C) and targets of (N, S)")


def _ctc(log_probs, targets, input_lengths, target_lengths, attributes):
    required, optional = (
        {"reduction", "blank", "outDataType"},
        {"zeroInfinity", "enableReducedClassesInLabel"},
    )
    if not required <= set(attributes) <= required | optional:
        raise Error(f"no attribute key, or an unknown one, among {sorted(attributes)}")
    if attributes["reduction"] not in ("Sum", "Mean", "None"):
        raise Error(f"Unexpected ReductionType string, {attributes['reduction']}")
    if not all(isinstance(value, int) for key, value in attributes.items() if key != "reduction"):
        raise Error("Ctc reads every attribute but the reduction as an integer")
    _check_ctc_shapes(log_probs, targets)
    if not input_lengths.shape == target_lengths.shape == (len(targets),):
        raise Error("Unsupported shape for input: Ctc takes one length for each sample")
    integers = {tensor.dtype for tensor in (targets, input_lengths, target_lengths)}
    if log_probs.dtype not in (torch.float16, torch.float32) or not integers <= {torch.int32, torch.int64}:
        raise Error("Unsupported data type for input of Ctc")

    classes = log_probs.shape[2]
    if attributes.get("enableReducedClassesInLabel"):
        if ((targets < 0) | (targets >= classes)).any():
            raise Error("with reduced classes, Ctc gathers the scores of every target, padding included")
        classes = targets.shape[1] + 1
    _active[-1].ctc_classes.append(classes)
    # The keys are ONNX's data types.
    dtype = {0: log_probs.dtype, 1: torch.float32, 10: torch.float16}[attributes["outDataType"]]
    reduction = ("None", "Mean", "Sum").index(attributes["reduction"])
    loss = torch.ctc_loss(
        log_probs.float(),
        targets.long(),
        input_lengths.long(),
        target_lengths.long(),
        attributes["blank"],
        reduction,
        bool(attributes.get("zeroInfinity")),
    )
    # Only PopART's backward pass reads the second output.
    return [loss.to(dtype), torch.empty_like(log_probs, dtype=dtype)]
