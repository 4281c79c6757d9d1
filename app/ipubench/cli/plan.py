"""Show a config's derived numbers and the memory that it needs, without running it."""

from __future__ import annotations

import argparse
from dataclasses import asdict, replace
from typing import Any, Iterator, List, Optional

from ipubench.backends.registry import all_backends
from ipubench.cli import arguments as shared
from ipubench.cli import outputs
from ipubench.config import config_files
from ipubench.errors import Exit
from ipubench.host.memory import free_bytes, size
from ipubench.jobs.config.preflight import Preflight, preflight, under_launcher
from ipubench.launch.rank import find_rank
from ipubench.planning.memory import Memory, largest_batch
from ipubench.planning.plan import Plan
from ipubench.report.terminal import columns, note_lines
from ipubench.results.formatting import counted, model_size
from ipubench.results.records import Record
from ipubench.workloads import load_config
from ipubench.workloads.registry import select


class _PlanRecord(Record, extra="allow"):
    kind: str = "plan"
    parameters: Optional[int]
    trainable_parameters: Optional[int] = None
    flops_per_sample: Optional[int]
    memory_bytes: Memory
    largest_batch_size: Optional[int] = None
    notes: List[str]
    no_effect: List[str]
    config: Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    outputs.add_flag(parser)
    shared.add_instances(parser, "plan for N instances on this host")
    parser.add_argument(
        "--memory-limit",
        type=shared.byte_count,
        metavar="SIZE",
        help="give the largest batch for this much memory, such as 16GiB (default: what is free on this host)",
    )


def execute(arguments: argparse.Namespace) -> int:
    rank = find_rank()
    if arguments.instances > 1:
        rank = replace(
            rank, launcher="poprun", world_size=arguments.instances, local_world_size=arguments.instances
        )
    config, notes = under_launcher(load_config(arguments.config, arguments.overrides), rank)
    outputs.check(config_files(arguments.config), arguments.output)
    run = preflight(config, select(config), rank, only_plans=True)
    notes += run.notes
    plan = run.plan_for(rank.world_size, run.workload.data.length(rank.world_size))
    if run.shortfall:
        notes.append(f"It would not fit on this machine: {run.shortfall}.")
    backend = run.backend
    for other in all_backends() if backend else ():
        notes += other.plan_notes(
            run.model_info,
            config.ipu_options,
            config.trainer.dtype,
            config.optimizer_in_use,
            other is backend,
        )
    largest, largest_rows = _largest_batch(run, arguments.memory_limit, rank.local_world_size)
    record = _PlanRecord(
        **asdict(plan),
        parameters=run.model_info.parameters,
        trainable_parameters=run.model_info.trainable_parameters if config.benchmark.trains else None,
        flops_per_sample=run.model_info.flops_per_sample,
        memory_bytes=run.memory,
        largest_batch_size=largest,
        notes=notes,
        no_effect=run.no_effect,
        config=config.to_dict(),
    )
    if rank.index == 0:
        title = f"plan for {f'the {backend.name} backend and ' if backend else ''}the {run.loader} loader"
        summary = [title, *columns([*_rows(run, plan), *largest_rows]), *note_lines(notes, run.no_effect)]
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
        epoch = counted(plan.steps_per_epoch or 0, "step")
        yield "dataset length", f"{counted(plan.dataset_length, 'sample')}, {epoch} an epoch"
    yield "steps", f"{plan.warmup_steps:,} to warm up, {plan.steps:,} measured"
    if backend:
        trainable = model.trainable_parameters if config.benchmark.trains else None
        yield "model", model_size(model.parameters, model.flops_per_sample, trainable)
        yield from backend.plan_rows(options, plan.instances)
    yield "host memory", f"at least {size(memory.on_host(on_host))} in each instance"
    in_shared = f"; {size(memory.shared)} of it in /dev/shm" if memory.shared else ""
    per_step = f", at {size(memory.batch)} a step{in_shared}" if memory.batch else ""
    yield "  loader", _size(memory.loader) + per_step
    if backend:
        where = "" if on_host else ", on the device"
        yield "  model and optimizer" if config.benchmark.trains else "  model", _size(memory.model) + where
        yield "  activations", _size(memory.activations) + where
    yield (
        "  not counted",
        "Python, torch and other libraries, which take hundreds of MiB, and temporary tensors",
    )


def _largest_batch(
    run: Preflight, limit: int | None, instances: int
) -> tuple[int | None, list[tuple[str, str]]]:
    """With its row. Only the compiler knows what fits on an IPU."""
    if not (run.backend and run.backend.runs_eagerly):
        return None, []
    if not (on_host := run.backend.computes_on_host) and not limit:
        return None, [("largest batch", "unknown; give the device's memory, as in --memory-limit 80GiB")]
    limit, batch_size = limit or free_bytes(), run.config.train_iterator.batch_size
    largest = largest_batch(run.memory, batch_size, limit // instances if on_host else limit, on_host)
    text = (
        "unknown"
        if largest is None
        else f"about {largest:,} in {size(limit)}, as train_iterator.batch_size; untried"
    )
    return largest, [("largest batch", text)]


def _size(count: int | None) -> str:
    return "unknown" if count is None else size(count)
