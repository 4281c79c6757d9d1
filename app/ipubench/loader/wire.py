"""A batch's way from a worker process to the consumer.

With each task the consumer offers one free buffer per slot. The worker fills those that fit and appends
regions for the rest. Only the batch's structure and its small fields are pickled; large tensors and
arrays are out-of-band buffers (pickle protocol 5), which the consumer wraps where they lie.
"""

from __future__ import annotations

import functools
import io
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from ipubench.loader.arena import Arena, Region, append_region, map_for_writing
from ipubench.loader.buffers import SMALL_BYTES, Buffer, Bytes, Pool, Span, tensor_over
from ipubench.loader.collate import is_plain

# Linux allows a process about 65,000 mappings. Past this many, batches are copied out instead.
MAX_MAPPINGS = 16_384
# A longer pickle goes through shared memory too, or a full socket would stall the worker.
_INLINE_BYTES = 32 * 1024
_PICKLE_SLOT = -1


class Placement(NamedTuple):
    slot: int
    region: Region
    size: int


class Parcel(NamedTuple):
    pickled: bytes | Placement
    fields: list[Placement]


class Packer:
    """The worker's side."""

    def __init__(self, arena_fd: int) -> None:
        self._fd = arena_fd
        self._mapped = functools.lru_cache(maxsize=4096)(functools.partial(map_for_writing, arena_fd))
        self.start({})

    def start(self, offered: dict[int, Region]) -> None:
        self._offered = offered
        self._slot = -1
        self._placed: dict[int, Placement] = {}
        self.appended: list[Placement] = []

    def allocate(self, size: int) -> Bytes | None:
        self._slot += 1
        return self._place(self._slot, size)[1] if size >= SMALL_BYTES else None

    def pack(self, value: object) -> Parcel:
        fields = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < SMALL_BYTES:
                return True
            data = np.frombuffer(buffer.raw(), np.uint8)
            placement = self._placed.pop(data.ctypes.data, None)
            if placement is None or placement.size != data.size:
                self._slot += 1
                placement = self._copy(self._slot, data)
            fields.append(placement)
            return False

        stream = io.BytesIO()
        _TensorPickler(stream, protocol=5, buffer_callback=keep_in_band).dump(value)
        if stream.tell() <= _INLINE_BYTES:
            return Parcel(stream.getvalue(), fields)
        return Parcel(self._copy(_PICKLE_SLOT, np.frombuffer(stream.getbuffer(), np.uint8)), fields)

    def pack_inline(self, value: object) -> Parcel:
        """For errors, one of which is that there is no shared memory to be had."""
        return Parcel(pickle.dumps(value), [])

    def _copy(self, slot: int, data: Bytes) -> Placement:
        placement, memory = self._place(slot, data.size)
        memory[:] = data
        return placement

    def _place(self, slot: int, size: int) -> tuple[Placement, Bytes]:
        region = self._offered.get(slot)
        if region is None or region.size < size:
            region = append_region(self._fd, size)
            self.appended.append(Placement(slot, region, size))
        span = self._mapped(region)
        placement = self._placed[span.address] = Placement(slot, region, size)
        return placement, np.asarray(Span(span.address, size, span))


def unpack(
    parcel: Parcel, appended: list[Placement], offered: dict[int, Buffer], arena: Arena, pool: Pool
) -> Any:
    """The consumer's side. Offered buffers that the batch does not use go back to the pool."""
    for slot, region, _ in appended:
        offered[slot] = pool.add(Buffer(slot, arena.adopt(region), region.offset))

    def borrow(placement: Placement) -> Any:
        memory = pool.lend(offered.pop(placement.slot), placement.size)
        return memory if len(arena) <= MAX_MAPPINGS else memory.copy()

    pickled = parcel.pickled if isinstance(parcel.pickled, bytes) else borrow(parcel.pickled)
    fields = [borrow(placement) for placement in parcel.fields]
    while offered:
        pool.give_back(offered.popitem()[1])
    return pickle.loads(pickled, buffers=fields)


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not is_plain(value) or vars(value) or not value.numel():
            return NotImplemented
        dense = value.resolve_conj().resolve_neg()
        if not dense.is_contiguous():
            # Keeps a layout such as channels-last, and closes the gaps of a slice.
            dense = dense.clone()
        raw: Any = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _rebuild_tensor, (pickle.PickleBuffer(raw), dense.dtype, tuple(dense.shape), dense.stride())


def _rebuild_tensor(raw: Any, dtype: torch.dtype, shape: tuple[int], strides: tuple[int]) -> torch.Tensor:
    if isinstance(raw, np.ndarray):
        return tensor_over(raw, dtype, shape).as_strided_(shape, strides)
    return torch.frombuffer(raw, dtype=dtype).as_strided(shape, strides).clone()
