"""Real clusters for tests: hosts made of network namespaces, and SLURM on them or on loopback."""

import contextlib
import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support import Processes

# These hosts have no name server, so a look-up would only wait.
OFFLINE = {"RES_OPTIONS": "attempts:0"}
_SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on(host):
    """The words that run a command on one of `two_hosts`; None stands for this machine."""
    # `ip netns exec` would hide the cgroup mounts, which slurmd needs.
    return ["nsenter", f"--net=/run/netns/{host}"] if host else []


@contextlib.contextmanager
def two_hosts():
    """The names of two network namespaces that are joined by veth, as 192.0.2.1 and 192.0.2.2."""
    names = [f"ipubench-{uuid.uuid4().hex[:8]}-{number}" for number in (1, 2)]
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


@contextlib.contextmanager
def slurm(hosts=(None,)):
    """Runs SLURM with a node on each host and its controller on the first. Yields its clients' variables."""
    programs = {
        name: shutil.which(name, path=_SEARCH_PATH) for name in ("munged", "slurmctld", "slurmd", "srun")
    }
    if not all(programs.values()) or os.getuid():
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    # Not pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm") as name, Processes(name) as processes:
        folder = Path(name)
        variables = {"SLURM_CONF": str(_configure(folder, hosts)), **OFFLINE}
        munge = [
            f"--{option}={folder / option}" for option in ("socket", "key-file", "pid-file", "seed-file")
        ]
        commands = [
            [programs["munged"], "--foreground", "--force", *munge],
            [*on(hosts[0]), programs["slurmctld"], "-D"],
            *([*on(host), programs["slurmd"], "-D", "-N", node] for host, node in zip(hosts, _nodes(hosts))),
        ]

        def output_of(*command):
            return processes.run([*on(hosts[0]), *command], **variables)[1].split()

        with contextlib.ExitStack() as stack:
            for command in commands:
                daemon = processes.start(["sh", "-c", 'exec "$@" >>log 2>&1', "sh", *command], **variables)
                stack.callback(daemon.communicate, timeout=60)
                stack.callback(daemon.terminate)
                _wait_for((folder / "socket").exists, folder)
            _wait_for(lambda: output_of("sinfo", "-Nho", "%t") == ["idle"] * len(hosts), folder)
            try:
                yield variables
            finally:
                output_of("scancel", "--user", getpass.getuser())
                _wait_for(lambda: not output_of("squeue", "-h"), folder)


def _host_name():
    return socket.gethostname().partition(".")[0]


def _nodes(hosts):
    """A single node has this machine's name, by which MPI launchers see that it is the local one."""
    return [f"node{number:02}" if host else _host_name() for number, host in enumerate(hosts, 1)]


def _configure(folder, hosts):
    key = folder / "key-file"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
    addresses = [f"192.0.2.{number}" if host else "127.0.0.1" for number, host in enumerate(hosts, 1)]
    settings = [
        "ClusterName=test",
        f"SlurmctldHost={_host_name()}({addresses[0]})",
        f"SlurmctldPort={free_port()}",
        *([] if hosts[0] else ["CommunicationParameters=NoCtldInAddrAny,NoInAddrAny"]),
        f"AuthInfo=socket={folder}/socket",
        f"StateSaveLocation={folder}",
        f"SlurmdSpoolDir={folder}/%n",
        f"SlurmctldPidFile={folder}/controller.pid",
        f"SlurmdPidFile={folder}/%n.pid",
        "MpiDefault=none",
        "ProctrackType=proctrack/linuxproc",
        "TaskPlugin=task/affinity",
        "SelectType=select/cons_tres",
        "SelectTypeParameters=CR_CPU",
        "SchedulerParameters=batch_sched_delay=0",
        "SlurmdParameters=config_overrides",
        "MessageTimeout=60",
        *(
            f"NodeName={node} NodeAddr={address} Port={free_port()} CPUs={max(psutil.cpu_count(), 2)}"
            for node, address in zip(_nodes(hosts), addresses)
        ),
        "PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE",
    ]
    path = folder / "slurm.conf"
    path.write_text("\n".join([*settings, ""]))
    return path


def _wait_for(condition, folder):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, (folder / "log").read_text()
        time.sleep(0.2)
