"""Check a config against the Poplar SDK's rules up front. The SDK reports most of them only while compiling."""

from __future__ import annotations

from typing import Iterator

from ipubench.config.run_keys import IpuOptions
from ipubench.launch.rank import RankInfo

MAX_IPUS_PER_INSTANCE = 64


def ipus_per_replica(options: IpuOptions) -> int:
    return 1 + max((ipu for _, ipu in options.pipeline), default=0)


def stage_count(options: IpuOptions) -> int:
    ipu_order = _ipu_order(options)
    return 1 + sum(before != after for before, after in zip(ipu_order, ipu_order[1:]))


def is_pipelined(options: IpuOptions, trains: bool) -> bool:
    """An inference pipeline is filled by device iterations. With too few, the stages run one after another."""
    return trains or options.device_iterations >= stage_count(options)


def _ipu_order(options: IpuOptions) -> list[int]:
    return [0, *(ipu for _, ipu in options.pipeline)]


def broken_rules(options: IpuOptions, trains: bool, rank: RankInfo) -> Iterator[str]:
    """A sentence on each rule that the config or the launch breaks."""
    ipus = ipus_per_replica(options)
    ipu_order, stages = _ipu_order(options), stage_count(options)
    if trains and options.gradient_accumulation < 2 * stages - 1:
        yield (
            f"ipu_options.gradient_accumulation is {options.gradient_accumulation}, but a pipeline of {stages} "
            f"stages needs at least {2 * stages - 1}"
        )
    if len(set(ipu_order)) < ipus:
        yield f"ipu_options.pipeline uses IPUs {sorted(set(ipu_order))}; number them from 0 without gaps"
    if options.num_io_tiles and options.num_io_tiles not in range(32, 193, 2):
        yield f"ipu_options.num_io_tiles is {options.num_io_tiles}, but should be 0, or even and from 32 to 192"
    if 1 < len(options.available_memory_proportion) < ipus:
        yield (
            f"ipu_options.available_memory_proportion has {len(options.available_memory_proportion)} values, "
            f"but the pipeline has {ipus} IPUs; give one value, or one for each"
        )
    if options.compile_only and options.use_ipu_model:
        yield "ipu_options.compile_only and ipu_options.use_ipu_model cannot both be true"
    if ipus * options.num_replicas > MAX_IPUS_PER_INSTANCE:
        yield (
            f"ipu_options.num_replicas is {options.num_replicas}, which takes {ipus * options.num_replicas} "
            f"IPUs, but one instance holds {MAX_IPUS_PER_INSTANCE} at most; start more instances with poprun"
        )
    if rank.world_size > 1 and rank.launcher != "poprun":
        yield (
            f"instances on IPUs must be started by poprun, not by {rank.launcher}, because only poprun "
            "sets up the gradient all-reduce between them"
        )
    # The SDK rounds a replica's IPUs up to a power of two.
    if rank.ipus_per_replica not in (None, ipus, 1 << (ipus - 1).bit_length()):
        yield (
            f"poprun was given --ipus-per-replica {rank.ipus_per_replica}, but ipu_options.pipeline "
            f"needs {ipus}"
        )
