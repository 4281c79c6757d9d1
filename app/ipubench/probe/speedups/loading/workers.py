"""Load in worker processes, while the main one trains."""

from __future__ import annotations

import math
from typing import Iterator

from .. import threads
from ..config_facts import MOST_WORKERS, WORKERS, ConfigFacts, Directions, doublings, halvings
from ..hooks import set_on_loaders
from ..proposal import Change, OwnSetting, Proposal, Surveyed
from . import persistent_workers

CONFIG_KEY = WORKERS
_HEADROOM = 1.5
"""Workers are slower than the main process at the same work, because they share caches and copy their batches."""


def install(count: int) -> None:
    set_on_loaders(num_workers=count)


def propose(job: Surveyed) -> Iterator[Proposal]:
    if not (loader := job.torch_loader):
        return
    waiting, is_on_cpu = job.loading_share, job.facts.device == "cpu"
    # One worker repeats a dataset's own generator in every epoch. Two show such state in their second batch.
    fewest = 1 if job.has_short_epochs or loader.is_stream else 2
    if loader.workers:
        if loader.workers < job.cores:
            yield Proposal(0.5 * waiting, [_change(job, min(2 * loader.workers, job.cores))])
        if is_on_cpu and loader.workers + job.survey.threads > job.cores:
            yield Proposal(0.05, [_change(job, loader.workers // 2 if loader.workers >= 2 * fewest else 0)])
        return
    needed = math.ceil(_HEADROOM * waiting / max(1 - waiting, 0.01))
    options = [[_change(job, max(min(count, job.cores), fewest))] for count in (needed, 2 * needed)]
    # On a CPU, the model's threads stall whenever a worker takes one of their cores. So the cores are divided.
    shared = max(min(needed, job.cores // 2), fewest)
    saving = 0.6 * waiting
    if is_on_cpu and 0 < job.cores - shared < job.survey.threads:
        saving *= (
            1 - shared / job.cores
        ) ** 2  # the model loses those cores, so its own speed-ups come first
        options = [[_change(job, shared), threads.change(job, job.cores - shared)], options[1]]
    for order, changes in enumerate(options):
        proposal = Proposal(saving / (1 + order), changes)
        if job.has_short_epochs and not loader.is_stream:
            proposal = Proposal(
                proposal.saving, [*changes, persistent_workers.change(job)], fallback=proposal
            )
        yield proposal


def _change(job: Surveyed, count: int) -> Change:
    edit = job.loader_argument("num_workers", count, position=5)
    loader = job.facts.loader
    assert loader
    # Trials seed each batch themselves, which would hide what such a function does to the random numbers.
    is_dormant = loader.has_own_worker_init and not loader.workers
    edits, also = [edit], ""
    if loader.is_persistent and not count:  # torch refuses the two together
        edits, also = (
            [edit, job.loader_argument("persistent_workers", False)],
            " and persistent_workers=False",
        )
    return Change(
        "workers",
        count,
        f"Give the training DataLoader num_workers={count}{also}.",
        edits,
        "loading",
        own=OwnSetting(
            ("num_workers", "workers", "n_workers", "dataloader_num_workers"), str(loader.workers), count
        ),
        obstacle="its worker_init_fn would begin to run, which may change training" if is_dormant else None,
    )


def propose_settings(job: ConfigFacts) -> Directions:
    now = job.values[WORKERS]
    # With no workers a loader can slow the model without being waited for, by holding the GIL.
    if not now or job.waits:
        yield ({WORKERS: count} for count in doublings(max(now, 1), MOST_WORKERS))
    if now:
        yield [{WORKERS: 0}]
        yield ({WORKERS: count} for count in halvings(now))
