"""Show a config's derived numbers and the memory that it needs, without running it."""

from __future__ import annotations

import argparse
from dataclasses import asdict, replace
from typing import Any, Iterator, List, Optional

from ipubench.backends.registry import likely_backend
from ipubench.cli import arguments as shared
from ipubench.cli import outputs
from ipubench.config import config_files
from ipubench.errors import Exit
from ipubench.execution.preflight import Preflight, preflight, under_launcher
from ipubench.host.memory import size
from ipubench.launch.rank import find_rank
from ipubench.measure.records import Record
from ipubench.planning.memory import Memory
from ipubench.planning.plan import Plan, make_plan
from ipubench.report.terminal import columns, note_lines
from ipubench.workloads import load_config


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
    config, notes = under_launcher(load_config(arguments.config, arguments.overrides), rank)
    outputs.check(config_files(arguments.config), arguments.output)
    backend = None if config.benchmark.mode == "loader" else likely_backend(config)
    run = preflight(config, backend, rank)
    plan = make_plan(config, rank.world_size, run.workload.data.length(rank.world_size))
    if run.shortfall:
        notes.append(f"It would not fit on this machine: {run.shortfall}.")
    if run.workload.data.sample_bytes is None or (backend and run.model_info.parameters is None):
        notes.append("The memory leaves out your own dataset or model, whose size is not known before a run.")
    record = _PlanRecord(
        **asdict(plan),
        parameters=run.model_info.parameters,
        flops_per_sample=run.model_info.flops_per_sample,
        memory_bytes=run.memory,
        notes=notes,
        no_effect=run.no_effect,
        config=config.to_dict(),
    )
    if rank.index == 0:
        title = f"plan for {f'the {backend.name} backend and ' if backend else ''}the {run.loader} loader"
        summary = [title, *columns(_rows(run, plan)), *note_lines(notes, run.no_effect)]
        outputs.publish(summary, (arguments.output, record.to_json))
    return Exit.OK


def _rows(run: Preflight, plan: Plan) -> Iterator[tuple[str, str]]:
    config, backend, memory, model = run.config, run.backend, run.memory, run.model_info
    options, on_host = config.ipu_options, bool(backend and backend.computes_on_host)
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
    if model.flops_per_sample:
        yield "model", f"{model.parameters:,} parameters, {model.flops_per_sample / 1e9:.3g} GFLOP a sample"
    if backend:
        yield from backend.plan_rows(config, plan.instances)
    yield "host memory", f"{size(memory.on_host(on_host))} in each instance"
    in_shared = f"; {size(memory.shared)} of it in /dev/shm" if memory.shared else ""
    yield "  loader", f"{size(memory.loader)}, at {size(memory.batch)} a step{in_shared}"
    yield "  model and Adam", size(memory.model)
    yield "  activations", size(memory.activations) + ("" if on_host else ", on the device")
