"""The one place that puts a run together: instances, dataset, loader, model and backend."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import random
import time
from typing import Any, Iterator, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ipubench.backends.choose import choose_backend
from ipubench.backends.eager.cpu import CpuExecutor
from ipubench.backends.eager.cuda import CudaExecutor, device_for
from ipubench.backends.idle import NoDevice
from ipubench.backends.ipu.executor import IpuExecutor
from ipubench.backends.ipu.loader import async_failures_explained, close_poptorch_loader, poptorch_loader
from ipubench.backends.ipu.rules import check_rules
from ipubench.backends.ipu.sdk import device_options, step_options
from ipubench.backends.protocol import Executor, Setup
from ipubench.config import Config, flatten
from ipubench.config.effects import without_effect
from ipubench.errors import InputError, RunError
from ipubench.execution import preflight
from ipubench.execution.feed import Feed, StreamShare, native_feed, torch_feed
from ipubench.execution.job import Job
from ipubench.execution.observer import Observer
from ipubench.host import memory as capacity
from ipubench.launch.group import Group, joined
from ipubench.launch.rank import RankInfo, find_rank
from ipubench.measure import planted
from ipubench.planning.plan import Plan, loader_name, make_plan, memory
from ipubench.workloads.conformer.model import build_conformer
from ipubench.workloads.conformer.speech import SpeechDataset, load_cmvn
from ipubench.workloads.conformer.synthetic import GenerateDataset
from ipubench.workloads.custom import user_code as workload
from ipubench.workloads.custom.model import build_own_model, check_fields


class _Choice(NamedTuple):
    config: Config
    backend: str | None
    loader: str
    notes: list[str]


@contextlib.contextmanager
def assemble(config: Config, observer: Observer, profile: bool = False) -> Iterator[Job]:
    """Whatever fails, here or in the caller's block, comes out as an InputError or a RunError."""
    rank = find_rank()
    try:
        with joined(rank, config.benchmark.timeout_seconds) as group, contextlib.ExitStack() as stack:
            yield _build(_settle(config, group, profile), group, observer, stack)
    except (Exception, SystemExit) as error:
        kind = InputError if isinstance(error, InputError) else RunError
        raise kind(workload.describe(error, config)) from error


def _settle(config: Config, group: Group, profile: bool) -> _Choice:
    """Everything that can refuse a run before any data is read."""
    rank = group.rank
    config, notes = preflight.under_launcher(config, rank)
    group.check_same("config", flatten(config.to_dict()))
    backend, why = choose_backend(config)
    loader = loader_name(config, backend)
    if backend == "ipu":
        check_rules(config, rank)
        config = config.replace({"ipu_options.enable_profiling": True}) if profile else config
    if problem := capacity.shortfall(memory(config, backend, loader), backend, rank.local_world_size):
        raise InputError(problem)
    notes += filter(None, [why, planted.note()])
    return _Choice(config, backend, loader, notes)


def _build(choice: _Choice, group: Group, observer: Observer, stack: contextlib.ExitStack) -> Job:
    (config, name, loader, notes), rank = choice, group.rank
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(_threads(config, group))
    dataset, plan = _data(config, rank)
    group.check_same("set-up", {"the backend": name, "the dataset's length": plan.dataset_length})
    options = device_options(config, rank) if name == "ipu" else None
    if loader == "poptorch":
        options = options or step_options(config, rank)
        stack.enter_context(async_failures_explained())
    no_effect = without_effect(config, name, loader)
    observer.planned(plan, name, loader, notes, no_effect)

    model = backend = parameters = None
    if name:
        model = _model(config, name)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        backend = _backend(name, model, config, group, options)
        # Closing an IPU copies its weights back, which after a failure could wait for a lost instance.
        may_hang = name == "ipu" and rank.world_size > 1
        stack.push(lambda failure, *_: None if failure and may_hang else backend.close())

    start = time.perf_counter()
    feed = _feed(config, rank, dataset, name, loader, options)
    stack.callback(feed.close)
    stream = stack.enter_context(contextlib.closing(feed.batches()))
    first = [next(stream)]
    loaded = time.perf_counter()
    if model is not None and backend:
        check_fields(config, model, first[0])
        backend.compile(first[0])
    compiled = time.perf_counter()
    # Popped, so that nothing holds the first batch's buffer once it is used.
    batches: Iterator[Any] = itertools.chain((first.pop() for _ in range(1)), stream)
    if backend and config.benchmark.mode == "device":
        batches = itertools.repeat(backend.make_resident(next(batches)))
        stream.close()
        feed.close()
    device, batches = planted.if_asked(backend or NoDevice(), batches)
    return Job(
        config=config,
        plan=plan,
        group=group,
        backend_name=name,
        loader_name=loader,
        backend=backend,
        device=device,
        batches=batches,
        parameters=parameters,
        first_batch_seconds=loaded - start,
        compile_seconds=compiled - loaded,
        no_effect=no_effect,
        notes=notes,
    )


def _threads(config: Config, group: Group) -> int:
    share, rank = group.core_share(), group.rank
    # On its own, torch's default already honours OMP_NUM_THREADS; launchers set that to 1 unasked.
    return config.benchmark.threads or (share if rank.launcher else min(share, torch.get_num_threads()))


def _seed(seed: int) -> None:
    """Every instance must build the same dataset and the same weights, whichever generator the user draws on."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _data(config: Config, rank: RankInfo) -> tuple[Any, Plan]:
    _seed(config.train_dataset.random_seed)
    if preflight.data_kind(config) == "speech":
        speech = SpeechDataset(config, rank.index, rank.world_size)
        return speech, make_plan(config, rank.world_size, speech.listed)
    own = preflight.own_dataset(config)
    plan = preflight.plan_for(config, rank.world_size, own)
    if own is None:
        return GenerateDataset(config), plan
    return StreamShare(own, rank) if isinstance(own, IterableDataset) and rank.world_size > 1 else own, plan


def _feed(
    config: Config, rank: RankInfo, dataset: Any, backend: str | None, loader: str, options: Any
) -> Feed:
    if loader == "poptorch":
        built = poptorch_loader(config, dataset, options)
        return Feed(built, lambda: close_poptorch_loader(built))
    if loader == "torch":
        return torch_feed(config, dataset, rank)
    overlaps = backend == "cuda" and config.benchmark.cuda.overlap_copies
    return native_feed(config, dataset, rank, device_for(rank.local_index) if overlaps else None)


def _model(config: Config, backend: str) -> torch.nn.Module:
    _seed(config.trainer.random_seed)
    if config.workload.model:
        return build_own_model(config, config.workload.model)
    cmvn = load_cmvn(config) if preflight.data_kind(config) == "speech" else None
    return build_conformer(config, tuned=backend != "ipu" and config.benchmark.path == "tuned", cmvn=cmvn)


def _backend(name: str, model: torch.nn.Module, config: Config, group: Group, options: Any) -> Executor:
    rank = group.rank
    setup = Setup(model, config, rank.world_size, rank.local_index, rank.local_world_size)
    if name != "ipu":
        group.start_process_group()
        return CudaExecutor(setup) if name == "cuda" else CpuExecutor(setup)

    # DistributedDataParallel copies instance 0's weights to the rest; the SDK trusts them to be equal.
    digest = hashlib.sha256()
    for parameter in model.parameters() if rank.world_size > 1 else ():
        digest.update(parameter.detach().float().numpy().tobytes())
    group.check_same("model", {"the digest of its starting weights": digest.hexdigest()[:16]})

    def meet() -> float:
        start = time.perf_counter()
        group.gather("the next step")
        return time.perf_counter() - start

    return IpuExecutor(setup, options, meet)
