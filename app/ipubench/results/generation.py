"""From the batches that were generated to the figures of a result."""

from __future__ import annotations

import math
from statistics import median
from typing import Sequence

from ipubench.results.rank import GeneratedBatch
from ipubench.results.result import Generation
from ipubench.results.statistics import latency_percentiles


def generation(instances: Sequence[Sequence[GeneratedBatch]]) -> Generation | None:
    """Takes each instance's batches. Like throughput, the rate is all their tokens over the slowest one's time."""
    batches = [batch for instance in instances for batch in instance]
    if not batches:
        return None
    first = [batch.token_seconds[0] for batch in batches]
    later = [seconds for batch in batches for seconds in batch.token_seconds[1:]]
    decode_seconds = max(
        math.fsum(seconds for batch in instance for seconds in batch.token_seconds[1:])
        for instance in instances
    )
    decoded = sum(batch.prompts * (len(batch.token_seconds) - 1) for batch in batches)
    return Generation(
        new_tokens=decoded + sum(batch.prompts for batch in batches),
        time_to_first_token=median(first),
        time_to_first_token_percentiles=latency_percentiles(first),
        time_per_token_percentiles=latency_percentiles(later),
        decode_tokens_per_sec=decoded / decode_seconds if decoded else None,
        cache_bytes=max(batch.cache_bytes or 0 for batch in batches) or None,
    )
