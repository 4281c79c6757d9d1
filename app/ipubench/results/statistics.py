"""What one run's steps say about its rate."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Dict, Optional, Sequence

import numpy as np

Percentiles = Dict[str, Optional[float]]

_BLOCKS = 10
LATENCY_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99}


def batches_needed(percentile: int) -> int:
    """The fewest batches of which one is expected to lie above this percentile."""
    return 100 // (100 - percentile)


def latency_percentiles(latencies: Sequence[float]) -> Percentiles:
    """None for a percentile that these batches are too few to show."""
    return {
        name: float(np.percentile(latencies, at)) if len(latencies) >= batches_needed(at) else None
        for name, at in LATENCY_PERCENTILES.items()
    }


@lru_cache(maxsize=None)
def t_quantile(risk: float, freedom: float) -> float:
    """Student's t for a two-sided interval that is wrong with probability `risk`."""
    from scipy.special import stdtrit  # slow to import, and trials never need it

    return float(stdtrit(freedom, 1 - risk / 2))


def relative_error(seconds: Sequence[float]) -> float:
    """The standard error of the mean step time, as a share of it.

    Neighbouring steps are correlated, so the error comes from the means of a few long blocks of steps.
    """
    means = [block.mean() for block in np.array_split(np.asarray(seconds), min(_BLOCKS, len(seconds)))]
    return float(np.std(means, ddof=1) / np.mean(means) / math.sqrt(len(means))) if len(means) > 1 else 0.0


def rate_interval(rate: float, seconds: Sequence[float]) -> tuple[float, float]:
    """A 95% interval that describes this run only. One step has no spread, and gives the rate twice."""
    freedom = max(1, min(_BLOCKS, len(seconds)) - 1)
    factor = math.exp(t_quantile(0.05, freedom) * relative_error(seconds))
    return rate / factor, rate * factor
