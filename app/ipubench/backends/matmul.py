"""A device's rate on large matrix products: the yardstick for a training step's FLOP/s."""

from __future__ import annotations

import time
from typing import Callable, Iterable

import torch


def best_rate(
    device: torch.device, dtype: torch.dtype, sizes: Iterable[int], wait: Callable[[], None], seconds: float
) -> float:
    """FLOP/s of the fastest square product, trying the sizes in rising order for about `seconds` each.

    `wait` returns when the device is idle. A size is left out if one product would overrun its time.
    """
    generator = torch.Generator(device).manual_seed(0)
    best = 0.0
    for size in sizes:
        flops = 2 * size**3
        if best and flops / best > seconds:
            break
        a, b, out = torch.randn(3, size, size, generator=generator, device=device, dtype=dtype)
        wait()
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline:
            torch.mm(a, b.t(), out=out)
            wait()
            best = max(best, flops / (time.perf_counter() - start))
    return best
