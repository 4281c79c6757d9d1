"""The device clock: marks time, waits for the device and reads its memory, for the backends and the probe alike."""

from __future__ import annotations

import contextlib
import time
import warnings
from types import CodeType
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch

from .patching import around

Mark = Any
"""A point in time, which only the clock that made it can read: host seconds, or a CUDA event."""

_WAIT_WARNING = "called a synchronizing CUDA operation"
_STATISTICS = ("allocated", "reserved")
_peaks_before_reset: dict[int, dict[str, int]] = {}
"""The most that each GPU held before someone else reset torch's statistics."""


class DeviceClock:
    """The clock of a device that has finished its work when a call returns: a CPU, or an IPU under PopTorch."""

    is_asynchronous = False
    device_name: str | None = None

    def mark(self) -> Mark:
        """The moment at which the device finishes the work queued so far. This never waits."""
        return time.perf_counter()

    def wait_for(self, mark: Mark) -> None:
        """Unlike `synchronize`, this does not wait for other streams, such as a loader's copies."""

    def synchronize(self) -> float:
        """Wait until the device is idle, and return the host's time, which is also a valid mark."""
        return time.perf_counter()

    def restart(self) -> float:
        """Synchronise to begin a timed window, and return its start."""
        return self.synchronize()

    def seconds(self, mark: Mark) -> float:
        """A mark on the scale of `time.perf_counter`. Synchronise first."""
        return float(mark)

    def elapsed(self, start: Mark, end: Mark) -> float:
        """The seconds between two results of `mark`. Synchronise first."""
        return float(end - start)

    def peak_memory(self) -> int | None:
        """The most bytes that tensors have held in the device's own memory; None where it has none."""
        return None

    def total_memory(self) -> int | None:
        return None

    def memory_share(self) -> float | None:
        """The largest share of the device's own memory that this process has reserved."""
        return None

    @contextlib.contextmanager
    def reporting_waits(self, report: Callable[[], None]) -> Iterator[None]:
        """Within this block, call `report` whenever an operation makes the host wait for the device."""
        yield


class GpuClock(DeviceClock):
    """A mark is an event in the queue of the first GPU. Waits and memory cover all of them."""

    is_asynchronous = True

    def __init__(self, gpus: Sequence[int]) -> None:
        self._gpus = gpus
        self.device_name = torch.cuda.get_device_name(gpus[0])
        self.restart()

    def mark(self) -> Mark:
        if torch.cuda.is_current_stream_capturing():  # an event inside a CUDA graph cannot be timed
            return time.perf_counter()
        return self._record_event()

    def wait_for(self, mark: Mark) -> None:
        mark.synchronize()

    def synchronize(self) -> float:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()

    def restart(self) -> float:
        self.synchronize()
        self._origin = self._record_event()
        self.wait_for(self._origin)
        self._origin_seconds = time.perf_counter()
        return self._origin_seconds

    def seconds(self, mark: Mark) -> float:
        if isinstance(mark, float):
            return mark
        return self._origin_seconds + self.elapsed(self._origin, mark)

    def elapsed(self, start: Mark, end: Mark) -> float:
        return float(start.elapsed_time(end)) / 1000

    def peak_memory(self) -> int:
        """With several GPUs this is the sum of their peaks, so that growth on any of them shows."""
        return sum(map(_peak, self._gpus))

    def total_memory(self) -> int:
        return torch.cuda.mem_get_info(self._gpus[0])[1]

    def memory_share(self) -> float:
        return max(_peak(gpu, "reserved") / torch.cuda.mem_get_info(gpu)[1] for gpu in self._gpus)

    @contextlib.contextmanager
    def reporting_waits(self, report: Callable[[], None]) -> Iterator[None]:
        def reported(synchronize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            report()
            synchronize(*args, **kwargs)

        with warnings.catch_warnings(), contextlib.ExitStack() as undo:
            # torch's debug mode does not warn of this one.
            around(torch.cuda, "synchronize", reported, undo)
            undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            warnings.filterwarnings("always", _WAIT_WARNING)
            warnings.showwarning = lambda message, *_, **__: (
                report() if _WAIT_WARNING in str(message) else None
            )
            torch.cuda.set_sync_debug_mode("warn")
            yield

    def free_memory(self) -> int:
        """The free bytes of the first GPU, counting what this process has only cached."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._gpus[0])[0]

    def reset_peak_memory(self) -> None:
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
            _peaks_before_reset.pop(gpu, None)

    def _record_event(self) -> Any:
        # The stream is looked up each time, because a script may warm up on a side stream and then leave it.
        return torch.cuda.current_stream(self._gpus[0]).record_event(torch.cuda.Event(enable_timing=True))


def is_waiting(code: CodeType) -> bool:
    """Whether a frame of this code is the clock's own wait for a GPU, which is no part of the job."""
    return code in (GpuClock.synchronize.__code__, GpuClock.wait_for.__code__)


def clock_for(device: torch.device) -> DeviceClock:
    return GpuClock([device.index]) if device.type == "cuda" else DeviceClock()


def clock_in_use(devices: Iterable[torch.device] = ()) -> DeviceClock:
    """The clock of every GPU that this process has put a tensor on, with those among `devices` first.

    `devices` are those of the trained weights. They may all be the CPU, if the optimizer is offloaded.
    """
    gpus = [device.index for device in devices if device.type == "cuda"]
    if torch.cuda.is_initialized():
        candidates = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
        gpus += filter(_peak, candidates)
    return GpuClock(list(dict.fromkeys(gpus))) if gpus else DeviceClock()


def keep_peaks_across_resets(undo: contextlib.ExitStack | None = None) -> None:
    """Call once in a user's process, since trainers reset torch's peak statistics to log their own figures."""

    def remember_and_reset(reset: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        for gpu in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            _peaks_before_reset[gpu] = {name: _peak(gpu, name) for name in _STATISTICS}
        reset(*args, **kwargs)

    # The older reset_max_memory_allocated calls the function in torch.cuda.memory.
    accelerator = getattr(torch, "accelerator", None)
    for module in (torch.cuda, torch.cuda.memory, accelerator, getattr(accelerator, "memory", None)):
        if hasattr(module, "reset_peak_memory_stats"):
            around(module, "reset_peak_memory_stats", remember_and_reset, undo)


def _peak(gpu: int, statistic: str = "allocated") -> int:
    since: int = getattr(torch.cuda, f"max_memory_{statistic}")(gpu)
    return max(_peaks_before_reset.get(gpu, {}).get(statistic, 0), since)
