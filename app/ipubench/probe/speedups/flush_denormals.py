"""Have the CPU treat denormal numbers, those under about 1e-38, as zero. Many processors are very slow on them."""

from __future__ import annotations

import contextlib
import ctypes
import platform
from typing import Iterator

import torch

from .proposal import Change, Proposal, Surveyed

FIX = "Call torch.set_flush_denormal(True) right after importing torch, before its threads start."
# x86's MXCSR register is at this offset in a fenv_t. It has a flag that a denormal operand sets, and the mode bit.
_MXCSR, _SAW_DENORMAL, _FLUSHES = 28, 0x2, 0x40
_libm = ctypes.CDLL(None)


def applies() -> str | None:
    """Whether the main thread has met a denormal number since the last call."""
    if platform.machine() != "x86_64" or not hasattr(_libm, "fegetenv"):
        return None
    environment = _environment()
    flags = environment.raw[_MXCSR]
    environment[_MXCSR] = bytes([flags & ~_SAW_DENORMAL])
    _libm.fesetenv(environment)
    return "arithmetic on the CPU" if flags & _SAW_DENORMAL and not flags & _FLUSHES else None


def enable(on: bool = True) -> None:
    torch.set_flush_denormal(on)
    # That sets the calling thread alone, so have each of OpenMP's threads copy the setting.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(torch._C.__file__).GOMP_parallel(_libm.fesetenv, _environment(), 0, 0)


def disable() -> None:
    enable(False)


def _environment() -> ctypes.Array[ctypes.c_char]:
    environment = ctypes.create_string_buffer(64)
    _libm.fegetenv(environment)
    return environment


def propose(job: Surveyed) -> Iterator[Proposal]:
    if job.facts.device == "cpu" and job.suspicion("flush_denormals"):
        edit = job.after_imports("torch.set_flush_denormal(True)")
        yield Proposal(0.05 * job.model_share, [Change("flush_denormals", True, FIX, [edit], "arithmetic")])
