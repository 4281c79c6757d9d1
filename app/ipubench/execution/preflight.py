"""What is decided about a run before any data is read. `plan` and `train` share it, and it needs no torch."""

from __future__ import annotations

from dataclasses import dataclass

from ipubench.backends.protocol import Backend
from ipubench.backends.registry import loader_name
from ipubench.config import Config
from ipubench.execution.effects import without_effect
from ipubench.launch.rank import RankInfo
from ipubench.planning.memory import Memory, estimate_memory, shortfall
from ipubench.planning.model_info import ModelInfo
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


def preflight(config: Config, backend: Backend | None, rank: RankInfo) -> Preflight:
    """Raises an InputError for a config that the backend or the workload cannot run."""
    workload, loader, info = select(config), loader_name(config, backend), ModelInfo()
    if backend:
        backend.check(config, rank)
        workload.model.check(workload.data)
        info = workload.model.info()
    on_host = bool(backend and backend.computes_on_host)
    memory = estimate_memory(config, loader, workload.data.sample_bytes, info, on_host)
    return Preflight(
        config=config,
        workload=workload,
        backend=backend,
        loader=loader,
        model_info=info,
        memory=memory,
        shortfall=shortfall(memory, info, on_host, rank.local_world_size),
        no_effect=without_effect(config, backend, loader),
    )
