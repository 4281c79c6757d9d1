"""This process's rank among the instances of a job."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Mapping

from ipubench.errors import InputError
from ipubench.launch.poprun import popdist_variables

_POPRUN = ("POPDIST_NUM_TOTAL_REPLICAS", "POPDIST_NUM_LOCAL_REPLICAS", "POPDIST_REPLICA_INDEX_OFFSET")
_MPIRUN = (
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
)
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class RankInfo:
    launcher: str | None = None
    """poprun, mpirun, torchrun, or None for a process on its own."""
    index: int = 0
    world_size: int = 1
    local_index: int = 0
    local_world_size: int = 1
    """Instances on this host. Where the launcher does not say, all are taken to share it."""
    replicas: int | None = None
    """PopRun's count of replicas in this instance."""
    ipus_per_replica: int | None = None
    over_mpi: bool = False


def find_rank() -> RankInfo:
    """Every launcher whose variables are set must tell the same story."""
    variables = {**os.environ, **popdist_variables()}
    mpirun, torchrun = _ranked("mpirun", _MPIRUN, variables), _ranked("torchrun", _TORCHRUN, variables)
    found = [rank for rank in (_poprun(variables), mpirun, torchrun) if rank]
    if not found:
        return RankInfo()
    first, last = found[0], found[-1]
    for other in found:
        if (other.index, other.world_size) != (first.index, first.world_size):
            raise InputError(
                f"the launchers' variables contradict each other: {_say(first)}, but {_say(other)}"
            )
    return replace(
        first, local_index=last.local_index, local_world_size=last.local_world_size, over_mpi=not torchrun
    )


def _say(rank: RankInfo) -> str:
    names = {"poprun": _POPRUN, "mpirun": _MPIRUN[:2], "torchrun": _TORCHRUN[:2]}[str(rank.launcher)]
    return f"{', '.join(names)} make this instance {rank.index} of {rank.world_size}"


def _ranked(launcher: str, names: tuple[str, ...], variables: Mapping[str, str]) -> RankInfo | None:
    found = _numbers(names[:2], names[2:], variables)
    if not found:
        return None
    index, count = found[names[0]], found[names[1]]
    local_world_size = found.get(names[3], count)
    local_index = found.get(names[2], index % max(local_world_size, 1))
    if not (index < count and local_index < local_world_size <= count):
        raise InputError(f"{launcher}'s variables contradict each other: {_listed(found)}")
    return RankInfo(launcher, index, count, local_index, local_world_size)


def _poprun(variables: Mapping[str, str]) -> RankInfo | None:
    found = _numbers(_POPRUN, ("POPDIST_NUM_IPUS_PER_REPLICA", "POPDIST_LOCAL_INSTANCE_INDEX"), variables)
    if not found:
        return None
    total, local, offset = (found[name] for name in _POPRUN)
    if not local or total % local or offset % local or offset >= total:
        raise InputError(f"PopRun's variables do not give every instance equal replicas: {_listed(found)}")
    index, count = offset // local, total // local
    local_index = found.get("POPDIST_LOCAL_INSTANCE_INDEX", index)
    return RankInfo(
        "poprun", index, count, local_index, count, local, found.get("POPDIST_NUM_IPUS_PER_REPLICA")
    )


def _numbers(
    required: tuple[str, ...], optional: tuple[str, ...], variables: Mapping[str, str]
) -> dict[str, int]:
    texts = {name: variables[name] for name in required + optional if variables.get(name)}
    missing = [name for name in required if name not in texts]
    if texts and missing:
        raise InputError(
            f"the launcher's variables are incomplete: {_listed(texts)} without {', '.join(missing)}; "
            "set all of them, or none"
        )
    for name, text in texts.items():
        if not text.isdecimal():
            raise InputError(f"{name} is {text!r}, but should be a whole number, 0 or more")
    return {name: int(text) for name, text in texts.items()}


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())
