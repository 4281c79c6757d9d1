"""The one place that puts a run together: instances, dataset, loader, model and backend."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from functools import partial
from typing import Iterator, Sequence

import numpy as np
import torch

from ipubench.backends.batches import StepBatch
from ipubench.backends.idle import NoDevice
from ipubench.backends.protocol import Backend, Executor, Setup
from ipubench.backends.registry import choose_backend, usual_backend
from ipubench.config import Config, flatten
from ipubench.errors import InputError, RunError
from ipubench.host.allocator import keeping_freed_memory
from ipubench.jobs.config import planted
from ipubench.jobs.config.arguments import argument_adapter
from ipubench.jobs.config.assembled import Job
from ipubench.jobs.config.feed import open_feed
from ipubench.jobs.config.observer import Observer
from ipubench.jobs.config.preflight import Preflight, preflight, reported, under_launcher
from ipubench.launch.group import Group, joined
from ipubench.launch.rank import RankInfo, find_rank
from ipubench.planning.plan import make_plan
from ipubench.workloads.failures import Failure
from ipubench.workloads.protocol import OpenDataset
from ipubench.workloads.registry import select


@contextlib.contextmanager
def assemble(config: Config, observer: Observer, profile: bool = False) -> Iterator[Job]:
    """Whatever fails, here or in the caller's block, is raised as an InputError or a RunError."""
    rank = find_rank()
    with reported(select(config)), contextlib.ExitStack() as stack:
        group = stack.enter_context(joined(rank, config.benchmark.timeout_seconds))
        run, notes = _decide(config, group, profile)
        yield _build(run, notes, group, observer, stack)


def keeps_freed_memory(config: Config) -> bool:
    """The same in every `benchmark.mode`, so that the loader alone can be compared with the whole job."""
    if config.benchmark.keep_freed_memory is not None:
        return config.benchmark.keep_freed_memory
    is_tuned = config.benchmark.path == "tuned" and select(config).model.has_tuned_path
    return is_tuned and usual_backend(config).computes_on_host


def _decide(config: Config, group: Group, profile: bool) -> tuple[Preflight, list[str]]:
    """Everything that can refuse a run before any data is read, and the notes so far."""
    config, notes = under_launcher(config, group.rank)
    group.check_same("config", flatten(config.to_dict()))
    backend, why = (None, None) if config.benchmark.mode == "loader" else choose_backend(config)
    run = preflight(backend.with_profiling(config) if backend and profile else config, backend, group.rank)
    if run.shortfall:
        raise InputError(run.shortfall)
    return run, [*notes, *filter(None, [why, planted.note()]), *run.notes]


def _build(
    run: Preflight, notes: list[str], group: Group, observer: Observer, stack: contextlib.ExitStack
) -> Job:
    config, backend, rank = run.config, run.backend, group.rank
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(_threads(config, group))
    seed_everything(config.train_dataset.random_seed)
    data = run.workload.data.open(rank)
    plan, notes = make_plan(config, rank.world_size, data.length), [*notes, *data.notes]
    name = backend.name if backend else None
    group.check_same("set-up", {"the backend": name, "the dataset's length": plan.dataset_length})
    observer.planned(plan, name, run.loader, notes, run.no_effect)

    setup = _set_up_model(run, backend, data, rank) if backend else None
    check = backend.compile_check(setup, rank) if backend and setup else None
    executor = stack.enter_context(_executor(backend, setup, group)) if backend and setup else None
    if keeps_freed_memory(config):
        stack.enter_context(keeping_freed_memory())

    start = time.perf_counter()
    loading = stack.enter_context(contextlib.ExitStack())
    joined_count = executor.facts().micro_batches_per_pass if executor else 1
    feed = loading.enter_context(
        open_feed(run, data, plan, rank, config.train_iterator.batch_size * joined_count)
    )
    stream: Iterator[StepBatch] = loading.enter_context(contextlib.closing(feed.batches()))
    first = [next(stream)]
    loaded = checked = time.perf_counter()
    if setup and executor:
        adapt = argument_adapter(run.workload, setup.model, first[0].parts[0])
        first, stream = [first[0].map_parts(adapt)], map(partial(StepBatch.map_parts, change=adapt), stream)
        doubts = check(first[0].rows(0, config.train_iterator.batch_size)) if check else ()
        checked = time.perf_counter()
        with _explained_by(doubts, run):
            executor.compile(first[0])
    compiled = time.perf_counter()
    # The first batch is popped, so that nothing holds its buffer once it has been used.
    batches: Iterator[StepBatch] = itertools.chain((first.pop() for _ in range(1)), stream)
    if executor and config.benchmark.mode == "device":
        batches = itertools.repeat(executor.make_resident(next(batches)))
        loading.close()
    device, batches = planted.if_asked(executor or NoDevice(), batches)
    return Job(
        config=config,
        plan=plan,
        group=group,
        workload=run.workload,
        model=setup.model if setup else None,
        model_info=run.model_info,
        backend=backend,
        executor=executor,
        device=device,
        loader_name=run.loader,
        has_own_collate=data.has_own_collate,
        feed=feed,
        batches=batches,
        first_batch_seconds=loaded - start,
        compile_seconds=compiled - checked,
        no_effect=run.no_effect,
        notes=notes,
    )


@contextlib.contextmanager
def _explained_by(doubts: Sequence[str], run: Preflight) -> Iterator[None]:
    """What the check could not confirm matters only if compilation then fails."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not doubts:
            raise
        failure = str(Failure.of(error, run.workload.user_modules))
        raise RunError(
            "\n".join([failure, "The check before compiling found possible causes:", *doubts])
        ) from error


def _threads(config: Config, group: Group) -> int:
    share = group.core_share()
    # torch's default honours OMP_NUM_THREADS. Launchers set that variable to 1 without the user asking.
    return config.benchmark.threads or (share if group.rank.launcher else min(share, torch.get_num_threads()))


def seed_everything(seed: int) -> None:
    """Every instance must build the same dataset and weights, whichever generator the user's code draws from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _set_up_model(run: Preflight, backend: Backend, data: OpenDataset, rank: RankInfo) -> Setup:
    seed_everything(run.config.trainer.random_seed)
    return Setup(
        model=run.workload.model.build(run.workload.data, backend.runs_eagerly),
        config=_with_whole_passes(run.config) if data.has_own_collate else run.config,
        instances=rank.world_size,
        local_index=rank.local_index,
        local_instances=rank.local_world_size,
        model_info=run.model_info,
        data_dtype=run.workload.data.dtype,
    )


@contextlib.contextmanager
def _executor(backend: Backend, setup: Setup, group: Group) -> Iterator[Executor]:
    executor = backend.build(setup, group)
    try:
        yield executor
    except BaseException:
        # Closing an exclusive device copies the weights back, which could wait for ever on a lost instance.
        if not (backend.exclusive and setup.instances > 1):
            executor.close()
        raise
    executor.close()


def _with_whole_passes(config: Config) -> Config:
    """What a collate function makes cannot be cut or joined, so it must make whole passes of one size."""
    in_update = config.ipu_options.gradient_accumulation * config.ipu_options.num_replicas
    asked = min(config.benchmark.micro_batches_per_pass or 1, in_update)
    dividing = next(count for count in range(asked, 0, -1) if in_update % count == 0)
    return config.replace({"benchmark.micro_batches_per_pass": dividing})
