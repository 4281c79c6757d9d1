"""The limits on a process's memory, and the errors that they cause. This does not import torch."""

from __future__ import annotations

import contextlib
import re
import resource
import sys
from pathlib import Path
from typing import Iterator, NamedTuple

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For versions 2 and 1, by the controller's name: the limit, the usage, and how memory.stat's totals begin."""


class Limit(NamedTuple):
    name: str
    bytes: int
    used: int
    peak: int


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    said = isinstance(error, (RuntimeError, OSError)) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return said or isinstance(error, MemoryError) or is_out_of_memory(error.__context__)


def limit_data(most_bytes: int) -> None:
    """Have an allocation beyond this raise an error, where the kernel would swap or kill."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or most_bytes < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, hard))


def process_limits(pid: int | str = "self") -> list[Limit]:
    """Those that `ulimit` has set on this process, with what that process uses of them."""
    sizes, limits = kernel_sizes(f"/proc/{pid}/status"), []
    for name, number, field in (
        ("address space (ulimit -v)", resource.RLIMIT_AS, "VmSize"),
        ("data (ulimit -d)", resource.RLIMIT_DATA, "VmData"),
    ):
        if (most := resource.getrlimit(number)[0]) != resource.RLIM_INFINITY and field in sizes:
            limits.append(Limit(name, most, sizes[field], sizes[field] + sizes["VmPeak"] - sizes["VmSize"]))
    return limits


def fullest_gpu() -> int:
    """A script can train on `cuda:1` while its current device is still 0."""
    cuda = sys.modules["torch"].cuda
    return max(range(cuda.device_count()), key=cuda.max_memory_reserved)


def tightest_limit(is_on_gpu: bool) -> Limit:
    """The one that leaves this process the least."""
    return min(_gpu_limits() if is_on_gpu else _host_limits(), key=lambda limit: limit.bytes - limit.used)


def _gpu_limits() -> Iterator[Limit]:
    cuda, gpu = sys.modules["torch"].cuda, fullest_gpu()
    cuda.empty_cache()
    free, total = cuda.mem_get_info(gpu)
    yield Limit("the GPU's memory", total, total - free, total)
    if hasattr(cuda, "get_per_process_memory_fraction"):  # from torch 2.6
        most = round(cuda.get_per_process_memory_fraction(gpu) * total)
        yield Limit("the script's share of the GPU's memory", most, cuda.memory_reserved(gpu), most)


def _host_limits() -> Iterator[Limit]:
    yield from process_limits()
    host = kernel_sizes("/proc/meminfo")
    total = host.get("MemTotal", 0)
    yield Limit("the machine's memory", total, total - host.get("MemAvailable", 0), total)
    with contextlib.suppress(OSError):
        for controller, path in re.findall(r"^\d+:(|memory):/(.*)", _OWN_CGROUPS.read_text(), re.M):
            yield from _cgroup_limits(controller, Path(path))


def _cgroup_limits(controller: str, group: Path) -> Iterator[Limit]:
    """SLURM limits a group above the process's own, and a container sees its own as the root."""
    *names, prefix = _CGROUP_FILES[controller]
    for folder in (_CGROUPS / controller / each for each in (group, *group.parents)):
        with contextlib.suppress(OSError, ValueError):  # it has no limit
            most, used = (int((folder / name).read_text()) for name in names)
            cached = re.findall(
                rf"^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text(), re.M
            )
            yield Limit("the container's memory", most, used - sum(map(int, cached)), most)


def kernel_sizes(file: str) -> dict[str, int]:
    """The bytes in a file such as /proc/meminfo; empty where there is none."""
    with contextlib.suppress(OSError):
        return {
            name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s*(\d+) kB", Path(file).read_text())
        }
    return {}
