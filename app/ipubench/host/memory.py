"""How much memory this host has free."""

from __future__ import annotations

import shutil
from pathlib import Path

import psutil

from ipubench.host.cores import cgroups, read_setting

SHARED_MEMORY = Path("/dev/shm")


def free_bytes() -> int:
    """Available memory, or a container's limit where that is lower."""
    limits = (
        read_setting(group / name).strip()
        for group in cgroups("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def free_shared_bytes() -> int | None:
    """Free space in /dev/shm; None on a system that has none."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else None


def size(count: float) -> str:
    """A number of bytes, for people to read."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count / 2**10:,.1f} KiB" if count >= 2**10 else f"{count:,.0f} bytes"
