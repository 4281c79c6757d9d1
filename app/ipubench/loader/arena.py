"""Shared memory for process workers: one nameless file, of which each buffer is a region.

Having no name, it vanishes with its last user however that ends, and the size of /dev/shm does not
limit it. Workers append regions; the consumer owns them from then on, and punches a hole where it has
no more use for one. An offset is never used twice, so a worker's stale mapping harms nothing.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import sys
import tempfile
import weakref
from multiprocessing.connection import Connection
from typing import NamedTuple

from ipubench.loader.buffers import Span, when_dropped

# Python's own mmap holds a file descriptor per mapping, and kept batches would use them all up.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_MAP_POPULATE = 0x8000 if sys.platform == "linux" else 0
_PUNCH_HOLE_KEEP_SIZE = 3


class Region(NamedTuple):
    offset: int
    size: int


class Arena:
    """The consumer's side."""

    def __init__(self) -> None:
        # A Connection is the wrapper that every start method can hand to a child.
        self.file = Connection(_nameless_file())
        self._owned: weakref.WeakValueDictionary[int, Span] = weakref.WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._owned)

    def adopt(self, region: Region) -> Span:
        span = self._owned[region.offset] = _map(self.file.fileno(), region, 0)
        when_dropped(span, _unmap, span.address, span.size, os.getpid())
        return span

    def sweep(self) -> None:
        """Free the regions that were never adopted. No worker may be running."""
        if sys.platform == "linux":
            fd, start = self.file.fileno(), 0
            kept = sorted((offset, span.size) for offset, span in self._owned.items())
            for offset, size in [*kept, (os.fstat(fd).st_size, 0)]:
                if offset > start:
                    gap = ctypes.c_int64(start), ctypes.c_int64(offset - start)
                    _libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, *gap)
                start = offset + size


def append_region(fd: int, size: int) -> Region:
    """Reserve the memory now, so that a shortage is an exception here and not a bus error later."""
    size += -size % mmap.ALLOCATIONGRANULARITY
    try:
        # The kernel releases this kind of lock when its holder is killed.
        fcntl.lockf(fd, fcntl.LOCK_EX)
        try:
            offset = os.fstat(fd).st_size
            os.ftruncate(fd, offset + size)
        finally:
            fcntl.lockf(fd, fcntl.LOCK_UN)
        if sys.platform == "linux":
            os.posix_fallocate(fd, offset, size)
        else:
            for page in range(offset, offset + size, mmap.PAGESIZE):
                os.pwrite(fd, b"\0", page)
    except OSError as error:
        raise OSError(
            error.errno,
            f"a batch needs {size:,} more bytes of shared memory ({error.strerror}); "
            "lower batch_size, num_workers or prefetch_factor, or use worker_mode='thread'",
        ) from None
    return Region(offset, size)


def map_for_writing(fd: int, region: Region) -> Span:
    span = _map(fd, region, _MAP_POPULATE)
    when_dropped(span, _unmap, span.address, span.size, None)
    return span


def _map(fd: int, region: Region, flags: int) -> Span:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc.mmap(None, region.size, access, mmap.MAP_SHARED | flags, fd, region.offset)
    if address == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {region.size:,} bytes of shared memory: {os.strerror(code)}")
    return Span(address, region.size)


def _unmap(address: int, size: int, owner_pid: int | None) -> None:
    memory = ctypes.c_void_p(address), ctypes.c_size_t(size)
    # A forked child also drops its copies of the consumer's objects, and must leave the pages alone.
    if sys.platform == "linux" and owner_pid == os.getpid():
        _libc.madvise(*memory, mmap.MADV_REMOVE)
    _libc.munmap(*memory)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("ipubench-loader")
    if hasattr(_libc, "memfd_create"):  # Python builds made for an old glibc lack the wrapper
        fd: int = _libc.memfd_create(b"ipubench-loader", 1)
        if fd >= 0:
            return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
