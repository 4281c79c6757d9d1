"""This process's rank among the instances of a job, from its launcher's environment variables.

Launchers nest, and a process inherits the variables of them all. The one that started it is the innermost:
torchrun runs inside an MPI launcher, and either runs inside srun.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Mapping

from ipubench.errors import InputError
from ipubench.launch import slurm
from ipubench.launch.poprun import popdist_variables
from ipubench.launch.variables import listed, read_numbers

_POPRUN = ("POPDIST_NUM_TOTAL_REPLICAS", "POPDIST_NUM_LOCAL_REPLICAS", "POPDIST_REPLICA_INDEX_OFFSET")
# Each launcher's names for the rank, the world size, the local rank and the local world size.
_NAMES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "mpirun": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
}
# Launchers that ipubench cannot join, with their names for the rank and the world size. Several of them also
# set PMIx's or PMI's variables, so those come last.
_UNSUPPORTED = (
    ("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("MVAPICH's mpirun_rsh", "MPIRUN_RANK", "MPIRUN_NPROCS"),
    ("Cray's PALS", "PALS_RANKID", "PMI_SIZE"),
    ("Cray's aprun", "ALPS_APP_PE", "PMI_SIZE"),
    ("IBM's poe", "MP_CHILD", "MP_PROCS"),
    ("Platform MPI", "MPI_RANKID", "MPI_NRANKS"),
    ("a PMIx launcher", "PMIX_RANK", ""),  # it gives the world size only through its library
    ("a PMI launcher that uses PMI_PORT", "PMI_ID", "PMI_SIZE"),
)


@dataclass(frozen=True)
class RankInfo:
    launcher: str | None = None
    """poprun, torchrun, mpirun (Open MPI), mpiexec (MPICH, Intel MPI) or srun; None for a process on its own."""
    index: int = 0
    world_size: int = 1
    local_index: int = 0
    local_world_size: int = 1
    """The instances on this host. Where the launcher does not say, all are taken to share it."""
    replicas: int | None = None
    """PopRun's count of replicas in this instance."""
    ipus_per_replica: int | None = None
    over_mpi: bool = False
    """Whether the instances communicate through Open MPI rather than through torch.distributed's store."""


def find_rank() -> RankInfo:
    return rank_from({**os.environ, **popdist_variables()})


def error_prefix() -> str:
    """Any instance may be the only one to meet an error, so each reports its own and says which it is."""
    try:
        rank = rank_from(os.environ)
    except InputError:
        return ""
    return f"[instance {rank.index}] " if rank.world_size > 1 else ""


def output_is_forwarded() -> bool:
    """Whether a launcher passes this process's output on line by line, even if it looks like a terminal."""
    under_srun = "SLURM_STEP_ID" in os.environ and "SLURM_PTY_PORT" not in os.environ
    return under_srun or "OMPI_COMM_WORLD_SIZE" in os.environ or "MPI_LOCALNRANKS" in os.environ


def rank_from(variables: Mapping[str, str]) -> RankInfo:
    poprun, mpirun = _poprun(variables), _read("mpirun", variables)
    if "TORCHELASTIC_RUN_ID" in variables and not poprun and (torchrun := _read("torchrun", variables)):
        return torchrun
    if poprun or mpirun:
        return _merged([rank for rank in (poprun, mpirun, _read("torchrun", variables)) if rank])
    if "PMI_RANK" in variables and "MPI_LOCALNRANKS" in variables:
        return _unless_torch_variables_differ(_read("mpiexec", variables), variables)
    return _unless_torch_variables_differ(_outermost(variables), variables)


def _merged(ranks: list[RankInfo]) -> RankInfo:
    """PopRun runs on Open MPI, and a script may copy either's rank to RANK. All must give the same rank."""
    first, last = ranks[0], ranks[-1]
    for other in ranks:
        if (other.index, other.world_size) != (first.index, first.world_size):
            raise InputError(
                f"the launchers' variables contradict each other: {_describe(first)}, but {_describe(other)}"
            )
    return replace(
        first,
        local_index=last.local_index,
        local_world_size=last.local_world_size,
        over_mpi=last.launcher != "torchrun",
    )


def _describe(rank: RankInfo) -> str:
    names = _POPRUN if rank.launcher == "poprun" else _NAMES[str(rank.launcher)][:2]
    return f"{', '.join(names)} make this instance {rank.index} of {rank.world_size}"


def _unless_torch_variables_differ(rank: RankInfo | None, variables: Mapping[str, str]) -> RankInfo:
    """Job scripts often copy the launcher's numbers to some of torch's variables, which changes nothing.
    Other numbers there come from a launcher further in, such as DeepSpeed's."""
    if rank:
        own = dict(zip(_NAMES["torchrun"], (rank.index, rank.world_size)))
        if all(variables.get(name) in (None, "", str(value)) for name, value in own.items()):
            # A single task is a process on its own, which is free to start instances and runs.
            return rank if rank.world_size > 1 else RankInfo()
    return _read("torchrun", variables) or RankInfo()


def _outermost(variables: Mapping[str, str]) -> RankInfo | None:
    """srun, or an mpiexec that sets only PMI's variables. Any other launcher of several tasks is refused."""
    for launcher, rank_name, size_name in _UNSUPPORTED:
        if not variables.get(rank_name) or _set_by_srun(rank_name, size_name, variables):
            continue
        if variables.get(size_name) == "1" or (variables.get("RANK") and variables.get("WORLD_SIZE")):
            return None
        # Without a world size, even rank 0 cannot know that it is alone.
        shown = listed({name: variables[name] for name in (rank_name, size_name) if name in variables})
        raise InputError(
            f"this process was started by {launcher} ({shown}), whose tasks ipubench cannot join into one job; "
            "start it with torchrun, mpirun, mpiexec, srun or poprun, or give each task RANK, WORLD_SIZE, "
            f"LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT; for a run on its own, unset {rank_name}"
        )
    if not _set_by_srun("PMI_RANK", "PMI_SIZE", variables) and (mpiexec := _read("mpiexec", variables)):
        return mpiexec
    return _srun(variables)


def _set_by_srun(rank_name: str, size_name: str, variables: Mapping[str, str]) -> bool:
    """srun's MPI plugins repeat its numbers in the variables of PMI, PMIx or PALS."""
    return (
        rank_name in ("PMI_RANK", "PMIX_RANK", "PALS_RANKID")
        and "SLURM_STEP_ID" in variables
        and variables.get(rank_name) == variables.get("SLURM_PROCID")
        and variables.get(size_name) in (None, variables.get("SLURM_STEP_NUM_TASKS"))
        and variables.get("PMIX_NAMESPACE", "slurm").startswith("slurm")
    )


def _srun(variables: Mapping[str, str]) -> RankInfo | None:
    tasks = slurm.step_tasks(variables)
    if tasks == 1:
        return None
    _, size_name, _, local_size_name = _NAMES["srun"]
    local_tasks = slurm.tasks_on_node(variables) or tasks
    return _read("srun", {**variables, size_name: str(tasks), local_size_name: str(local_tasks)})


def _read(launcher: str, variables: Mapping[str, str]) -> RankInfo | None:
    names = _NAMES[launcher]
    given = read_numbers(names[:2], names[2:], variables)
    if not given:
        return None
    index, world_size = given[names[0]], given[names[1]]
    local_world_size = given.get(names[3], world_size)
    local_index = given.get(names[2], index % max(local_world_size, 1))
    if not (index < world_size and local_index < local_world_size <= world_size):
        raise InputError(f"{launcher}'s variables contradict each other: {listed(given)}")
    return RankInfo(launcher, index, world_size, local_index, local_world_size)


def _poprun(variables: Mapping[str, str]) -> RankInfo | None:
    given = read_numbers(_POPRUN, ("POPDIST_NUM_IPUS_PER_REPLICA", "POPDIST_LOCAL_INSTANCE_INDEX"), variables)
    if not given:
        return None
    total, local, offset = (given[name] for name in _POPRUN)
    if not local or total % local or offset % local or offset >= total:
        raise InputError(f"PopRun's variables do not give every instance equal replicas: {listed(given)}")
    index, world_size = offset // local, total // local
    local_index = given.get("POPDIST_LOCAL_INSTANCE_INDEX", index)
    return RankInfo(
        "poprun", index, world_size, local_index, world_size, local, given.get("POPDIST_NUM_IPUS_PER_REPLICA")
    )
