"""The record of the machine and the code that a run was made on."""

from __future__ import annotations

import os
import platform
import socket
import sys
from typing import Mapping

import psutil

from ipubench import __version__
from ipubench.host.cores import usable_cores
from ipubench.host.git import GitError, git
from ipubench.host.machine import cpu_name
from ipubench.results.result import Commit, Environment


def environment(
    device: str | None, threads: int, launcher: str | None, versions: Mapping[str, str] | None = None
) -> Environment:
    """`versions` are those of Python and the libraries, by default in this process."""
    if versions is None:
        loaded = [name for name in ("torch", "numpy", "poptorch", "transformers") if name in sys.modules]
        versions = {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in loaded}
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


def _commit() -> Commit | None:
    """The commit that the current folder has checked out; None outside a repository."""
    try:
        name, time, subject = git("log", "-1", "--no-show-signature", "--format=%H %ct %s").split(" ", 2)
        dirty = bool(git("status", "--porcelain", "--untracked-files=no"))
    except GitError:
        return None
    subject = os.fsencode(subject).decode(errors="replace").strip()
    return Commit(hash=name, subject=subject, time=int(time), dirty=dirty)
