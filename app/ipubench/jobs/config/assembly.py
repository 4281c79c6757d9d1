"""The one place that puts a run together: instances, dataset, loader, model and backend."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from dataclasses import replace
from functools import partial
from typing import Iterator, Sequence

import numpy as np
import torch

from ipubench.backends.batches import StepBatch
from ipubench.backends.protocol import Backend, Executor, Setup
from ipubench.backends.registry import usual_backend
from ipubench.config import Config, flatten
from ipubench.config.run_keys import Benchmark
from ipubench.errors import InputError, RunError
from ipubench.jobs import planted
from ipubench.jobs.config.arguments import argument_adapter
from ipubench.jobs.config.assembled import AssembledJob
from ipubench.jobs.config.feed import open_feed
from ipubench.jobs.config.loop import NoDevice
from ipubench.jobs.config.observer import Observer
from ipubench.jobs.config.preflight import Preflight, preflight, reported, under_launcher
from ipubench.jobs.config.speedups import listed_speedups
from ipubench.launch.group import Group, joined
from ipubench.launch.rank import RankInfo, find_rank
from ipubench.planning.model_info import ModelInfo
from ipubench.probe.profiling.counters import Counters
from ipubench.probe.speedups import keep_freed_memory
from ipubench.workloads.failures import failure_of
from ipubench.workloads.protocol import OpenDataset
from ipubench.workloads.registry import Selection, select


@contextlib.contextmanager
def assemble(config: Config, observer: Observer, profile: bool = False) -> Iterator[AssembledJob]:
    """Whatever fails, here or in the caller's block, is raised as an InputError or a RunError."""
    rank = find_rank()
    config, notes = under_launcher(config, rank)
    workload = select(config)
    with reported(workload), contextlib.ExitStack() as stack:
        group = stack.enter_context(joined(rank, config.benchmark.timeout_seconds))
        group.check_same("config", flatten(config.to_dict()))
        run = preflight(config, workload, group.rank, profile=profile)
        if run.shortfall:
            raise InputError(run.shortfall)
        notes += [*filter(None, [run.backend_note, planted.note()]), *run.notes]
        yield _build(run, notes, group, observer, stack)


def keeps_freed_memory(config: Config, workload: Selection, backend: Backend | None = None) -> bool:
    """The same in every `benchmark.mode`, so that the loader alone can be compared with the whole job."""
    benchmark = config.benchmark
    if benchmark.keep_freed_memory is not None:
        return benchmark.keep_freed_memory
    is_tuned = benchmark.path == "tuned" and workload.model.has_tuned_path
    return is_tuned and (backend or usual_backend(benchmark.backend, config.ipu_options)).computes_on_host


def make_setup(
    model: torch.nn.Module, config: Config, info: ModelInfo, data_dtype: str | None = None
) -> Setup:
    """What a backend gets of the config, for a single instance."""
    return Setup(
        model,
        config.benchmark,
        config.ipu_options,
        config.trainer,
        config.optimizer,
        config.scheduler,
        config.train_iterator.batch_size,
        model_info=info,
        data_dtype=data_dtype if "dtype" in config.train_dataset.model_fields_set else None,
    )


def _build(
    run: Preflight, notes: list[str], group: Group, observer: Observer, stack: contextlib.ExitStack
) -> AssembledJob:
    config, backend, rank = run.config, run.backend, group.rank
    speedups = listed_speedups(config.benchmark.speedups)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(_threads(config.benchmark.threads, group))
    seed_everything(config.train_dataset.random_seed)
    data = run.workload.data.open(rank)
    plan, notes = run.plan_for(rank.world_size, data.length), [*notes, *data.notes]
    name = backend.name if backend else None
    group.check_same("set-up", {"the backend": name, "the dataset's length": plan.dataset_length})
    observer.planned(plan, name, run.loader, notes, run.no_effect)

    setup = _set_up_model(run, backend, data, rank) if backend else None
    for speedup in speedups:
        if setup and hasattr(speedup, "apply_to"):
            speedup.apply_to(setup.model)
    check = backend.compile_check(setup.model, config, rank) if backend and setup else None
    executor = stack.enter_context(_executor(backend, setup, group)) if backend and setup else None
    if keeps_freed_memory(config, run.workload, backend):
        speedups.append(keep_freed_memory)
    for speedup in speedups:
        if hasattr(speedup, "enable"):
            speedup.enable()
            stack.callback(speedup.disable)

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
        possible_causes = check(first[0].rows(0, config.train_iterator.batch_size)) if check else ()
        checked = time.perf_counter()
        with _explained_by(possible_causes, run):
            executor.compile(first[0])
    compiled = time.perf_counter()
    # The first batch is popped, so that nothing holds its buffer once it has been used.
    batches: Iterator[StepBatch] = itertools.chain((first.pop() for _ in range(1)), stream)
    if executor and config.benchmark.mode == "device":
        batches = itertools.repeat(executor.make_resident(next(batches)))
        loading.close()
    device, batches = planted.if_asked(executor or NoDevice(), batches)
    return AssembledJob(
        **{**vars(run), "notes": notes},
        plan=plan,
        group=group,
        model=setup.model if setup else None,
        executor=executor,
        device=device,
        has_own_collate=data.has_own_collate,
        feed=feed,
        counters=stack.enter_context(contextlib.closing(Counters())),
        batches=batches,
        first_batch_seconds=loaded - start,
        compile_seconds=compiled - checked,
    )


@contextlib.contextmanager
def _explained_by(possible_causes: Sequence[str], run: Preflight) -> Iterator[None]:
    """If compilation fails, add the problems that the check suspected but could not confirm to the error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not possible_causes:
            raise
        failure = str(failure_of(error, run.workload.user_modules))
        raise RunError(
            "\n".join([failure, "The check before compiling found possible causes:", *possible_causes])
        ) from error


def _threads(asked: int | None, group: Group) -> int:
    share = group.core_share()
    # torch's default honours OMP_NUM_THREADS. Launchers set that variable to 1 without the user asking.
    return asked or (share if group.rank.launcher else min(share, torch.get_num_threads()))


def seed_everything(seed: int) -> None:
    """Every instance must build the same dataset and weights, whichever generator the user's code draws from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _set_up_model(run: Preflight, backend: Backend, data: OpenDataset, rank: RankInfo) -> Setup:
    seed_everything(run.config.trainer.random_seed)
    model = run.workload.model.build(run.workload.data, backend.runs_eagerly)
    setup = make_setup(model, run.config, run.model_info, run.workload.data.dtype)
    return replace(
        setup,
        benchmark=_with_whole_passes(setup) if data.has_own_collate else setup.benchmark,
        instances=rank.world_size,
        local_index=rank.local_index,
        local_instances=rank.local_world_size,
    )


@contextlib.contextmanager
def _executor(backend: Backend, setup: Setup, group: Group) -> Iterator[Executor]:
    executor = backend.build(setup, group)
    try:
        yield executor
    except BaseException:
        # Copying an IPU's weights back, or ending an NCCL group, could wait for ever on a lost instance.
        if backend.computes_on_host or setup.instances == 1:
            executor.close()
        raise
    executor.close()


def _with_whole_passes(setup: Setup) -> Benchmark:
    """A custom collate function's batches cannot be split or joined, so the pass size must divide an update."""
    in_update = setup.ipu_options.micro_batches_per_update
    asked = min(setup.benchmark.micro_batches_per_pass or 1, in_update)
    dividing = next(count for count in range(asked, 0, -1) if in_update % count == 0)
    return setup.benchmark.model_copy(update={"micro_batches_per_pass": dividing})
