"""Show a config's derived numbers and the memory that it needs, without running it."""

from __future__ import annotations

import argparse
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any, Iterator, List, Optional

from ipubench.backends.ipu.rules import check_rules, ipus_per_replica
from ipubench.cli import arguments as shared
from ipubench.cli import outputs
from ipubench.config import Config, config_files, load_config
from ipubench.config.effects import without_effect
from ipubench.errors import Exit
from ipubench.execution import preflight
from ipubench.host import memory as capacity
from ipubench.launch.rank import find_rank
from ipubench.measure.records import Record
from ipubench.planning.plan import Memory, Plan, loader_name, memory
from ipubench.report.terminal import columns, note_lines
from ipubench.workloads.conformer import costs
from ipubench.workloads.custom import user_code as workload


class _PlanRecord(Record, extra="allow"):
    kind: str = "plan"
    parameters: Optional[int]
    flops_per_sample: Optional[int]
    memory_bytes: Memory
    notes: List[str]
    no_effect: List[str]
    config: Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    outputs.add_flag(parser)
    shared.add_instances(parser, "plan for N instances on this host")


def execute(arguments: argparse.Namespace) -> int:
    rank = find_rank()
    if arguments.instances > 1:
        rank = replace(
            rank, launcher="poprun", world_size=arguments.instances, local_world_size=arguments.instances
        )
    config, notes = preflight.under_launcher(load_config(arguments.config, arguments.overrides), rank)
    outputs.check(config_files(arguments.config), arguments.output)
    backend = _likely_backend(config)
    if backend == "ipu":
        check_rules(config, rank)
    loader = loader_name(config, backend)
    plan = preflight.plan_for(config, rank.world_size, preflight.own_dataset(config))
    if config.workload.model:
        workload.find(config, "workload.model")
    need = memory(config, backend, loader)
    if problem := capacity.shortfall(need, backend, rank.local_world_size):
        notes.append(f"It would not fit on this machine: {problem}.")
    if config.workload.dataset or config.workload.model:
        notes.append("The memory leaves out your own dataset or model, whose size is not known before a run.")
    is_conformer = backend and not config.workload.model
    record = _PlanRecord(
        **asdict(plan),
        parameters=costs.parameters(config) if is_conformer else None,
        flops_per_sample=costs.flops_per_sample(config) if is_conformer else None,
        memory_bytes=need,
        notes=notes,
        no_effect=without_effect(config, backend, loader),
        config=config.to_dict(),
    )
    if rank.index == 0:
        title = (
            f"plan for the {backend} backend and the {loader} loader"
            if backend
            else f"plan for the {loader} loader"
        )
        summary = [
            title,
            *columns(_rows(config, plan, record, backend)),
            *note_lines(notes, record.no_effect),
        ]
        outputs.publish(summary, (arguments.output, record.to_json))
    return Exit.OK


def _likely_backend(config: Config) -> str | None:
    """What `auto` would choose takes torch to find out; a CPU needs the most host memory, so it stands in."""
    if config.benchmark.mode == "loader":
        return None
    if config.benchmark.backend != "auto":
        return config.benchmark.backend
    return "ipu" if find_spec("poptorch") else "cpu"


def _rows(config: Config, plan: Plan, record: _PlanRecord, backend: str | None) -> Iterator[tuple[str, str]]:
    options, need, size = config.ipu_options, record.memory_bytes, capacity.size
    factors = (
        f"batch {config.train_iterator.batch_size} x accumulation {options.gradient_accumulation} x "
        f"replicas {options.num_replicas} x device iterations {options.device_iterations}"
    )
    yield "instances", str(plan.instances)
    yield "samples per step", f"{plan.samples_per_step:,} in each instance ({factors})"
    yield "global batch size", f"{plan.global_batch_size:,}"
    if plan.dataset_length is not None:
        yield "dataset length", f"{plan.dataset_length:,} samples, {plan.steps_per_epoch:,} steps an epoch"
    yield "steps", f"{plan.warmup_steps:,} to warm up, {plan.steps:,} measured"
    if record.flops_per_sample:
        yield "model", f"{record.parameters:,} parameters, {record.flops_per_sample / 1e9:.3g} GFLOP a sample"
    if backend == "ipu":
        ipus = ipus_per_replica(config)
        yield "IPUs", f"{ipus * options.num_replicas * plan.instances}, {ipus} in each replica"
    yield "host memory", f"{size(capacity.host_bytes(need, backend))} in each instance"
    in_shared = f"; {size(need.shared)} of it in /dev/shm" if need.shared else ""
    yield "  loader", f"{size(need.loader)}, at {size(need.batch)} a step{in_shared}"
    yield "  model and Adam", size(need.model)
    yield "  activations", size(need.activations) + ("" if backend == "cpu" else ", on the device")
