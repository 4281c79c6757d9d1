"""A job that takes steps when told to: the far end of `analysis.trials`."""

from __future__ import annotations

import json
import sys
import time
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection

import torch

from ipubench.backends.registry import choose_backend
from ipubench.config import Config
from ipubench.errors import InputError, RunError
from ipubench.execution.assembly import assemble
from ipubench.execution.job import Job
from ipubench.execution.observer import Observer
from ipubench.launch.children import follow_parent
from ipubench.measure.loop import Step
from ipubench.measure.window import check_updates
from ipubench.trials.protocol import PROTOCOL, error_message, send
from ipubench.workloads import load_config

_JUDGED_STEPS, _FEWEST_JUDGED = 100, 4
_LOADER_MATTERS = 0.5
"""The loader's time for a batch, over the device's, from which a head start could change the rate."""


@dataclass(frozen=True)
class _Timing:
    parallel: int
    """Batches that are loaded side by side, and so arrive in a burst."""
    load_seconds: float
    """The loader's time for a batch, on its own."""
    step_seconds: float
    loader_matters: bool


def _serve(connection: Connection) -> None:
    # An optimiser's first use imports much more of torch, and now is when trials may overlap.
    torch.optim.Adam([torch.zeros(1)])
    request = json.loads(connection.recv_bytes())
    if request["protocol"] != PROTOCOL:
        raise InputError(
            f"this revision speaks trial protocol {PROTOCOL}, but the gate {request['protocol']}"
        )
    config = load_config(request["config"], request["overrides"])
    if config.ipu_options.compile_only:
        raise InputError("ipu_options.compile_only is true, so there would be nothing to measure")
    if config.benchmark.mode == "loader" or not choose_backend(config)[0].exclusive:
        _take_turns(connection, config)
    send(connection, exclusive=True)


def _take_turns(connection: Connection, config: Config) -> None:
    """Returns only if the job turns out to fill its GPU."""
    # Each turn is as long as the caller asks, so the config's own length has no bearing.
    with assemble(config.replace({"benchmark.steps": 1}), Observer()) as job:
        timing = _warm_up(job)
        if job.backend and not job.backend.leaves_room_for_another():
            return
        stride = timing.parallel if timing.loader_matters else 1
        step_seconds = max(timing.step_seconds, timing.load_seconds)
        send(
            connection,
            stride=stride,
            step_seconds=step_seconds,
            backend=job.backend_name,
            config=config.to_dict(),
        )
        latest: list[Step] = []
        while True:
            count = json.loads(connection.recv_bytes())["steps"]
            if timing.loader_matters:
                _give_up_head_start(job, timing)
            steps = list(islice(job.steps(), count))
            # A turn may be a single step, and one skipped update does not make a run invalid.
            latest = [*latest, *steps][-_JUDGED_STEPS:]
            if len(latest) >= _FEWEST_JUDGED:
                check_updates(latest)
            send(
                connection,
                samples=sum(step.samples for step in steps),
                seconds=sum(step.seconds for step in steps),
                loader_seconds=sum(step.loader_seconds for step in steps),
            )


def _warm_up(job: Job) -> _Timing:
    next(job.steps())
    parallel = min(job.batches_ahead, max(job.config.train_iterator.num_workers, 1))
    # What was loaded during the slow first step would hide a slow loader for many turns.
    _discard(job, job.batches_ahead)
    load_seconds = _discard(job, parallel) / max(parallel, 1)
    *_, step = islice(job.steps(), max(job.plan.warmup_steps - 1, 1))
    if not parallel:
        return _Timing(parallel, load_seconds, step.seconds, loader_matters=False)
    device_seconds = step.seconds - step.loader_seconds
    matters = job.backend is None or load_seconds > _LOADER_MATTERS * device_seconds
    return _Timing(parallel, load_seconds, device_seconds, matters)


def _give_up_head_start(job: Job, timing: _Timing) -> None:
    """Open a turn with nothing loaded in advance.

    Between turns the process and its workers are frozen, but a sleep or a read that had begun still ends,
    which can put each worker a batch ahead. And while the first step is slow to wake, the queue fills.
    """
    next(job.steps())
    _discard(job, timing.parallel - 1)
    for _ in range(job.batches_ahead):
        if _discard(job, 1) > timing.load_seconds / 2:
            break
    # One more, so that the next batch loads behind a step as it always does.
    next(job.steps())


def _discard(job: Job, batches: int) -> float:
    start = time.perf_counter()
    for _ in range(batches):
        next(job.batches)
    return time.perf_counter() - start


def main() -> None:
    follow_parent()
    with Connection(int(sys.argv[1])) as channel:
        try:
            _serve(channel)
        except (InputError, RunError) as error:
            send(channel, **error_message(error))
