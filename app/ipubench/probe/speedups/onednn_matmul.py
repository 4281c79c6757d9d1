"""Run a CPU's large FLOAT32 matrix products through oneDNN, which torch ships, in place of MKL.

On AMD's Zen 5, MKL leaves AVX-512 unused, and oneDNN is about twice as fast. This file needs only torch. To
keep the gain in your own training, copy it next to your script and write, before the first step:

    import onednn_matmul
    onednn_matmul.enable()

That does nothing on other processors. It replaces the CPU kernels of `mm` and `addmm`, which linear layers
and `@` call in both passes. Autograd, autocast and FLOP counters sit above the kernels, so they work as
before. Results change only by rounding. Code from `torch.compile` calls other kernels, and gains nothing.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_ZEN_5_FAMILY = 26
# oneDNN sets up a kernel for each new shape and repacks one matrix in each call. On Zen 5, that outweighs its
# gain below this many multiply-adds, or where a side is shorter than this.
_FEWEST_MULTIPLY_ADDS = 2**22
_SHORTEST_SIDE = 32
# torch 2.0's operator demands an activation. A leaky ReLU of slope 1 changes nothing.
_NO_ACTIVATION = ("none", [], "") if torch.__version__ >= "2.1" else ("leaky_relu", [1.0], "")

_registrations: list[Any] = []


@lru_cache(maxsize=None)
def is_available() -> bool:
    """Whether this build of torch has the operator, which is private and so may change."""
    ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    try:
        return bool(linear(ones, ones).eq(2).all())
    except (AttributeError, RuntimeError):
        return False


def is_faster() -> bool:
    """Whether oneDNN is known to beat torch's default on this machine.

    This reads the processor's family instead of timing both. The libraries round differently, so a choice
    that depended on the machine's load would give two runs different losses.
    """
    try:
        cpu = Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
    family = re.search(r"^cpu family\s*: (\d+)", cpu, re.MULTILINE)
    is_zen_5 = "AuthenticAMD" in cpu and family is not None and int(family[1]) >= _ZEN_5_FAMILY
    return is_zen_5 and "avx512f" in cpu and torch.backends.mkl.is_available() and is_available()


def enable(*, force: bool = False) -> bool:
    """Switch the whole process to oneDNN if it is faster here, or with `force` if torch has it.

    Returns whether it did.
    """
    if not (is_available() if force else is_faster()):
        return False
    if not _registrations:
        library: Any = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("mm", _mm, "CPU")
            library.impl("addmm", _addmm, "CPU")
        _registrations.append(library)
    return True


def disable() -> None:
    """Restore torch's own kernels."""
    while _registrations:
        # Older versions have no such method, and unregister when the object is freed.
        with contextlib.suppress(AttributeError):
            _registrations.pop()._destroy()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias through oneDNN, without autograd."""
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, *_NO_ACTIVATION)
    return y


def _mm(a: Tensor, b: Tensor) -> Tensor:
    # The `out` variants are kernels of their own, which are still torch's.
    return _product(a, b) if _suits(a, b) else torch.mm(a, b, out=a.new_empty(0))


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if _suits(a, b) and beta == alpha == 1 and bias.shape == b.shape[1:] and bias.dtype == a.dtype:
        return _product(a, b, bias.contiguous())
    return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=a.new_empty(0))


def _suits(a: Tensor, b: Tensor) -> bool:
    if not (a.dtype == b.dtype == torch.float32 and a.dim() == b.dim() == 2):
        return False
    (rows, inner), (b_rows, columns) = a.shape, b.shape
    is_large = rows * inner * columns >= _FEWEST_MULTIPLY_ADDS and min(rows, inner, columns) >= _SHORTEST_SIDE
    return is_large and inner == b_rows and bool(torch.backends.mkldnn.enabled)


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    # With any other strides, oneDNN falls back on a very slow reference kernel.
    weight = b.t() if b.is_contiguous() else b.t().contiguous()
    return linear(a.contiguous(), weight, bias)
