"""SLURM's srun. Its variables say all that the tasks need to find each other, so no MPI plugin is involved."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from typing import Mapping

import psutil

from ipubench.errors import InputError
from ipubench.launch.network import resolves_to_network
from ipubench.launch.variables import read_numbers

_SPECIAL_STEPS = 0xFFFFFFF0
"""SLURM numbers the batch script, salloc's shell and the like from here."""
_PORTS = range(10_000, 29_000)
"""Below torchrun's default, Kubernetes' node ports and the ports that Linux hands out itself."""
_COMMAND_SECONDS = 30


def step_tasks(variables: Mapping[str, str]) -> int:
    """How many tasks of an srun step run this program: 1 outside a step.

    SLURM_NTASKS alone does not say, since a batch script runs once however many tasks its job may have.
    """
    step = read_numbers([], ["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"], variables)
    if not step or step.get("SLURM_STEP_ID", 0) >= _SPECIAL_STEPS:
        return 1
    if _in_batch_script(variables) or _in_interactive_shell(variables):
        return 1
    name = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in step else "SLURM_NTASKS"
    return read_numbers([], [name], variables).get(name, 1)


def _in_batch_script(variables: Mapping[str, str]) -> bool:
    """A job that was submitted from inside a step inherits that step's variables, so ask its slurmstepd."""
    with contextlib.suppress(KeyError, ValueError, psutil.Error):
        daemon = psutil.Process(psutil.Process(int(variables["SLURM_TASK_PID"])).ppid())
        return re.search(r"slurmstepd: \[\S+\.batch\]", " ".join(daemon.cmdline())) is not None
    return False


def _in_interactive_shell(variables: Mapping[str, str]) -> bool:
    """Under `srun -n 4 --pty bash` only task 0 gets the commands, and runs each in a new process group."""
    has_terminal = "SLURM_PTY_PORT" in variables and variables.get("SLURM_PROCID") == "0"
    return has_terminal and os.getpgrp() != os.getsid(0)


def tasks_on_node(variables: Mapping[str, str]) -> int | None:
    """This node's entry in a list such as `8(x3),4`; None where SLURM does not give one."""
    node = read_numbers([], ["SLURM_NODEID"], variables).get("SLURM_NODEID", 0)
    layout = variables.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


def first_node(node_list: str) -> str:
    """The first name in a list such as `rack[1-2]-gpu[03,07-09],spare`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def first_node_address() -> str:
    """Where the other nodes reach the step's first node, which runs task 0."""
    name = first_node(os.environ.get("SLURM_STEP_NODELIST", ""))
    is_elsewhere = os.environ["SLURM_PROCID"] == "0" and os.environ.get("SLURM_NODEID", "0") != "0"
    if is_elsewhere or not name:
        raise InputError(
            "srun's variables do not show which node runs task 0; set MASTER_ADDR to that node's address"
        )
    if resolves_to_network(name):
        return name
    # A node's name in SLURM need not be a host name.
    address = re.search(r"\bNodeAddr=(\S+)", _run("scontrol", "show", "node", name))
    return address[1] if address else name


def step_port() -> int:
    """A port that every task works out alike, and that differs among steps which start at about one time."""
    if reserved := re.match(r"\d+", os.environ.get("SLURM_STEP_RESV_PORTS", "")):
        return int(reserved[0])
    ids = read_numbers([], ["SLURM_JOB_ID", "SLURM_STEP_ID"], os.environ)
    # The factor is prime, so successive jobs use every port before any repeats.
    return _PORTS[(ids.get("SLURM_JOB_ID", 0) * 211 + ids.get("SLURM_STEP_ID", 0)) % len(_PORTS)]


def cancel_step() -> None:
    """Kill every task of this step, this one included. The job's allocation and its other steps remain."""
    job, step = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")
    if job and step:
        _run("scancel", "--signal=KILL", f"{job}.{step}")


def _run(*command: str) -> str:
    """The output of a SLURM command; empty where there is none, as in most containers."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
