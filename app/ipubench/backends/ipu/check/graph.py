"""A traced forward pass, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Collection, Mapping, Sequence

from ipubench.backends.ipu.check.record import Problem


@dataclass(frozen=True)
class Finding:
    problem: Problem
    is_certain: bool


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
    """The first so many nodes are the batch's tensors."""
    calls: Mapping[str, Sequence[int]]
    """For each module that was called, by its name, the index of each call's first node."""
    trained: Collection[Weight] = ()
    findings: Sequence[Finding] = field(default_factory=list)
    is_complete: bool = True
    doubt: str | None = None
    """Why an IPU might hold other tensors than this graph says, as a clause."""
