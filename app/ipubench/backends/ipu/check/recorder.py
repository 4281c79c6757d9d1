"""Building the graph of a trace: what each operation reads, what it costs, and whether its result is used."""

from __future__ import annotations

import math
from typing import Any, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ipubench.backends.ipu.check.evaluator import storage_of
from ipubench.backends.ipu.check.graph import Node, Operand, Weight

# The names of each matrix product's two factors.
_FACTORS = {
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
    "convolution": ("input", "weight"),
}
# An IPU has no 64-bit types.
_LARGEST_VALUE_BYTES = 4


class Recorder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._makers: dict[int, int] = {}
        self._writers: dict[int, int] = {}
        self._weights: dict[int, Weight] = {}
        self._used: set[int] = set()
        # Tensors are identified by their addresses, so they are kept alive to stop an address from being reused.
        self._alive: list[Tensor] = []

    def add_weight(self, name: str, tensor: Tensor) -> None:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        self._weights[storage_of(tensor)] = Weight(name, tensor.numel(), is_parameter)

    def add_input(self, tensor: Tensor) -> None:
        self._add(Node(), [tensor], ())

    def add_operation(
        self,
        name: str,
        arguments: Mapping[str, Any],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        written: Sequence[Tensor],
        is_random: bool,
    ) -> None:
        if name.endswith("_like") or name.startswith("new_"):
            # These take only the shape and the type of their argument.
            inputs = ()
        weights = [self._weights[key] for key in map(storage_of, inputs) if key in self._weights]
        operands = [operand for tensor in inputs for operand in self._operands(tensor)]
        is_constant = not is_random and all(map(self.is_constant, inputs))
        flops, needs_activation = _product(name, arguments, outputs[0]) if name in _FACTORS else (0, False)
        if any(storage_of(tensor) in self._weights for tensor in written):
            self._used.add(len(self.nodes))
        self._add(Node(operands, weights, flops, needs_activation, is_constant), outputs, written)

    def is_constant(self, tensor: Tensor) -> bool:
        return storage_of(tensor) not in self._weights and all(
            self.nodes[operand.producer].is_constant for operand in self._operands(tensor)
        )

    def mark_used(self, tensors: Iterable[Tensor]) -> None:
        """Mark tensors that leave the graph."""
        self._used.update(operand.producer for tensor in tensors for operand in self._operands(tensor))

    def compiled(self) -> set[int]:
        """The nodes that are left once PopTorch has dropped the unused ones and evaluated the constant ones."""
        used = set(self._used)
        for index in reversed(range(len(self.nodes))):
            if index in used:
                used.update(operand.producer for operand in self.nodes[index].operands)
        return {index for index in used if not self.nodes[index].is_constant}

    def trained(self, outputs: Iterable[Tensor]) -> set[Weight]:
        """The weights that get a gradient, which leaves out those behind `detach` or `no_grad`."""
        pending: list[Any] = [tensor.grad_fn for tensor in outputs]
        seen = set()
        while pending:
            if (step := pending.pop()) is not None and step not in seen:
                seen.add(step)
                pending += (before for before, _ in step.next_functions)
        leaves = {storage_of(step.variable) for step in seen if hasattr(step, "variable")}
        return {weight for key, weight in self._weights.items() if key in leaves}

    def _add(self, node: Node, outputs: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        self._alive += [*outputs, *written]
        for tensor in outputs:
            self._makers[id(tensor)] = len(self.nodes)
            self._writers.setdefault(storage_of(tensor), len(self.nodes))
        self._writers.update((storage_of(tensor), len(self.nodes)) for tensor in written)
        self.nodes.append(node)

    def _operands(self, tensor: Tensor) -> list[Operand]:
        """A view depends both on the operation that made it and on the last one that wrote to its storage."""
        maker, writer = self._makers.get(id(tensor)), self._writers.get(storage_of(tensor))
        producers = sorted({node for node in (maker, writer) if node is not None})
        values = min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
        size = values * min(tensor.element_size(), _LARGEST_VALUE_BYTES)
        return [Operand(node, size if node == producers[-1] else 0) for node in producers]


def _product(name: str, arguments: Mapping[str, Any], output: Tensor) -> tuple[int, bool]:
    """The FLOPs, with one more product for each gradient; and whether the backward pass reads the first factor."""
    first, second = (arguments[key] for key in _FACTORS[name])
    if name == "convolution":
        forward = 2 * (first if arguments["transposed"] else output).numel() * math.prod(second.shape[1:])
    else:
        forward = 2 * output.numel() * first.shape[-1]
    if not torch.is_grad_enabled():
        return forward, False
    return forward * (1 + first.requires_grad + second.requires_grad), second.requires_grad
