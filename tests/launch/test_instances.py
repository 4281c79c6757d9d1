"""Real launches. Leaving a `Processes` block checks that no process is left."""

import contextlib
import importlib.util
import json
import shutil
import socket
import subprocess
import sys
import uuid

import pytest

from tests.support import IPUBENCH, Processes, read_until, workload

needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")), reason="needs Open MPI and mpi4py"
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*words):
    options = "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", *options, "-m", "ipubench", *words]


def poprun(*words, replicas=1, second=()):
    """mpirun, with the variables that PopRun gives each instance."""
    command = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "--mca",
        "btl",
        "self,vader",
    ]
    for index, own in enumerate([(), second]):
        found = {
            "NUM_TOTAL_REPLICAS": 2 * replicas,
            "NUM_LOCAL_REPLICAS": replicas,
            "REPLICA_INDEX_OFFSET": index * replicas,
        }
        variables = [f"POPDIST_{name}={value}" for name, value in found.items()]
        command += [*[":"] * index, "-np", "1", "env", *variables, *IPUBENCH, *words, *own]
    return command


def own_launcher(*words):
    return [*IPUBENCH, *words, "--instances", "2"]


def launch(folder, command, **variables):
    with Processes(folder) as processes:
        code, output = processes.run(command, **LOOPBACK, **variables)
    path = folder / "result.json"
    return code, output, json.loads(path.read_text()) if path.exists() else None


def train(config, *flags):
    return ["train", "--config", config, "--output=result.json", *flags]


def seen(folder, index):
    return [int(word) for word in (folder / f"seen{index}").read_text().split()]


@pytest.mark.parametrize("launcher", [torchrun, own_launcher, pytest.param(poprun, marks=needs_mpi)])
def test_two_instances_learn_what_one_does_with_twice_the_accumulation(cli, tiny, tmp_path, launcher):
    flags = "--train_dataset.varied=true", "--ipu_options.device_iterations=2"
    code, output, result = launch(
        tmp_path, launcher(*train(tiny, *flags, "--ipu_options.gradient_accumulation=2"))
    )
    assert code == 0 and "Warning" not in output, output
    alone = cli("train", "--config", tiny, *flags, "--ipu_options.gradient_accumulation=4").json
    assert result["losses"] == pytest.approx(alone["losses"], abs=1e-3)
    assert output.count("throughput:") == output.count("step 1/") == 1
    assert result["samples"] == alone["samples"] and result["plan"]["instances"] == 2
    assert result["seconds"] == max(one["seconds"] for one in result["instances"])


@needs_mpi
@pytest.mark.parametrize("backend", ["cpu", "ipu"])
def test_the_launchers_replicas_win_and_the_data_is_split_once(tiny, tmp_path, sdk, backend):
    sizes = (
        "--ipu_options.gradient_accumulation=3",
        "--ipu_options.device_iterations=2",
        "--benchmark.steps=2",
    )
    words = train(
        tiny,
        *workload("Numbers", "Linear"),
        *sizes,
        "--benchmark.warmup_steps=0",
        f"--benchmark.backend={backend}",
    )
    slow = {"SLOW_INSTANCE": "1", "FORWARD_SECONDS": "0.05"}
    code, output, result = launch(tmp_path, poprun(*words, replicas=2), SEEN="seen", **slow)
    assert code == 0, output
    assert output.count("The launcher's 2 replicas in each instance override ipu_options.num_replicas 1") == 1
    assert (result["plan"]["samples_per_step"], result["samples"]) == (24, 2 * 48)
    assert sorted(seen(tmp_path, 0)[-48:] + seen(tmp_path, 1)[-48:]) == list(range(96))
    assert result["straggler"] == 1 and "Instance 1" in output


def test_a_stream_is_shared_out(tiny, tmp_path):
    code, output, _ = launch(tmp_path, own_launcher(*train(tiny, *workload("Stream", "Linear"))), SEEN="seen")
    assert code == 0 and "Warning" not in output, output
    assert sorted(seen(tmp_path, 0) + seen(tmp_path, 1)) == list(range(24))


@pytest.mark.parametrize(
    ("launcher", "fault"),
    [(own_launcher, "die"), (own_launcher, "hang"), pytest.param(poprun, "hang", marks=needs_mpi)],
)
def test_a_lost_instance_ends_the_job_and_is_named(tiny, tmp_path, launcher, fault):
    words = train(tiny, *workload("Numbers", "Faulty"), "--benchmark.timeout_seconds=5")
    code, output, result = launch(tmp_path, launcher(*words), FAULT=fault)
    assert code == 5 and "instance 1 " in output and "Traceback" not in output, output
    assert result is None


@needs_mpi
def test_an_instance_with_another_config(tiny, tmp_path):
    code, output, result = launch(tmp_path, poprun(*train(tiny), second=["--optimizer.lr=0.5"]))
    assert code == 2 and "instance 1 has another config: optimizer.lr is 0.5" in output, output
    assert result is None


def test_instances_die_with_their_launcher(tiny, tmp_path):
    with Processes(tmp_path) as processes:
        words = train(
            tiny, "--benchmark.steps=100000000", "--benchmark.mode=loader", "--trainer.log_every_n_step=1000"
        )
        with processes.start(own_launcher(*words), **LOOPBACK) as process:
            read_until(process, "step 1000/")
            assert len(processes.alive()) >= 3
            process.kill()


@pytest.fixture
def hosts():
    """Two network namespaces joined by veth."""
    names = [f"ipubench-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            pair = f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}"
            subprocess.run(pair.split(), check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("may not make network namespaces here")
        for number, name in enumerate(names, 1):
            for setting in (
                f"address add 192.0.2.{number}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                subprocess.run(["ip", "-n", name, *setting.split()], check=True)
        yield names


def test_two_hosts(cli, tiny, tmp_path, hosts):
    words = train(tiny, "--train_dataset.varied=true")
    # These hosts have no name server, so a look-up would only wait.
    offline = {"GLOO_SOCKET_IFNAME": "wire", "RES_OPTIONS": "attempts:0"}
    with Processes(tmp_path) as processes:
        started = []
        for index, name in enumerate(hosts):
            options = "--nnodes=2", f"--node_rank={index}", "--master_addr=192.0.2.1", "--master_port=29500"
            launcher = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "ipubench"]
            started.append(processes.start(["ip", "netns", "exec", name, *launcher, *words], **offline))
        outputs = [process.communicate(timeout=200)[0] for process in started]
    assert [process.returncode for process in started] == [0, 0], outputs
    assert [output.count("throughput:") for output in outputs] == [1, 0]
    alone = cli(
        "train", "--config", tiny, "--train_dataset.varied=true", "--ipu_options.gradient_accumulation=2"
    )
    assert json.loads((tmp_path / "result.json").read_text())["losses"] == pytest.approx(
        alone.json["losses"], abs=1e-3
    )
