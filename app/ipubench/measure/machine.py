"""The machine and the code that a run was made on."""

from __future__ import annotations

import contextlib
import platform
import re
import resource
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from ipubench import __version__
from ipubench.host.cores import read_setting, usable_cores
from ipubench.measure.result import Commit, Environment


def environment(device: str | None, threads: int, launcher: str | None) -> Environment:
    loaded = [name for name in ("torch", "numpy", "poptorch") if name in sys.modules]
    versions: dict[str, str] = {
        name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in loaded
    }
    return Environment(
        host=socket.gethostname(),
        cpu=cpu_name(),
        cores=usable_cores(),
        memory_bytes=psutil.virtual_memory().total,
        device=device,
        threads=threads,
        launcher=launcher,
        platform=platform.platform(),
        versions={"ipubench": __version__, "python": platform.python_version(), **versions},
        commit=_commit(),
    )


def cpu_name() -> str:
    """With the family and model, since virtual machines give many processors one name."""
    fields = r"^(model name|cpu family|model|CPU part)\s*: (.+)$"
    found = dict(re.findall(fields, read_setting(Path("/proc/cpuinfo")), re.MULTILINE))
    name = found.pop("model name", platform.machine())
    return f"{name} ({', '.join(f'{key} {value}' for key, value in found.items())})" if found else name


def peak_memory_bytes() -> int:
    """This process's peak, plus what only its workers hold now. Summed RSS would count shared pages often."""
    total = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += worker.memory_full_info().uss
    return total


def core_wait_seconds() -> float:
    """How long this process's threads have been ready to run but had no core; 0 where the system does not say."""
    counts = (read_setting(path).split() for path in Path("/proc/self/task").glob("*/schedstat"))
    return sum(int(words[1]) for words in counts if words) / 1e9


def _commit() -> Commit | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, capture_output=True, check=True, errors="replace").stdout

    try:
        name, time, subject = git("log", "-1", "--no-show-signature", "--format=%H %ct %s").split(" ", 2)
        dirty = bool(git("status", "--porcelain", "--untracked-files=no"))
    except (OSError, subprocess.CalledProcessError):
        return None
    return Commit(hash=name, subject=subject.strip(), time=int(time), dirty=dirty)
