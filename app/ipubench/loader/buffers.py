"""Recycled batch memory.

Fresh memory costs a page fault every 4 KiB, several times the price of filling it, so buffers are
reused. The protocol: a buffer is lent through a lease object, which every array, tensor, view and
storage over that memory keeps alive. Only the death of the lease returns the buffer to its pool.

Each large field of a batch has a numbered slot with its own buffers, so keeping the labels of a batch
does not keep its features. A lease can die in any thread, even inside the garbage collector, so the
pool takes no lock and relies on single list and dict operations being atomic.
"""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Optional, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

# Below this size malloc already reuses memory, and a copy is cheaper than a lease.
SMALL_BYTES = 64 * 1024

Bytes = NDArray[np.uint8]
# Gives memory for the next field of one batch, or None where ordinary memory should be used.
Allocate = Callable[[int], Optional[Bytes]]


class Span:
    """Raw memory as NumPy sees it. As it is no array itself, views of views never bypass it."""

    def __init__(self, address: int, size: int, owner: object = None) -> None:
        self.address = address
        self.size = size
        self._owner = owner

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": (self.address, False)}


@dataclass(frozen=True, eq=False)
class Buffer:
    """Its memory is freed when the last reference to it goes."""

    slot: int
    span: Span
    offset: int = 0  # in the arena, for a shared buffer


@dataclass(frozen=True)
class _Shelf:
    free: list[Buffer] = field(default_factory=list)
    existing: weakref.WeakSet[Buffer] = field(default_factory=weakref.WeakSet)


class Pool:
    """Grows while the consumer keeps batches, and shrinks back to `limit` buffers a slot."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._shelves: dict[int, _Shelf] = {}

    def add(self, buffer: Buffer) -> Buffer:
        self._shelves.setdefault(buffer.slot, _Shelf()).existing.add(buffer)
        return buffer

    def take(self, slot: int) -> Buffer | None:
        try:
            return self._shelves[slot].free.pop()
        except LookupError:
            return None

    def take_one_of_each(self) -> dict[int, Buffer]:
        return {slot: buffer for slot in list(self._shelves) if (buffer := self.take(slot))}

    def give_back(self, buffer: Buffer) -> None:
        shelf = self._shelves.get(buffer.slot)
        # One spare is kept even over the limit: a consumer with a sliding window needs it next.
        if shelf and buffer in shelf.existing and (len(shelf.existing) <= self._limit or not shelf.free):
            shelf.free.append(buffer)

    def lend(self, buffer: Buffer, size: int) -> Bytes:
        lease = Span(buffer.span.address, size, buffer)
        when_dropped(lease, self.give_back, buffer)
        return np.asarray(lease)

    def clear(self) -> None:
        """Free the idle buffers now, and the lent ones as they come back."""
        self._shelves = {}

    def private_allocator(self) -> Allocate:
        """Memory of this process for one batch."""
        slots = itertools.count()

        def allocate(size: int) -> Bytes | None:
            slot = next(slots)
            if size < SMALL_BYTES:
                return None
            buffer = self.take(slot)
            if buffer is None or buffer.span.size < size:
                buffer = self.add(Buffer(slot, _private_span(size)))
            return self.lend(buffer, size)

        return allocate


def when_dropped(owner: object, action: Callable[..., None], *args: Any) -> None:
    """Unlike a plain finalizer this does not run at exit, when other exit handlers may still read a batch."""
    finalizer: Any = weakref.finalize(owner, action, *args)
    finalizer.atexit = False


def tensor_over(memory: Bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    # set_ rather than view: the result is a tensor in its own right, as torch.stack's is.
    storage = torch.from_numpy(memory).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)  # type: ignore[call-overload,no-any-return]


def _private_span(size: int) -> Span:
    # NumPy asks the kernel for huge pages, but does not align to a cache line as torch does.
    memory = np.empty(size + 63, np.uint8)
    return Span(memory.ctypes.data + -memory.ctypes.data % 64, size, memory)
