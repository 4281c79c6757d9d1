"""Tracing one micro-batch as PopTorch does: every ATen operation is intercepted, and only shapes are computed.

The meta device stands for the IPU. A function mode sees which torch function the model calls, and a dispatch
mode sees the operators that torch breaks it into.
"""

from __future__ import annotations

import contextlib
import random
import traceback
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ipubench.backends.batches import call_with, map_tensors, tensors_in, with_float_type
from ipubench.backends.ipu.check import operators, rules
from ipubench.backends.ipu.check.evaluator import Evaluator, is_random
from ipubench.backends.ipu.check.graph import Graph, Node
from ipubench.backends.ipu.check.location import (
    Location,
    current_location,
    is_imported_by_name,
    locate,
    placement_uncertainty,
)
from ipubench.backends.ipu.check.meta_model import MetaModel
from ipubench.backends.ipu.check.record import Problems
from ipubench.backends.ipu.check.recorder import Recorder
from ipubench.backends.ipu.check.rules import Limitation
from ipubench.errors import InputError
from ipubench.loader.tree import leaves, map_leaves
from ipubench.loader.workarounds import warn_if_untested
from ipubench.results.formatting import counted

_MOVES = ("cpu", "to", "type", "copy")
_TAKE_HOST_TENSORS = ("__getitem__", "__setitem__", "full_like", "zeros_like")
_CONVERSIONS = ("numpy", "tolist", "__array__")


def trace(model: MetaModel, micro_batch: Any, trains: bool, problems: Problems) -> Graph | None:
    """Add to `problems`, and return the graph, or None if an error stopped the trace. An InputError is raised."""
    warn_if_untested("torch")
    tracer = _Tracer(model)
    recorder, inputs = tracer.recorder, tracer.add_batch(micro_batch)
    input_count = len(recorder.nodes)
    try:
        with _as_poptorch(tracer), torch.set_grad_enabled(trains), _Functions(tracer), _Operators(tracer):
            output = call_with(model.module.train(trains), inputs)
        is_container = isinstance(output, (Tensor, Mapping, list, tuple))
        outputs = tensors_in(output if is_container else getattr(output, "__dict__", None))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        message = f"{type(error).__name__}: {error}".splitlines()[0]
        what = f"The trace stopped, so the rest is not checked. {message}"
        tracer.flag(Limitation(what, is_certain=False, fails_in_trace=True), locate(tracer.module, frames))
        tracer.report(problems, is_complete=False)
        return None
    recorder.mark_used(outputs)
    tracer.report(problems, is_complete=True)
    compiled = recorder.compiled()
    nodes = [
        node if index in compiled else Node(is_constant=True) for index, node in enumerate(recorder.nodes)
    ]
    uncertainty = tracer.uncertainty or placement_uncertainty(model.module)
    return Graph(nodes, input_count, tracer.calls, recorder.trained(outputs), uncertainty)


class _Tracer:
    def __init__(self, model: MetaModel) -> None:
        self.recorder = Recorder()
        self.calls: dict[str, list[int]] = {}
        self.uncertainty: str | None = None  # why an IPU might take another branch from here on
        self._dtype, self._evaluator = model.dtype, Evaluator()
        self._modules = [f"the model ({type(model.module).__name__})"]
        self._function, self._has_tensor_bound = "", False
        self._function_tensors: list[int] = []
        self._flagged: list[tuple[Limitation, Location, range]] = []
        self._strided: set[int] = set()
        # A closure in the copy still refers to the original's tensors.
        self._copies = {id(original): copied for original, copied in model.pairs}
        for original, copied in model.pairs:
            if not isinstance(copied, nn.Parameter):
                self._evaluator.set_value(copied, original)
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
            self._evaluator.set_value(tensor, value)
            self.recorder.add_input(tensor)
            if not tensor.numel():
                what = (
                    f"PopTorch refuses an input with no elements, and one has the shape {list(value.shape)}."
                )
                self.flag(Limitation(what, fails_in_trace=True), Location("the batch", "", False, None))
            return tensor

        return map_tensors(with_float_type(micro_batch, self._dtype), on_device)

    def flag(
        self, limitation: Limitation, location: Location | None = None, first: int | None = None
    ) -> None:
        """Record that the next node runs into a limitation, or that the nodes from `first` up to the next do."""
        location, count = location or current_location(self.module), len(self.recorder.nodes)
        if self.uncertainty and not location.uncertainty:
            location = replace(
                location, uncertainty=f"This line may not be reached, because {self.uncertainty}."
            )
        nodes = range(count, count + 1) if first is None else range(first, count)
        self._flagged.append((limitation, location, nodes))

    def report(self, problems: Problems, is_complete: bool) -> None:
        """Add one problem for each limitation and line of code, however many modules run that line."""
        compiled = self.recorder.compiled()
        modules: dict[tuple[str, str, bool, str], dict[str, None]] = {}
        for limitation, location, indices in self._flagged:
            fails = limitation.fails_in_trace or not compiled.isdisjoint(indices)
            # A trace that stopped early does not show which results are used.
            nodes = self.recorder.nodes[indices.start : indices.stop]
            if fails or not (is_complete or all(node.is_constant for node in nodes)):
                what = " ".join(filter(None, [limitation.what, location.uncertainty]))
                is_certain = limitation.is_certain and fails and not location.uncertainty
                modules.setdefault((what, limitation.fix, is_certain, location.lines), {})[
                    location.module
                ] = None
        for (what, fix, is_certain, lines), (where, *others) in modules.items():
            if others:
                where += f" and {counted(len(others), 'more module')}"
            problems.add(what, f"{where}, at {lines}" if lines else where, fix, is_certain=is_certain)

    def call_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = operators.plain_name(getattr(function, "__name__", ""))
        args, kwargs = map_leaves((args, kwargs), torch.is_tensor, lambda arg: self._copies.get(id(arg), arg))
        tensors, first = tensors_in([args, kwargs]), len(self.recorder.nodes)
        self._function, self._function_tensors = name, list(map(id, tensors))
        slices = leaves(args, lambda arg: isinstance(arg, slice))
        self._has_tensor_bound = any(tensors_in([bounds.start, bounds.stop]) for bounds in slices)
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
        if any(tensor.is_meta for tensor in tensors):
            for limitation in rules.function_limitations(name, args, kwargs, result):
                self.flag(limitation, first=first)
        return result

    def call_operator(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        schema, name = op._schema, operators.plain_name(op._schema.name.partition("::")[2])
        arguments = {**dict(zip((arg.name for arg in schema.arguments), args)), **kwargs}
        inputs, target = tensors_in([args, kwargs]), kwargs.get("device")
        written_names = [arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
        written = tensors_in(list(map(arguments.get, written_names)))
        reads_device = any(tensor.is_meta for tensor in inputs)
        if name == "_local_scalar_dense" and reads_device:
            return self._read(args[0], rules.read_limitation(self._function, self._has_tensor_bound)).item()
        if name in ("equal", "allclose") and reads_device:
            return op(*(self._read(tensor, rules.EQUAL) for tensor in args[:2]), *args[2:], **kwargs)
        if (target.type == "meta") if target else reads_device and all(tensor.is_meta for tensor in written):
            self._check_operator(schema.name, arguments, inputs, written)
            result = self._evaluator.run(op, args, kwargs, written)
        else:
            read: Callable[[Tensor], Tensor] = self._evaluator.read
            if name in ("_to_copy", "copy"):
                read = partial(
                    self._read, limitation=replace(rules.TO_HOST, is_certain=self._function in _MOVES)
                )
            args, kwargs = map_leaves((args, kwargs), lambda arg: torch.is_tensor(arg) and arg.is_meta, read)
            result = op(*args, **kwargs)
        if name == "slice" and arguments.get("step", 1) != 1:
            self._strided.add(id(result))
        self.recorder.add_operation(name, arguments, inputs, tensors_in(result), written, is_random(op))
        return result

    def _check_operator(
        self, operator: str, arguments: Mapping[str, Any], inputs: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        if self._function in operators.WHOLE_FUNCTIONS:
            return
        is_transfer = operator in ("aten::_to_copy", "aten::copy_") or self._function in _TAKE_HOST_TENSORS
        on_host = [tensor for tensor in inputs if not tensor.is_meta and id(tensor) in self._function_tensors]
        # If the model has moved a tensor to the host, that is already reported, and this is its consequence.
        moves = (limitation.what == rules.TO_HOST.what for limitation, _, _ in self._flagged)
        if on_host and not is_transfer and not any(moves):
            # An operator that torch decomposes may use a host tensor on the host, and a scalar may be allowed.
            is_handled = operators.plain_name(operator.partition("::")[2]) in operators.HANDLED
            has_dimensions = any(tensor.dim() and tensor.numel() for tensor in on_host)
            self.flag(replace(rules.FROM_HOST, is_certain=is_handled and has_dimensions))
        if any(id(tensor) in self._strided for tensor in written):
            self.flag(rules.STRIDED_WRITE)
        tensors = {name: arg for name, arg in arguments.items() if torch.is_tensor(arg)}
        constants = [name for name, tensor in tensors.items() if self.recorder.is_constant(tensor)]
        for limitation in rules.operator_limitations(operator, self._function, arguments, constants):
            self.flag(limitation)

    def _read(self, tensor: Tensor, limitation: Limitation) -> Tensor:
        if self._function in operators.WHOLE_FUNCTIONS:
            return self._evaluator.read(tensor)
        location, guesses = current_location(self.module), self._evaluator.guesses
        is_certain = limitation.is_certain and not (location.is_inside_torch or location.uncertainty)
        self.flag(replace(limitation, is_certain=is_certain), location)
        self.recorder.mark_used([tensor])
        value = self._evaluator.read(tensor, location.lines or location.module)
        # After a certain problem, a guess cannot change the verdict.
        if self._evaluator.guesses > guesses and not is_certain and tensor.numel() == 1:
            self.uncertainty = self.uncertainty or f"the trace had to guess a tensor's value in {self.module}"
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
    return not is_imported_by_name(factory)


@contextlib.contextmanager
def _as_poptorch(tracer: _Tracer) -> Iterator[None]:
    """Set torch up as PopTorch does during a trace. Afterwards, restore it and the random generators."""
    start_autocast = torch.autocast.__init__

    def autocast(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "meta":
            tracer.flag(rules.AUTOCAST)
        start_autocast(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (torch.autocast, "__init__", autocast),
            (torch.distributions.Distribution, "_validate_args", False),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield
