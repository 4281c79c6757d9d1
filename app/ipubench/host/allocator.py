"""Making glibc keep the memory that a training step frees.

By default it returns every large block to the kernel, and the next step then takes a page fault on each page.
"""

from __future__ import annotations

import contextlib
import ctypes
import platform
from typing import Iterator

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
    try:
        yield
    finally:
        # Once a parameter has been set, glibc never adapts its thresholds again. These are the highest values
        # that it would have adapted to, which is as close to its default as one can get.
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
