"""Launches across two network namespaces. Their host name resolves to loopback, as on Debian."""

import json
import sys

import pytest

from tests.launch.clusters import OFFLINE, on, slurm, two_hosts
from tests.launch.launchers import MPIEXEC, assert_one_job, launch, needs_mpich, train
from tests.support import IPUBENCH, Processes

VARIED = "--train_dataset.varied=true"


@pytest.fixture
def hosts():
    with two_hosts() as names:
        yield names


@pytest.fixture
def losses(cli, tiny):
    """What one instance learns with as much accumulation as the job has instances."""

    def of(instances):
        done = cli("train", "--config", tiny, VARIED, f"--ipu_options.gradient_accumulation={instances}")
        return pytest.approx(done.json["losses"], abs=1e-3)

    return of


@pytest.mark.slow
def test_torchrun(tiny, tmp_path, hosts, losses):
    with Processes(tmp_path) as processes:
        started = []
        for index, host in enumerate(hosts):
            options = "--nnodes=2", f"--node_rank={index}", "--master_addr=192.0.2.1", "--master_port=29500"
            launcher = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "ipubench"]
            started.append(processes.start([*on(host), *launcher, *train(tiny, VARIED)], **OFFLINE))
        outputs = [process.communicate(timeout=200)[0] for process in started]
    assert [process.returncode for process in started] == [0, 0], outputs
    assert [output.count("throughput:") for output in outputs] == [1, 0]
    assert json.loads((tmp_path / "result.json").read_text())["losses"] == losses(2)


@pytest.mark.slow
@needs_mpich
def test_mpiexec(tiny, tmp_path, hosts, losses):
    remote_shell = tmp_path / "remote-shell"
    remote_shell.write_text(f'#!/bin/sh\nshift\nexec {" ".join(on(hosts[1]))} sh -c "$*"\n')
    remote_shell.chmod(0o755)
    options = ["-launcher", "rsh", "-launcher-exec", remote_shell, "-localhost", "192.0.2.1"]
    command = [*on(hosts[0]), MPIEXEC, *options, "-hosts", "192.0.2.1,192.0.2.2", "-n", 2]
    launched = launch(tmp_path, [*command, *IPUBENCH, *train(tiny, VARIED)], OFFLINE)
    assert_one_job(launched, "mpiexec")
    assert launched[2]["losses"] == losses(2)


@pytest.mark.slow
def test_srun_with_unequal_nodes_whose_names_do_not_resolve(tiny, tmp_path, hosts, losses):
    with slurm(hosts) as variables:
        launched = launch(
            tmp_path, [*on(hosts[0]), "srun", "-N2", "-n3", *IPUBENCH, *train(tiny, VARIED)], variables
        )
    assert_one_job(launched, "srun", 3)
    assert launched[2]["losses"] == losses(3)
