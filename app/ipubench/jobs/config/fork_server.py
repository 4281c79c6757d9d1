"""Import torch once, then fork a fresh process for each trial: `fork_server.py DESCRIPTOR MODULE...`.

One server starts both sides of a comparison. They then share its address layout and hash seed, so these cannot
favour a side. The server runs no tensor operation and no code of the user's, because OpenMP's threads and CUDA
do not survive a fork. Messages are JSON, on the multiprocessing connection with that descriptor:

    in   {"folder", "variables", "imports", "log"}, then the trial's descriptor    out  the new process's id
    in   {"poll": ID}                                                              out  its exit code, or null
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import runpy
import signal
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

_TRIAL = "ipubench.trial"


def _preload(modules: list[str]) -> None:
    import torch

    # The first use of an optimizer imports much more of torch.
    torch.optim.Adam([torch.empty(1)])
    for name in modules:
        importlib.import_module(name)


def _serve(connection: Connection) -> tuple[dict[str, Any], int] | None:
    """Returns the request and the descriptor in each forked process, and None once the client has gone."""
    running: set[int] = set()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = json.loads(connection.recv_bytes())
            if "poll" in request:
                ended, status = os.waitpid(request["poll"], os.WNOHANG)
                running.discard(ended)
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                connection.send_bytes(json.dumps(code if ended else None).encode())
                continue
            descriptor = recv_handle(connection)
            pid = os.fork()
            if not pid:
                return request, descriptor
            os.close(descriptor)
            os.setpgid(pid, pid)
            running.add(pid)
            connection.send_bytes(json.dumps(pid).encode())
    for pid in running:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    return None


def _become_trial(request: dict[str, Any], descriptor: int) -> None:
    """Do what `python -m ipubench.trial DESCRIPTOR` would, and run just that where a fork would differ."""
    os.setpgrp()
    os.chdir(request["folder"])
    os.environ.update(request["variables"], IPUBENCH_PARENT=str(os.getppid()))
    with open(request["log"], "ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    first = [os.getcwd(), *request["imports"]]
    sys.path[:0] = first
    # torch has no public way to ask whether CUDA was touched before the fork.
    lost_cuda = getattr(sys.modules["torch"].cuda, "_is_in_bad_fork", lambda: False)()
    if lost_cuda or not _keeps_preloaded_modules(first, _import_hook()):
        os.set_inheritable(descriptor, True)
        os.execv(sys.executable, [sys.executable, "-m", _TRIAL, str(descriptor)])
    sys.argv[1:] = [str(descriptor)]
    runpy.run_module(_TRIAL, run_name="__main__", alter_sys=True)


def _keeps_preloaded_modules(first: list[str], hook: Any) -> bool:
    """Install the import hook. Returns False if this side has its own version of a module that is loaded."""
    loaded = {
        name: file
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str) and os.path.isabs(file)
    }
    packages = {name: file for name, file in loaded.items() if "." not in name and name[:2] != "__"}
    packages.pop("sitecustomize", None)
    for name, file in packages.items():
        spec = PathFinder.find_spec(name, first)
        if spec and spec.origin and not os.path.samefile(spec.origin, file):
            return False
    if hook.VARIABLE in os.environ:
        finder = hook.install()
        if any(finder.redirect(file) != file for file in packages.values()):
            return False
        finder.log(file for name, file in loaded.items() if name[:2] != "__")
    return True


def _import_hook() -> Any:
    spec = PathFinder.find_spec("import_hook", [os.path.join(os.path.dirname(__file__), "../../probe")])
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    _preload(sys.argv[2:])
    with Connection(int(sys.argv[1])) as control:
        forked = _serve(control)
    if forked:
        _become_trial(*forked)
