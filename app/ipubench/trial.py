"""A job that takes steps when told to: the far end of `analysis.trials`.

A gate talks to trials of other revisions, so the protocol is tiny. Within a version, fields may be added
but not changed. Messages are JSON objects, on the connection whose descriptor is the only argument:

    in   {"protocol": 1, "config": PATH, "overrides": {KEY: VALUE}}
    out  {"stride": STEPS, "step_seconds": S, "backend": NAME, "config": {...}}, when warm; or
         {"exclusive": true}, if no second process could hold the device
    in   {"steps": N}, a multiple of the stride
    out  {"samples": N, "seconds": S, "loader_seconds": S}, and so on, turn after turn

Any answer may be {"error": TEXT, "bad_input": BOOL} instead.
"""

from __future__ import annotations

import json
import sys
import time
from itertools import islice
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from ipubench.config import Config, load_config
from ipubench.errors import InputError, RunError
from ipubench.launch.children import follow_parent
from ipubench.observer import Observer
from ipubench.plan import prefetch

if TYPE_CHECKING:
    from ipubench.job import Job
    from ipubench.measure.loop import Step

PROTOCOL = 1
_JUDGED_STEPS, _FEWEST_JUDGED = 100, 4
_SHARED_GPU = 0.4
"""The most of a GPU's memory that a trial may take and still leave room for another."""
_LOADER_MATTERS = 0.5
"""The loader's time for a batch, over the device's, from which a head start could change the rate."""


def send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def _serve(connection: Connection) -> None:
    request = json.loads(connection.recv_bytes())
    if request["protocol"] != PROTOCOL:
        raise InputError(
            f"this revision speaks trial protocol {PROTOCOL}, but the gate {request['protocol']}"
        )
    config = load_config(request["config"], request["overrides"])
    if config.ipu_options.compile_only:
        raise InputError("ipu_options.compile_only is true, so there would be nothing to measure")
    # Each turn is as long as the caller asks, so the config's own length has no bearing.
    _take_turns(connection, config.replace({"benchmark.steps": config.benchmark.steps or 1}), config)


def _take_turns(connection: Connection, config: Config, as_given: Config) -> None:
    from ipubench.assembly import assemble
    from ipubench.backends.choose import choose_backend
    from ipubench.measure.window import check_updates

    if choose_backend(config)[0] == "ipu":
        return send(connection, exclusive=True)
    with assemble(config, Observer()) as job:
        settling, step_seconds = _warm_up(job)
        if _fills_gpu(job):
            return send(connection, exclusive=True)
        stride, backend = max(settling, 1), job.backend_name
        send(connection, stride=stride, step_seconds=step_seconds, backend=backend, config=as_given.to_dict())
        taken: list[Step] = []
        while True:
            count = json.loads(connection.recv_bytes())["steps"]
            if settling and not taken:
                # It may have run on after it was ready, while the caller waited for another trial.
                _discard(job, _ahead(job))
            steps = list(islice(job.steps(), settling, settling + count))
            # A turn may be a single step, and one skipped update does not make a run invalid.
            taken = [*taken, *steps][-_JUDGED_STEPS:]
            if len(taken) >= _FEWEST_JUDGED:
                check_updates(taken)
            send(
                connection,
                samples=sum(step.samples for step in steps),
                seconds=sum(step.seconds for step in steps),
                loader_seconds=sum(step.loader_seconds for step in steps),
            )


def _warm_up(job: Job) -> tuple[int, float]:
    """Returns the unmeasured steps that must open each turn, and the time of a step.

    Between turns the process and its workers are frozen, but a sleep or a read that had begun still ends,
    which can put each worker a batch ahead. Where the loader's speed matters, those batches go unmeasured.
    """
    next(job.steps())
    ahead = _ahead(job)
    lanes = min(ahead, max(job.config.train_iterator.num_workers, 1))
    # What was loaded during the slow first step would hide a slow loader for many turns.
    _discard(job, ahead)
    load_seconds = _discard(job, lanes) / max(lanes, 1)
    *_, step = islice(job.steps(), max(job.plan.warmup_steps - 1, 1))
    device_seconds = step.seconds - step.loader_seconds
    matters = job.backend is None or load_seconds > _LOADER_MATTERS * device_seconds
    return lanes if matters else 0, max(device_seconds, load_seconds) if ahead else step.seconds


def _ahead(job: Job) -> int:
    return 0 if job.config.benchmark.mode == "device" else prefetch(job.config, job.loader_name).batches


def _discard(job: Job, batches: int) -> float:
    start = time.perf_counter()
    for _ in range(batches):
        next(job.batches)
    return time.perf_counter() - start


def _fills_gpu(job: Job) -> bool:
    import torch

    on_gpu = job.backend_name == "cuda"
    return on_gpu and torch.cuda.max_memory_reserved() > _SHARED_GPU * torch.cuda.mem_get_info()[1]


if __name__ == "__main__":
    follow_parent()
    with Connection(int(sys.argv[1])) as channel:
        try:
            _serve(channel)
        except (InputError, RunError) as error:
            send(channel, error=str(error), bad_input=isinstance(error, InputError))
