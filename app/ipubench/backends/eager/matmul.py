"""A device's measured peak on large matrix products, which MFU is a share of."""

from __future__ import annotations

import time
from typing import Iterable

import torch


def best_rate(device: torch.device, dtype: torch.dtype, sizes: Iterable[int], *, seconds: float) -> float:
    """FLOP/s at the best size of square product, each kept up for about `seconds`.

    The sizes rise, and stop where one product would take longer than that.
    """
    generator = torch.Generator(device).manual_seed(0)
    best = 0.0
    for size in sizes:
        flops = 2 * size**3
        if best and flops / best > seconds:
            break
        a = torch.randn(size, size, generator=generator, device=device, dtype=dtype)
        b, out = a.clone(), torch.zeros_like(a)
        # The first product pays for the library's set-up.
        _multiply(a, b, out)
        start, products = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            _multiply(a, b, out)
            products += 1
        best = max(best, products * flops / elapsed)
    return best


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    torch.mm(a, b.t(), out=out)
    if out.is_cuda:
        torch.cuda.synchronize(out.device)
