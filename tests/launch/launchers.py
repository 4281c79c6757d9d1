"""Commands that start two instances under each real launcher."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

from tests.launch.clusters import free_port
from tests.support import IPUBENCH, Processes


def _find(names, marks):
    """Both MPIs may be installed, and either may own the plain names."""
    for path in filter(None, map(shutil.which, names)):
        version = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if any(mark in version for mark in marks):
            return path
    return None


_OPEN_MPI = _find(["mpirun.openmpi", "mpirun"], ["Open MPI", "OpenRTE"])
MPIRUN = [
    _OPEN_MPI,
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "btl",
    "self,vader",
]
MPIEXEC = _find(["mpiexec.hydra", "mpiexec"], ["HYDRA", "Intel"])
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}

needs_mpi = pytest.mark.skipif(
    not (_OPEN_MPI and importlib.util.find_spec("mpi4py")), reason="needs Open MPI and mpi4py"
)
needs_mpich = pytest.mark.skipif(not MPIEXEC, reason="needs the mpiexec of MPICH or Intel MPI")


def torchrun(*words):
    options = "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", *options, "-m", "ipubench", *words]


def poprun(*words, replicas=1, second=()):
    """mpirun, with the variables that PopRun gives each instance."""
    command = list(MPIRUN)
    for index, own in enumerate([(), second]):
        found = {
            "NUM_TOTAL_REPLICAS": 2 * replicas,
            "NUM_LOCAL_REPLICAS": replicas,
            "REPLICA_INDEX_OFFSET": index * replicas,
        }
        variables = [f"POPDIST_{name}={value}" for name, value in found.items()]
        command += [*[":"] * index, "-np", "1", "env", *variables, *IPUBENCH, *words, *own]
    return command


def mpiexec(*words):
    return [MPIEXEC, "-n", "2", *IPUBENCH, *words]


def own_launcher(*words):
    return [*IPUBENCH, *words, "--instances", "2"]


def train(config, *flags):
    return ["train", "--config", config, "--output=result.json", *flags]


def launch(folder, command, network=LOOPBACK, **variables):
    """The exit code, the output, and result.json if it was written."""
    with Processes(folder) as processes:
        code, output = processes.run(command, **network, **variables)
    path = folder / "result.json"
    return code, output, json.loads(path.read_text()) if path.exists() else None


def assert_one_job(launched, launcher, instances=2):
    code, output, result = launched
    assert code == 0 and output.count("throughput:") == 1, output
    assert (result["environment"]["launcher"], result["plan"]["instances"]) == (launcher, instances)
