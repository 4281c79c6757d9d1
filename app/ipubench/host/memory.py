"""Whether this host has the memory that a run needs."""

from __future__ import annotations

import shutil
from pathlib import Path

import psutil

from ipubench.host.cores import cgroups, read_setting
from ipubench.planning.plan import Memory

_SHARED = Path("/dev/shm")
_STEP_KEYS = "ipu_options.gradient_accumulation, train_iterator.batch_size or train_iterator.num_workers"


def host_bytes(memory: Memory, backend: str | None) -> int:
    """One instance's need. An accelerator holds the activations itself."""
    return memory.loader + memory.model + (memory.activations if backend == "cpu" else 0)


def shortfall(memory: Memory, backend: str | None, local_instances: int) -> str | None:
    """What does not fit, if anything, with the keys to lower."""
    needed, free = host_bytes(memory, backend) * local_instances, free_bytes()
    if needed > free:
        keys = _STEP_KEYS if 2 * memory.loader * local_instances > needed else "train_iterator.batch_size"
        return f"this run needs {_exact(needed)} of memory, but {_exact(free)} are free; lower {keys}"
    needed = memory.shared * local_instances
    if needed and _SHARED.is_dir() and needed > (free := shutil.disk_usage(_SHARED).free):
        return (
            f"this loader needs {_exact(needed)} of shared memory, but {_exact(free)} are free in {_SHARED}; "
            f"enlarge it (docker run --shm-size), set benchmark.loader to native, or lower {_STEP_KEYS}"
        )
    return None


def free_bytes() -> int:
    """Available memory, or a container's limit where that is lower."""
    limits = (
        read_setting(group / name).strip()
        for group in cgroups("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count / 2**10:,.1f} KiB"


def _exact(count: int) -> str:
    return f"{count:,} bytes ({size(count)})"
