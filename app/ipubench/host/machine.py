"""This machine's processor, and what this process has used of the machine."""

from __future__ import annotations

import contextlib
import platform
import re
import resource
import sys
from pathlib import Path

import psutil

from ipubench.host.cores import read_setting


def cpu_name() -> str:
    """The processor's name, with its family and model, since virtual machines give many processors one name."""
    fields = r"^(model name|cpu family|model|CPU part)\s*: (.+)$"
    found = dict(re.findall(fields, read_setting(Path("/proc/cpuinfo")), re.MULTILINE))
    name = found.pop("model name", platform.machine())
    return f"{name} ({', '.join(f'{key} {value}' for key, value in found.items())})" if found else name


def has_bfloat16() -> bool:
    """Whether the processor has bfloat16 instructions: AVX-512 BF16 or AMX on x86, BF16 on Arm."""
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", read_setting(Path("/proc/cpuinfo"))))


def peak_memory_bytes() -> int:
    """This process's peak RSS, plus the private memory (USS) that its workers hold now.

    Adding up the workers' RSS instead would count each shared page once for every worker.
    """
    total = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += worker.memory_full_info().uss
    return total


def core_wait_seconds() -> float:
    """How long this process's threads have been ready to run but had no core; 0 where the system does not say."""
    counts = (read_setting(path).split() for path in Path("/proc/self/task").glob("*/schedstat"))
    return sum(int(words[1]) for words in counts if words) / 1e9
