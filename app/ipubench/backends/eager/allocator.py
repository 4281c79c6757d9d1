"""Making glibc keep the memory that a pass frees.

By default it hands every large block back to the kernel, and the next pass then faults each page in again.
"""

from __future__ import annotations

import ctypes
import platform

# Parameters of mallopt(3).
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    if _IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Undo `keep_freed_memory`."""
    if _IS_GLIBC:
        libc = ctypes.CDLL(None)
        # glibc stops adapting its thresholds once one is set; these are the highest that it adapts to.
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
