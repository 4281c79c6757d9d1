from __future__ import annotations

import os

import pytest

from ipubench.host import cores

V1 = "3:cpuset:/\n2:cpu,cpuacct:{}\n0::/\n"
V2 = "0::{}\n"


def v1(quota, group="."):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lay out /proc/self and a cgroup mount for a machine with 64 visible cores."""
    monkeypatch.setattr(cores, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)

    def lay_out(version, group, files, root="/"):
        kind = "cgroup" if version == V1 else "cgroup2"
        (tmp_path / "cgroup").write_text(version.format(group))
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 20 0:26 {root} {tmp_path}/fs rw shared:4 - {kind} cgroup rw,cpu\n"
        )
        for name, text in files.items():
            path = tmp_path / "fs" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    return lay_out


@pytest.mark.parametrize(
    ("version", "group", "files", "root", "expected"),
    [
        (V2, "/", {"cpu.max": "200000 100000\n"}, "/", 2),
        (V2, "/", {"cpu.max": "max 100000\n"}, "/", 64),
        (V2, "/", {"cpu.max": "50000 100000\n"}, "/", 1),
        (V2, "/", {"cpu.max": "9900000 100000\n"}, "/", 64),
        (V2, "/pod/job", {"pod/job/cpu.max": "350000 100000\n"}, "/", 3),
        (V2, "/pod/job", {"pod/cpu.max": "200000 100000\n", "pod/job/cpu.max": "800000 100000\n"}, "/", 2),
        (V2, "/pod/job", {"other/cpu.max": "200000 100000\n"}, "/", 64),
        (V1, "/", v1(-1), "/", 64),
        (V1, "/pod/job", {**v1(400000, "pod"), **v1(-1, "pod/job")}, "/", 4),
        (V1, "/docker/abc", v1(200000), "/docker/abc", 2),
        (V1, "/docker/abc/job", {**v1(800000), **v1(300000, "job")}, "/docker/abc", 3),
    ],
)
def test_the_tightest_quota_wins(machine, version, group, files, root, expected):
    machine(version, group, files, root)
    assert cores.usable_cores() == expected


def test_local_ranks_share_the_quota(machine):
    machine(V2, "/", {"cpu.max": "200000 100000\n"})
    assert [cores.cores_per_rank(ranks) for ranks in (1, 2, 3)] == [2, 1, 1]


def test_without_cgroups_the_affinity_counts(machine):
    assert cores.usable_cores() == 64
    assert cores.cores_per_rank(4) == 16


def test_this_machine():
    assert 1 <= cores.usable_cores() <= os.cpu_count()
