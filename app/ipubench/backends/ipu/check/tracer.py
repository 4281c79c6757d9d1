"""Tracing one micro-batch as PopTorch does: every ATen operation is intercepted, and only shapes are computed.

The meta device stands for the IPU. A function mode sees which torch function the model calls, and a dispatch
mode sees the operators that torch breaks it into.
"""

from __future__ import annotations

import contextlib
import random
import sys
import traceback
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterator, Mapping, Sequence
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ipubench.backends.batches import call_with, map_tensors, tensors_in, with_float_type
from ipubench.backends.ipu.check import operators, rules
from ipubench.backends.ipu.check.evaluator import Evaluator, is_random
from ipubench.backends.ipu.check.graph import Finding, Graph, Node
from ipubench.backends.ipu.check.location import Location, here, locate, own_placement
from ipubench.backends.ipu.check.meta_model import MetaModel
from ipubench.backends.ipu.check.record import Problem
from ipubench.backends.ipu.check.recorder import Recorder
from ipubench.backends.ipu.check.rules import Objection
from ipubench.errors import InputError
from ipubench.loader.tree import leaves, map_leaves
from ipubench.results.formatting import counted

_MOVES = ("cpu", "to", "type", "copy")
_TAKE_HOST_TENSORS = ("__getitem__", "__setitem__", "full_like", "zeros_like")
_CONVERSIONS = ("numpy", "tolist", "__array__")


def trace(model: MetaModel, micro_batch: Any, trains: bool) -> Graph:
    """An InputError from the model is raised. Any other error ends the trace, and becomes a finding."""
    tracer = _Tracer(model)
    inputs = tracer.add_batch(micro_batch)
    input_count, is_complete = len(tracer.recorder.nodes), True
    outputs: list[Tensor] = []
    try:
        with _as_poptorch(tracer), torch.set_grad_enabled(trains), _Functions(tracer), _Operators(tracer):
            output = call_with(model.module.train(trains), inputs)
        outputs = tensors_in(getattr(output, "__dict__", None) if _is_record(output) else output)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        is_complete = False
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        message = f"{type(error).__name__}: {error}".splitlines()[0]
        stopped = Objection(f"The trace stopped, so the rest is not checked. {message}", "", False, True)
        tracer.note(stopped, locate(tracer.module, frames))
    tracer.recorder.keep(outputs)
    compiled = tracer.recorder.compiled()
    return Graph(
        nodes=[
            one if at in compiled else Node(is_constant=True) for at, one in enumerate(tracer.recorder.nodes)
        ],
        inputs=input_count,
        calls=tracer.calls,
        trained=tracer.recorder.trained(outputs),
        findings=list(tracer.findings(compiled, is_complete)),
        is_complete=is_complete,
        doubt=tracer.doubt or own_placement(model.module),
    )


class _Tracer:
    def __init__(self, model: MetaModel) -> None:
        self.recorder = Recorder()
        self.calls: dict[str, list[int]] = {}
        self.doubt: str | None = None
        self._dtype, self._evaluator = model.dtype, Evaluator()
        self._modules = [f"the model ({type(model.module).__name__})"]
        self._function, self._has_tensor_bound = "", False
        self._function_tensors: list[int] = []
        self._objections: list[tuple[Objection, Location, range]] = []
        self._strided: set[int] = set()
        # A closure in the copy still refers to the original's tensors.
        self._copies = {id(original): copied for original, copied in model.pairs}
        for original, copied in model.pairs:
            if not isinstance(copied, nn.Parameter):
                self._evaluator.know(copied, original)
        for name, tensor in (*model.module.named_parameters(), *model.module.named_buffers()):
            if tensor.is_floating_point():
                self.recorder.add_weight(name, tensor)
        for name, module in model.module.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._enter, name))
                module.register_forward_hook(self._leave)

    @property
    def module(self) -> str:
        return self._modules[-1]

    def add_batch(self, micro_batch: Any) -> Any:
        def on_device(value: Tensor) -> Tensor:
            tensor = torch.empty(value.shape, dtype=value.dtype, device="meta")
            self._evaluator.know(tensor, value)
            self.recorder.add_input(tensor)
            if not tensor.numel():
                what = (
                    f"PopTorch refuses an input with no elements, and one has the shape {list(value.shape)}."
                )
                self.note(Objection(what, while_tracing=True), Location("the batch", "", False, None))
            return tensor

        return map_tensors(with_float_type(micro_batch, self._dtype), on_device)

    def note(self, objection: Objection, location: Location | None = None, first: int | None = None) -> None:
        """Note a problem with the next node, or with the nodes from `first` up to the next."""
        location, count = location or here(self.module), len(self.recorder.nodes)
        if self.doubt and not location.doubt:
            location = replace(location, doubt=f"This line may not be reached, because {self.doubt}.")
        self._objections.append(
            (objection, location, range(count, count + 1) if first is None else range(first, count))
        )

    def findings(self, compiled: set[int], is_complete: bool) -> Iterator[Finding]:
        """One for each problem and line of code, however many modules run that line."""
        modules: dict[tuple[Objection, str], dict[str, None]] = {}
        for objection, location, nodes in self._objections:
            is_met = objection.while_tracing or not compiled.isdisjoint(nodes)
            # A trace that stopped early does not show which results are used.
            is_open = not is_complete and not all(
                one.is_constant for one in self.recorder.nodes[nodes.start : nodes.stop]
            )
            if is_met or is_open:
                what = " ".join(filter(None, [objection.what, location.doubt]))
                judged = Objection(
                    what, objection.fix, objection.is_certain and is_met and not location.doubt
                )
                modules.setdefault((judged, location.lines), {})[location.module] = None
        for (objection, lines), (first, *others) in modules.items():
            where = (
                first
                + f" and {counted(len(others), 'more module')}" * bool(others)
                + f", at {lines}" * bool(lines)
            )
            yield Finding(Problem(what=objection.what, where=where, fix=objection.fix), objection.is_certain)

    def call_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = operators.plain_name(getattr(function, "__name__", ""))
        args, kwargs = map_leaves((args, kwargs), torch.is_tensor, lambda one: self._copies.get(id(one), one))
        tensors, first = tensors_in([args, kwargs]), len(self.recorder.nodes)
        self._function, self._function_tensors = name, [id(one) for one in tensors]
        slices = leaves(args, lambda one: isinstance(one, slice))
        self._has_tensor_bound = any(tensors_in([one.start, one.stop]) for one in slices)
        try:
            if name in _CONVERSIONS and args[0].is_meta:
                with torch.utils._python_dispatch._disable_current_modes():
                    return function(self._read(args[0], rules.TO_HOST), *args[1:], **kwargs)
            if name in operators.FACTORIES and _makes_on_device(function, tensors, kwargs):
                if name == "tensor" and not tensors:
                    return function(*args, **{**kwargs, "device": None}).to("meta")
                kwargs = {**kwargs, "device": "meta"}
            result = (_one_hot if function is F.one_hot and tensors[0].is_meta else function)(*args, **kwargs)
        finally:
            self._function, self._function_tensors = "", []
        if any(one.is_meta for one in tensors):
            for objection in rules.of_function(name, args, kwargs, result):
                self.note(objection, first=first)
        return result

    def call_operator(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        schema, name = op._schema, operators.plain_name(op._schema.name.partition("::")[2])
        given = {**dict(zip((one.name for one in schema.arguments), args)), **kwargs}
        inputs, target = tensors_in([args, kwargs]), kwargs.get("device")
        written = tensors_in(
            [given.get(one.name) for one in schema.arguments if one.alias_info and one.alias_info.is_write]
        )
        sources = [one for one in inputs if one.is_meta]
        if name == "_local_scalar_dense" and sources:
            return self._read(args[0], rules.of_read(self._function, self._has_tensor_bound)).item()
        if name in ("equal", "allclose") and sources:
            return op(*(self._read(one, rules.EQUAL) for one in args[:2]), *args[2:], **kwargs)
        if (target.type == "meta") if target else sources and all(one.is_meta for one in written):
            self._judge(schema.name, given, inputs, written)
            result = self._evaluator.run(op, args, kwargs, written)
        else:
            moved = replace(rules.TO_HOST, is_certain=self._function in _MOVES)
            read = (
                partial(self._read, objection=moved) if name in ("_to_copy", "copy") else self._evaluator.read
            )
            args, kwargs = map_leaves((args, kwargs), lambda one: torch.is_tensor(one) and one.is_meta, read)
            result = op(*args, **kwargs)
        outputs = tensors_in(result)
        if name == "slice" and given.get("step", 1) != 1:
            self._strided.add(id(result))
        self.recorder.add_operation(name, given, inputs, outputs, written, is_random(op))
        return result

    def _judge(
        self, operator: str, given: Mapping[str, Any], inputs: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        is_transfer = operator in ("aten::_to_copy", "aten::copy_") or self._function in _TAKE_HOST_TENSORS
        on_host = [one for one in inputs if not one.is_meta and id(one) in self._function_tensors]
        if self._function in operators.WHOLE_FUNCTIONS:
            return
        # A tensor that the model has just moved to the host is the same problem again.
        if (
            on_host
            and not is_transfer
            and not any(one.what == rules.TO_HOST.what for one, _, _ in self._objections)
        ):
            # An operator that torch decomposes may use a host tensor on the host, and a number is no tensor.
            is_handled = operators.plain_name(operator.partition("::")[2]) in operators.HANDLED
            self.note(
                replace(
                    rules.FROM_HOST,
                    is_certain=is_handled and any(one.dim() and one.numel() for one in on_host),
                )
            )
        if any(id(one) in self._strided for one in written):
            self.note(rules.STRIDED_WRITE)
        constants = [
            key for key, one in given.items() if torch.is_tensor(one) and self.recorder.is_constant(one)
        ]
        for objection in rules.of_operator(operator, self._function, given, constants):
            self.note(objection)

    def _read(self, tensor: Tensor, objection: Objection) -> Tensor:
        if self._function in operators.WHOLE_FUNCTIONS:
            return self._evaluator.read(tensor)
        location, guesses = here(self.module), self._evaluator.guesses
        is_certain = objection.is_certain and not (location.is_inside_torch or location.doubt)
        self.note(replace(objection, is_certain=is_certain), location)
        self.recorder.keep([tensor])
        value = self._evaluator.read(tensor, location.lines or location.module)
        # After a certain problem, a guess cannot change the verdict.
        if self._evaluator.guesses > guesses and not is_certain and tensor.numel() == 1:
            self.doubt = self.doubt or f"the trace had to guess a tensor's value in {self.module}"
        return value

    def _enter(self, name: str, module: nn.Module, _inputs: Any) -> None:
        self._modules.append(f"{name} ({type(module).__name__})")
        self.calls.setdefault(name, []).append(len(self.recorder.nodes))

    def _leave(self, *_: Any) -> None:
        self._modules.pop()


class _Functions(TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._tracer.call_function(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, tracer: _Tracer) -> None:
        TorchDispatchMode.__init__(self)
        self._tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._tracer.call_operator(func, args, kwargs or {})


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch 2.0's own does not run on meta tensors."""
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    return (tensor.unsqueeze(-1) == torch.arange(count, device="meta")).long()


def _makes_on_device(
    factory: Callable[..., Any], tensors: Sequence[Tensor], kwargs: Mapping[str, Any]
) -> bool:
    """PopTorch replaces the factories in `torch`, so one that was imported from there by name is left as it is."""
    if factory is not getattr(torch, factory.__name__, None) or (factory is torch.normal and tensors):
        return False
    if "device" in kwargs:
        return str(kwargs["device"]) == "meta"
    caller = sys._getframe(3)
    return caller.f_globals.get(factory.__name__) is not factory or "torch" in caller.f_code.co_names


@contextlib.contextmanager
def _as_poptorch(tracer: _Tracer) -> Iterator[None]:
    """Set torch up as PopTorch does, and leave the random generators as they were."""
    start_autocast = torch.autocast.__init__

    def autocast(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "meta":
            tracer.note(rules.AUTOCAST)
        start_autocast(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", autocast))
        stack.enter_context(mock.patch.object(torch.distributions.Distribution, "_validate_args", False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _is_record(output: Any) -> bool:
    return not isinstance(output, (Tensor, Mapping, list, tuple))
