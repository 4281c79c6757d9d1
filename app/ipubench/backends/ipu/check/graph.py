"""A traced forward pass, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Mapping, Sequence


@dataclass(frozen=True)
class Weight:
    """A parameter, or a floating-point buffer. PopTorch compiles other buffers in as constants."""

    name: str
    values: int
    is_parameter: bool


@dataclass(frozen=True)
class Operand:
    producer: int
    """The index of the node that last wrote it."""
    bytes: int


@dataclass(frozen=True)
class Node:
    """One ATen operation, or one tensor of the batch."""

    operands: Sequence[Operand] = ()
    weights: Sequence[Weight] = ()
    flops: int = 0
    needs_activation: bool = False
    """A matrix product or convolution whose input the backward pass reads."""
    is_constant: bool = False
    """It depends on no input, weight or random number, so PopTorch evaluates it on the host while compiling."""


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[Node]
    """In the order in which they ran. One that PopTorch would drop as unused or constant is left empty."""
    inputs: int
    """The number of the batch's tensors, which are the first nodes."""
    calls: Mapping[str, Sequence[int]]
    """For each module that was called, by its name, the index of each call's first node."""
    trained: Collection[Weight]
    uncertainty: str | None
    """Why an IPU might hold other tensors than this graph says, as a clause."""
