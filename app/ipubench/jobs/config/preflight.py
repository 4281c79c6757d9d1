"""What is decided about a run before it starts. `plan` and `train` share this."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Iterator

from ipubench.backends.protocol import Backend
from ipubench.backends.registry import loader_name
from ipubench.config import Config
from ipubench.jobs.config.effects import without_effect
from ipubench.launch.rank import RankInfo
from ipubench.planning.memory import Memory, estimate_memory, shortfall
from ipubench.planning.model_info import ModelInfo
from ipubench.workloads.failures import Failure
from ipubench.workloads.registry import Selection, select


@dataclass(frozen=True)
class Preflight:
    config: Config
    workload: Selection
    backend: Backend | None
    """None where the loader is measured alone."""
    loader: str
    model_info: ModelInfo
    memory: Memory
    shortfall: str | None
    """Why the run does not fit in this host's memory, if it does not."""
    notes: list[str]
    no_effect: list[str]


def under_launcher(config: Config, rank: RankInfo) -> tuple[Config, list[str]]:
    """The config with PopRun's replica count, and a note if that changed it."""
    asked = config.ipu_options.num_replicas
    if rank.replicas in (None, asked):
        return config, []
    note = (
        f"The launcher's {rank.replicas} replicas in each instance override ipu_options.num_replicas {asked}."
    )
    return config.replace({"ipu_options.num_replicas": rank.replicas}), [note]


def preflight(
    config: Config, backend: Backend | None, rank: RankInfo, runs_user_code: bool = False
) -> Preflight:
    """Raises an InputError for a config that the backend or the workload cannot run.

    With `runs_user_code`, the user's model is built and a micro-batch drawn, to find their sizes. A run does not
    do that, since the user's code may not expect to be called twice.
    """
    workload, loader, notes = select(config), loader_name(config, backend), []
    data, info = workload.data, ModelInfo()
    if backend:
        backend.check(config, rank)
        workload.model.check(data)
        info, notes = workload.model.info(), [*backend.warnings(config), *workload.model.notes()]
    inspects_model = backend and info.parameters is None and (runs_user_code or workload.model.can_be_rebuilt)
    sample_bytes = data.sample_bytes
    if inspects_model or (sample_bytes is None and runs_user_code):
        from ipubench.jobs.config import inspection

        with reported(workload):
            micro_batch = (
                inspection.first_micro_batch(config, data, rank)
                if runs_user_code or data.fixed_shapes
                else None
            )
            sample_bytes = sample_bytes or inspection.sample_bytes(config, micro_batch)
            if backend and inspects_model:
                info = inspection.inspect_model(config, workload, backend.runs_eagerly, micro_batch)
        if micro_batch is not None and not data.fixed_shapes:
            notes.append("Sizes and FLOPs are those of the dataset's first micro-batch.")
    if backend:
        backend.check_model(config, info)
    on_host = bool(backend and backend.computes_on_host)
    memory = estimate_memory(config, loader, sample_bytes, info if backend else None, on_host)
    return Preflight(
        config=config,
        workload=workload,
        backend=backend,
        loader=loader,
        model_info=info,
        memory=memory,
        shortfall=shortfall(memory, info, on_host, rank.local_world_size),
        notes=notes,
        no_effect=without_effect(config, backend, loader),
    )


@contextlib.contextmanager
def reported(workload: Selection) -> Iterator[None]:
    """Raise whatever fails in this block as an InputError or a RunError that points at the user's code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise Failure.of(error, workload.user_modules).as_error() from error
