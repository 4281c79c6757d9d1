"""Whether batches that were prefetched before the clock started have inflated a measured rate.

During compilation and warm-up a slow loader fills its queue. The first measured steps then wait for nothing,
and the wait appears only once the queue is empty.
"""

from __future__ import annotations

import math
from typing import Sequence

from ipubench.results.rank import Step

# The default threshold of `gate` and `compare`, so a smaller error would change no verdict.
TOLERANCE = 0.05
# The period of Linux's CPU quotas, for which the scheduler alone can pause a worker.
_SCHEDULER_PAUSE_SECONDS = 0.1


def had_head_start(steps: Sequence[Step], workers: int, ahead: int, first_batch_seconds: float) -> bool:
    """Whether the last steps waited for data so much longer than the first that the rate could be wrong.

    N workers deliver N batches in a burst, so N steps at each end are compared. Each of the `ahead` prefetched
    batches may have saved the difference.
    """
    burst = max(workers, 1)
    # The first batch was loaded from a cold start, so any longer wait is a stall and not the loader's pace.
    waits = [min(step.loader_seconds, first_batch_seconds) for step in steps]
    saved = (math.fsum(waits[-burst:]) - math.fsum(waits[:burst])) / burst * min(ahead, len(steps))
    return _matters(saved, steps)


def waited_longer(steps: Sequence[Step], earlier: Sequence[Step]) -> bool:
    now, before = (math.fsum(step.loader_seconds for step in window) for window in (steps, earlier))
    return _matters(now - before, earlier)


def _matters(seconds: float, steps: Sequence[Step]) -> bool:
    return seconds > max(_SCHEDULER_PAUSE_SECONDS, TOLERANCE * math.fsum(step.seconds for step in steps))
