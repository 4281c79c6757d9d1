"""This machine's processor, and what this process has used of the machine."""

from __future__ import annotations

import contextlib
import platform
import re
import resource
from pathlib import Path

import psutil

from ipubench.host.cores import read_setting


def cpu_name() -> str:
    """The processor's name, with its family and model, since virtual machines give many processors one name."""
    fields = r"^(model name|cpu family|model|CPU part)\s*: (.+)$"
    details = dict(re.findall(fields, read_setting(Path("/proc/cpuinfo")), re.MULTILINE))
    name = details.pop("model name", platform.machine())
    return f"{name} ({', '.join(f'{key} {value}' for key, value in details.items())})" if details else name


def has_bfloat16() -> bool:
    """Whether the processor has bfloat16 instructions: AVX-512 BF16 or AMX on x86, BF16 on Arm."""
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", read_setting(Path("/proc/cpuinfo"))))


def peak_memory_bytes(pid: int | None = None) -> int:
    """A process's peak RSS, by default this one's, plus the private memory (USS) that its workers hold now.

    Adding up the workers' RSS instead would count each shared page once for every worker.
    """
    total = 0
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if peak := re.search(r"VmHWM:\s*(\d+) kB", read_setting(Path(f"/proc/{process.pid}/status"))):
            total = int(peak[1]) * 1024
        else:  # macOS, which counts in bytes, and gives no peak for another process
            total = process.memory_info().rss if pid else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for worker in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += worker.memory_full_info().uss
    return total


def memory_bytes(pid: int, source: str = "status") -> int:
    """What a process holds now, without mapped files such as a dataset's."""
    size = re.search(r"(Pss_Anon|RssAnon):\s*(\d+) kB", read_setting(Path(f"/proc/{pid}/{source}")))
    return int(size[2]) * 1024 if size else 0


def workers_memory_bytes(pid: int) -> int:
    """A page is divided among the processes that share it, so this grows as forked workers copy pages."""
    with contextlib.suppress(psutil.Error):
        return sum(
            memory_bytes(child.pid, "smaps_rollup") for child in psutil.Process(pid).children(recursive=True)
        )
    return 0


def core_wait_seconds(pid: int) -> float:
    """How long a process's threads have been ready to run but had no core; 0 where the system does not say."""
    counts = (read_setting(path).split() for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(words[1]) for words in counts if words) / 1e9
