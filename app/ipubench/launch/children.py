"""What a child process needs to run ipubench, and to end when its parent does."""

from __future__ import annotations

import os
import signal
import threading
import time
from pathlib import Path

_PARENT = "IPUBENCH_PARENT"


def child_variables(*first: Path) -> dict[str, str]:
    """A child's environment variables: it imports from the folders `first`, then from this copy of ipubench."""
    home = Path(__file__).resolve().parents[2]
    installed = home.name in ("site-packages", "dist-packages")
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders: list[Path | str] = [*first, *([] if installed else [home]), *inherited]
    return {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in folders),
        _PARENT: str(os.getpid()),
    }


def follow_parent() -> None:
    """Make a process that was started with `child_variables` exit when its parent does, even by SIGKILL."""
    if os.environ.pop(_PARENT, None) != str(os.getppid()):
        return
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
