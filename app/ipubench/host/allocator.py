"""Making glibc keep the memory that a training step frees.

By default it returns every large block to the kernel, and the next step then takes a page fault on each page.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import platform
import resource
from pathlib import Path
from typing import Iterator

from ipubench.host.cores import read_setting
from ipubench.host.memory import free_bytes

# Parameters of mallopt(3).
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Has no effect with another C library."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    _use_huge_pages(libc)
    try:
        yield
    finally:
        # Once a parameter has been set, glibc never adapts its thresholds again. These are the highest values
        # that it would have adapted to, which is as close to its default as one can get.
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


def _use_huge_pages(libc: ctypes.CDLL) -> None:
    """Extend the heap by addresses that Linux will back with huge pages, which saves address translations.

    They take no memory until they are used. But where addresses count against a limit, the heap is left alone.
    """
    limits = {resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    if (
        limits != {resource.RLIM_INFINITY}
        or read_setting(Path("/proc/sys/vm/overcommit_memory")).strip() == "2"
    ):
        return
    size = free_bytes() // 2
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(
            ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
        )
        libc.free(ctypes.c_void_p(start))
