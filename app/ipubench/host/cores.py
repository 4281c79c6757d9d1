"""How many cores this process may really use.

A container often sees every core of its host while a CPU quota lets it use only a few. Threads and
workers counted from the visible cores then spend their time throttled.
"""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath
from typing import Iterator

_PROC = Path("/proc/self")


def usable_cores() -> int:
    """The cores in the affinity mask, or the tightest cgroup CPU quota (rounded down) if that is lower."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([visible, *_quotas()]))


def cores_per_rank(local_ranks: int) -> int:
    """One rank's share when `local_ranks` ranks run on this machine; at least 1."""
    return max(1, usable_cores() // local_ranks)


def _quotas() -> Iterator[int]:
    for group in cgroups("cpu"):
        words = (read_setting(group / "cpu.max") or read_setting(group / "cpu.cfs_quota_us")).split()
        words += read_setting(group / "cpu.cfs_period_us").split()
        # No limit reads "max" in version 2 and "-1" in version 1.
        if len(words) >= 2 and words[0].isdigit():
            yield int(words[0]) // int(words[1])


def cgroups(controller: str) -> Iterator[Path]:
    """The directories of this process's cgroups for one controller, and of all their visible ancestors."""
    member_of = {}
    for line in read_setting(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            member_of["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            member_of["cgroup"] = PurePosixPath(path)
    for line in read_setting(_PROC / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.split()[0]
        if kind in member_of:
            # A container's mount starts at its own group, which need not be the root of the hierarchy.
            root, mount_point = mount.split()[3:5]
            yield Path(mount_point)
            for group in (member_of[kind], *member_of[kind].parents):
                if PurePosixPath(root) in group.parents:
                    yield mount_point / Path(group.relative_to(root))


def read_setting(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
