"""`watch` on two hosts, which are network namespaces with folders of their own, under each real launcher."""

import json
import os
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from ipubench.probe.whole_run.status import read_status
from tests.launch.clusters import OFFLINE, on, slurm, two_hosts
from tests.launch.launchers import MPIEXEC, MPIRUN, needs_mpi, needs_mpich
from tests.probe.test_watch import SCRIPTS
from tests.support import IPUBENCH, Processes

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
NETWORK = {**OFFLINE, "GLOO_SOCKET_IFNAME": "wire", "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
FORWARD_SECONDS = float(os.environ.get("FORWARD_SECONDS", 0.01))
WATCH = [*IPUBENCH, "watch", "--warmup-steps=2", "--steps=13", "--output=result.json"]
SAMPLES = 2 * (4 + 4 + 3 + 2 * 19)
"""Each rank has 19 of the 37 rows, in batches of 4, and steps 3 to 15 are measured."""


@pytest.fixture
def hosts():
    with two_hosts() as names:
        yield names


@pytest.fixture
def folders():
    """Each host's working folder and temporary folder, on a path that is short enough for a socket."""
    with tempfile.TemporaryDirectory() as name:
        for path in ("work0", "work1", "tmp0", "tmp1"):
            Path(name, path).mkdir()
            Path(name, path, "best.pt").write_text("mine")
        yield Path(name)
        assert {path.read_text() for path in Path(name).glob("work?/best.pt")} == {"mine"}


def in_own_folders(folders, number):
    """`number` is the host's, or the variable that holds it."""
    return ["sh", "-c", f'cd {folders}/work{number} && TMPDIR={folders}/tmp{number} exec "$@"', "sh"]


def under_torchrun(processes, hosts, folders, script, watches=(WATCH, WATCH), **variables):
    started = []
    for index, (host, watch) in enumerate(zip(hosts, watches)):
        options = "--nnodes=2", f"--node_rank={index}", "--master_addr=192.0.2.1", "--master_port=29500"
        command = [sys.executable, "-m", "torch.distributed.run", *options, SCRIPTS / script]
        command = [*on(host), *in_own_folders(folders, index), *([*watch, "--"] if watch else []), *command]
        started.append(processes.start(command, **NETWORK, **variables))
    return started


def assert_one_result(folders, output, samples=SAMPLES):
    assert output.count("throughput:") == 1 and not (folders / "work1/result.json").exists(), output
    result = json.loads((folders / "work0/result.json").read_text())
    assert (result["samples"], result["plan"]["instances"]) == (samples, 2)
    # Run with FORWARD_SECONDS=0.5 and -s to see how near the planted rate this is.
    print(f"\n{13 * FORWARD_SECONDS / result['seconds'] - 1:+.1%} from the planted rate")
    assert result["seconds"] > 13 * FORWARD_SECONDS
    return result


SCRIPT_NAMES = ["with_ddp.py", pytest.param("with_lightning_nodes.py", marks=[slow, exhaustive])]


@pytest.mark.parametrize("script", ["with_ddp.py", pytest.param("with_lightning_nodes.py", marks=slow)])
def test_torchrun(hosts, folders, script):
    with Processes(folders) as processes:
        started = under_torchrun(processes, hosts, folders, script, FORWARD_SECONDS=str(FORWARD_SECONDS))
        output = "".join(process.communicate(timeout=200)[0] for process in started)
    assert [process.returncode for process in started] == [0, 0], output
    assert assert_one_result(folders, output)["balance"]["communication_fraction"] > 0


@slow
def test_torchrun_whose_c10d_endpoint_is_not_on_the_host_of_rank_0(hosts, folders):
    with Processes(folders) as processes:
        started = []
        for index, host in enumerate(hosts):
            # torchrun gives out the ranks in the order of these addresses.
            options = ["--nnodes=2", f"--local_addr=192.0.2.{index + 1}", f"--rdzv_conf=is_host={index}"]
            options += ["--rdzv_backend=c10d", "--rdzv_endpoint=192.0.2.2:29400"]
            command = [sys.executable, "-m", "torch.distributed.run", *options, SCRIPTS / "with_ddp.py"]
            command = [*on(host), *in_own_folders(folders, index), *WATCH, "--", *command]
            variables = {**NETWORK, "MASTER_ADDR": "192.0.2.2", "FORWARD_SECONDS": str(FORWARD_SECONDS)}
            started.append(processes.start(command, **variables))
        output = "".join(process.communicate(timeout=200)[0] for process in started)
    assert [process.returncode for process in started] == [0, 0], output
    assert_one_result(folders, output)


@slow
@pytest.mark.parametrize("script", SCRIPT_NAMES)
def test_srun(hosts, folders, script):
    with slurm(hosts) as cluster, Processes(folders) as processes:
        srun = [
            *on(hosts[0]),
            "srun",
            "-N2",
            "--ntasks-per-node=1",
            *in_own_folders(folders, "$SLURM_PROCID"),
        ]
        variables = {**NETWORK, **cluster, "FORWARD_SECONDS": str(FORWARD_SECONDS)}
        code, output = processes.run([*srun, *WATCH, "--", sys.executable, SCRIPTS / script], **variables)
    assert code == 0, output
    assert_one_result(folders, output)


def mpiexec(hosts, folders):
    remote_shell = folders / "remote-shell"
    remote_shell.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(on(hosts[1]))} sh -c "$*"\n')
    remote_shell.chmod(0o755)
    options = ["-launcher", "rsh", "-launcher-exec", remote_shell, "-localhost", "192.0.2.1"]
    options += ["-hosts", "192.0.2.1,192.0.2.2", "-n", 2]
    return [*on(hosts[0]), MPIEXEC, *options, *in_own_folders(folders, "$PMI_RANK")]


@slow
@needs_mpich
@pytest.mark.parametrize("script", SCRIPT_NAMES)
def test_mpiexec(hosts, folders, script):
    # As in a job script for a framework that reads torch's variables.
    variables = "RANK=$PMI_RANK NODE_RANK=$PMI_RANK WORLD_SIZE=$PMI_SIZE LOCAL_RANK=0"
    command = ["sh", "-c", f"{variables} MPI4PY_MPIABI=mpich exec {sys.executable} {SCRIPTS / script}"]
    with Processes(folders) as processes:
        code, output = processes.run(
            [*mpiexec(hosts, folders), *WATCH, "--", *command],
            **NETWORK,
            FORWARD_SECONDS=str(FORWARD_SECONDS),
        )
    assert code == 0, output
    assert_one_result(folders, output)


@slow
@needs_mpich
def test_a_task_that_fails_before_the_ranks_meet_ends_the_others(hosts, folders):
    command = ["sh", "-c", f'[ "$PMI_RANK" = 0 ] && exec {sys.executable} {SCRIPTS / "with_ddp.py"}']
    with Processes(folders) as processes:
        code, output = processes.run([*mpiexec(hosts, folders), *WATCH, "--", *command], **NETWORK)
    assert code and "[instance 1] host " in output and "before its first step" in output, output


@slow
@needs_mpi
def test_poptorch_under_poprun_s_variables(sdk, folders):
    command = list(MPIRUN)
    for index in range(2):
        replicas = "NUM_TOTAL_REPLICAS=2", "NUM_LOCAL_REPLICAS=1", f"REPLICA_INDEX_OFFSET={index}"
        command += [*[":"] * index, "-np", "1", "env", *(f"POPDIST_{setting}" for setting in replicas)]
        command += [
            *in_own_folders(folders, index),
            *WATCH,
            "--",
            sys.executable,
            SCRIPTS / "with_poptorch.py",
        ]
    with Processes(folders) as processes:
        code, output = processes.run(command, FORWARD_SECONDS=str(FORWARD_SECONDS))
    assert code == 0, output
    result = assert_one_result(folders, output, 2 * 13 * 12)
    assert (result["backend"], result["environment"]["launcher"]) == ("ipu", "poprun")


@slow
@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("error", "ValueError: a bad sample"),
        pytest.param("set-up", "no data here", marks=exhaustive),
        pytest.param("killed", "after step", marks=exhaustive),
        pytest.param("hang", "hangs: the others wait for it", marks=exhaustive),
    ],
)
def test_a_host_in_trouble_is_named_on_both(hosts, folders, trouble, words):
    watch = [*WATCH, "--timeout=30"] if trouble == "hang" else WATCH
    with Processes(folders) as processes:
        started = under_torchrun(processes, hosts, folders, "uneven.py", (watch, watch), TROUBLE=trouble)
        for process in started:
            output = process.communicate(timeout=200)[0]
            message = output.partition("ipubench: ")[2]
            assert process.returncode == 5 and "rank 1" in message.splitlines()[0] and words in message, (
                output
            )
    assert not list(folders.glob("work?/result.json"))


@slow
@exhaustive
@pytest.mark.parametrize("lost", [0, 1])
def test_a_host_that_dies_is_named_on_the_other(hosts, folders, lost):
    watch = [*WATCH, "--steps=100000"]
    with Processes(folders) as processes:
        started = under_torchrun(processes, hosts, folders, "uneven.py", (watch, watch))
        while not any(read_status(path).steps > 20 for path in folders.glob("tmp1/*/status.*")):
            assert started[1].poll() is None
            time.sleep(0.1)
        started[lost].send_signal(signal.SIGKILL)
        outputs = [process.communicate(timeout=200)[0] for process in started]
    assert started[1 - lost].returncode == 5 and f"(rank {lost}) has died" in outputs[1 - lost], outputs


@slow
@exhaustive
def test_a_host_without_ipubench_is_named(hosts, folders):
    with Processes(folders) as processes:
        watched, bare = under_torchrun(
            processes, hosts, folders, "uneven.py", ([*WATCH, "--timeout=30"], None)
        )
        output = watched.communicate(timeout=200)[0]
        bare.communicate(timeout=200)
    assert watched.returncode == 2 and "the host of rank 1 does not run ipubench" in output, output


@slow
@exhaustive
def test_the_commands_that_start_a_script_several_times_refuse(hosts, folders):
    tune = [*IPUBENCH, "tune"]
    with Processes(folders) as processes:
        for process in under_torchrun(processes, hosts, folders, "uneven.py", (tune, tune)):
            output = process.communicate(timeout=200)[0]
            assert process.returncode == 2 and "only `ipubench watch` can measure it" in output, output
