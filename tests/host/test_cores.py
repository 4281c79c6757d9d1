from __future__ import annotations

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipubench.host import cores
from ipubench.host.cores import CoreLimits, core_share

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


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ([range(8 * rank, 8 * rank + 8) for rank in range(8)], [8] * 8),
        ([range(64)] * 8, [8] * 8),
        ([range(32), range(32), range(32, 64)], [16, 16, 32]),
        ([range(6)] * 3, [2] * 3),
        ([range(1)] * 2, [1, 1]),
    ],
    ids=["bound to cores", "unbound", "bound to sockets", "thirds", "oversubscribed"],
)
def test_cores_are_divided_only_among_the_ranks_that_may_use_them(masks, expected):
    ranks = [CoreLimits("host", mask, {}) for mask in masks]
    elsewhere = CoreLimits("another host", range(64), {})
    assert [core_share(rank, [*ranks, elsewhere]) for rank in ranks] == expected


def test_a_quota_is_divided_only_among_the_ranks_in_its_cgroup():
    ranks = [CoreLimits("host", range(64), {pod: 8}) for pod in "aab"]
    assert [core_share(rank, ranks) for rank in ranks] == [4, 4, 8]


@given(st.lists(st.sets(st.integers(0, 15), min_size=1), min_size=1, max_size=6))
def test_no_core_is_handed_out_twice(masks):
    ranks = [CoreLimits("host", sorted(mask), {}) for mask in masks]
    shares = [core_share(rank, ranks) for rank in ranks]
    assert all(1 <= share <= len(mask) for share, mask in zip(shares, masks))
    assert sum(share for share in shares if share > 1) <= len(set().union(*masks))


def test_this_machine():
    assert 1 <= cores.usable_cores() <= os.cpu_count()
