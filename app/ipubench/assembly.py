"""The one place that puts a run together: instances, dataset, loader, model and backend."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import itertools
import random
import time
from typing import Any, Callable, Iterator

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ipubench import capacity, preflight, workload
from ipubench.backends.batches import call_with
from ipubench.backends.choose import choose_backend
from ipubench.backends.cpu import CpuBackend
from ipubench.backends.cuda import CudaBackend, device_for
from ipubench.backends.idle import NoDevice
from ipubench.backends.ipu import IpuBackend
from ipubench.backends.ipu_loader import async_failures_explained, poptorch_loader
from ipubench.backends.ipu_rules import check_rules
from ipubench.backends.ipu_sdk import device_options, step_options
from ipubench.backends.protocol import Backend, Setup
from ipubench.config import Config, flatten
from ipubench.config.effects import without_effect
from ipubench.cores import cores_per_rank
from ipubench.data.feed import Feed, StreamShare, native_feed, torch_feed
from ipubench.data.speech import SpeechDataset, load_cmvn
from ipubench.data.synthetic import GenerateDataset
from ipubench.errors import InputError, RunError
from ipubench.job import Job
from ipubench.launch.group import Group, joined
from ipubench.launch.place import Place, find_place
from ipubench.measure import planted
from ipubench.measure.loop import Device
from ipubench.model import build_conformer
from ipubench.observer import Observer
from ipubench.plan import loader_name, memory


@contextlib.contextmanager
def assemble(config: Config, observer: Observer, profile: bool = False) -> Iterator[Job]:
    """Whatever fails, here or in the caller's block, comes out as an InputError or a RunError."""
    place = find_place()
    try:
        with joined(place, config.benchmark.timeout_seconds) as group, contextlib.ExitStack() as stack:
            yield _build(config, group, observer, profile, stack)
    except (Exception, SystemExit) as error:
        kind = InputError if isinstance(error, InputError) else RunError
        raise kind(workload.describe(error, config)) from error


def _build(
    config: Config, group: Group, observer: Observer, profile: bool, stack: contextlib.ExitStack
) -> Job:
    place = group.place
    config, notes = preflight.under_launcher(config, place)
    group.check_same("config", flatten(config.to_dict()))
    name, why = choose_backend(config)
    loader = loader_name(config, name)
    if name == "ipu":
        check_rules(config, place)
        config = config.replace({"ipu_options.enable_profiling": True}) if profile else config
    if problem := capacity.shortfall(memory(config, name, loader), name, place.local_count):
        raise InputError(problem)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(_threads(config, place))

    _seed(config.train_dataset.random_seed)
    own = preflight.own_dataset(config)
    plan = preflight.plan_for(config, place.count, own)
    group.check_same("set-up", {"the backend": name, "the dataset's length": plan.dataset_length})
    dataset = _dataset(config, place, own)
    options = device_options(config, place) if name == "ipu" else None
    if loader == "poptorch":
        options = options or step_options(config, place)
        stack.enter_context(async_failures_explained())
    notes += filter(None, [why])
    no_effect = without_effect(config, name, loader)
    observer.planned(plan, name, loader, notes, no_effect)

    model = _model(config, tuned=name != "ipu" and config.benchmark.path == "tuned") if name else None
    parameters = None if model is None else sum(parameter.numel() for parameter in model.parameters())
    backend = None if model is None else _backend(name, model, config, group, options)
    if backend:
        # Closing an IPU copies its weights back, which after a failure could wait for a lost instance.
        may_hang = name == "ipu" and place.count > 1
        stack.push(lambda failure, *_: None if failure and may_hang else backend.close())

    start = time.perf_counter()
    feed = _feed(config, place, dataset, name, loader, options)
    stack.callback(feed.close)
    stream = stack.enter_context(contextlib.closing(feed.batches()))
    first = [next(stream)]
    loaded = time.perf_counter()
    if model is not None and backend:
        _check_fields(config, model, first[0])
        backend.compile(first[0])
    compiled = time.perf_counter()
    # Popped, so that nothing holds the first batch's buffer once it is used.
    batches: Iterator[Any] = itertools.chain((first.pop() for _ in range(1)), stream)
    if backend and config.benchmark.mode == "device":
        batches = itertools.repeat(backend.make_resident(next(batches)))
        stream.close()
        feed.close()
    device: Device = backend or NoDevice()
    if share := planted.asked_share():
        device, batches = planted.SlowDevice(device, share), planted.wasteful(batches, share)
        notes.append(f"{planted.VARIABLE} slows this run by {share:.0%}.")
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


def _threads(config: Config, place: Place) -> int:
    share = cores_per_rank(place.local_count)
    # On its own, torch's default already honours OMP_NUM_THREADS; launchers set that to 1 unasked.
    return config.benchmark.threads or (share if place.launcher else min(share, torch.get_num_threads()))


def _seed(seed: int) -> None:
    """Every instance must build the same dataset and the same weights, whichever generator the user draws on."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _dataset(config: Config, place: Place, own: Any) -> Any:
    if own is not None:
        return StreamShare(own, place) if isinstance(own, IterableDataset) and place.count > 1 else own
    if config.train_dataset.use_generated_data:
        return GenerateDataset(config)
    return SpeechDataset(config, place.index, place.count)


def _feed(config: Config, place: Place, dataset: Any, backend: str | None, loader: str, options: Any) -> Feed:
    if loader == "poptorch":
        built = poptorch_loader(config, dataset, options)
        return Feed(built, built.terminate)
    if loader == "torch":
        return torch_feed(config, dataset, place)
    overlaps = backend == "cuda" and config.benchmark.cuda.overlap_copies
    return native_feed(config, dataset, place, device_for(place.local_index) if overlaps else None)


def _model(config: Config, tuned: bool) -> torch.nn.Module:
    _seed(config.trainer.random_seed)
    reference = config.workload.model
    if not reference:
        cmvn = load_cmvn(config) if preflight.data_kind(config) == "speech" else None
        return build_conformer(config, tuned=tuned, cmvn=cmvn)
    model = workload.build(config, "workload.model")
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"workload.model: {reference} returned a {type(model).__name__}, not a torch.nn.Module"
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"workload.model: {reference} returned a model with no parameter to train")
    model.register_forward_hook(_loss_check(reference, model))
    return model


def _loss_check(reference: str, model: torch.nn.Module) -> Callable[[Any, Any, Any], None]:
    code = getattr(model.forward, "__code__", None)
    where = f"\n  at {code.co_filename}, line {code.co_firstlineno}, in forward" if code else ""

    def check(_model: Any, _inputs: Any, loss: Any) -> None:
        if not (torch.is_tensor(loss) and loss.numel() == 1):
            found = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise InputError(
                f"workload.model: {reference}'s forward returned {found}, not a scalar loss{where}"
            )

    return check


def _check_fields(config: Config, model: torch.nn.Module, batch: Any) -> None:
    signature = inspect.signature(model.forward)
    try:
        call_with(signature.bind, batch)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(
            f"the fields of a batch from {config.workload.dataset or 'the built-in dataset'} do not fit "
            f"forward({names}) of {config.workload.model or 'the Conformer'}: {error}; "
            "see workload.dataset and workload.model"
        ) from None


def _backend(name: str | None, model: torch.nn.Module, config: Config, group: Group, options: Any) -> Backend:
    place = group.place
    setup = Setup(model, config, place.count, place.local_index, place.local_count)
    if name != "ipu":
        group.start_process_group()
        return CudaBackend(setup) if name == "cuda" else CpuBackend(setup)

    # DistributedDataParallel copies instance 0's weights to the rest; the SDK trusts them to be equal.
    digest = hashlib.sha256()
    for parameter in model.parameters() if place.count > 1 else ():
        digest.update(parameter.detach().float().numpy().tobytes())
    group.check_same("model", {"the digest of its starting weights": digest.hexdigest()[:16]})

    def meet() -> float:
        start = time.perf_counter()
        group.gather("the next step")
        return time.perf_counter() - start

    return IpuBackend(setup, options, meet)
