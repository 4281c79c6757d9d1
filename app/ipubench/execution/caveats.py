"""What a reader should know before trusting a result."""

from __future__ import annotations

from typing import Iterator

from ipubench.config import Config
from ipubench.measure.result import Result
from ipubench.planning.plan import prefetch

_FEW_STEPS = 5
_WIDE_INTERVAL = 0.1
_SOME_WAIT = 0.05
_CROWDED = 0.15


def caveats(result: Result, config: Config, core_wait_seconds: float) -> Iterator[str]:
    """`core_wait_seconds` is the time for which the threads of one instance waited for a core."""
    crowded = min(core_wait_seconds / (result.seconds * result.environment.threads), 1)
    if result.backend == "cpu" and crowded > _CROWDED:
        yield (
            f"The model's threads waited {crowded:.0%} of the time for a core that other programs or the "
            "loader's workers held; stop those programs, or see `ipubench diagnose`."
        )
    steps = result.plan.steps
    if steps < _FEW_STEPS:
        yield f"With {steps} measured step{'s' * (steps > 1)} the interval says little; raise benchmark.steps."
    elif result.interval[1] > result.samples_per_sec * (1 + _WIDE_INTERVAL):
        yield "Step times varied widely; raise benchmark.steps, or stop other work on this machine."
    ahead = prefetch(config, result.loader).batches
    load_seconds = result.first_batch_seconds / max(config.train_iterator.num_workers, 1)
    loader_may_limit = result.loader_wait_fraction > _SOME_WAIT or load_seconds > result.seconds / steps
    if result.mode != "device" and loader_may_limit and ahead * 10 > steps:
        yield (
            f"Up to {ahead} batches were loaded before the clock started, which may flatter the loader; "
            f"measure {ahead * 10} steps or more."
        )
    if result.updates_skipped:
        yield f"{result.updates_skipped} updates overflowed and were skipped; lower optimizer.loss_scaling."
    if result.straggler is not None:
        host = result.instances[result.straggler].host
        yield f"Instance {result.straggler} on {host} is a straggler: the others wait for it."
    if result.speech and config.train_conf.sort and not result.speech.served_from_cache:
        sorted_at_once = config.train_conf.sort_conf.sort_size * max(config.train_iterator.num_workers, 1)
        if steps * result.plan.samples_per_step < min(sorted_at_once, (result.plan.dataset_length or 0) / 2):
            yield "Sorting puts short utterances first, and this run saw few others; lengthen it or turn sort off."
    if result.speech and result.speech.served_from_cache:
        yield "The corpus is smaller than the run, so it was cycled and served from cache: disks were not tested."
