"""The timed loop."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Optional, Protocol, Tuple


@dataclass(frozen=True)
class Step:
    samples: int
    seconds: float
    """From the end of the step before, so that steps add up to the wall time."""
    loader_seconds: float
    loss: Optional[float]  # pydantic evaluates this annotation, also on Python 3.8
    applied: int
    skipped: int
    peer_seconds: Optional[float]
    """None where the wait for other instances cannot be told from the backward pass."""
    latencies: Tuple[float, ...] = ()


class Finished(Protocol):
    """What a device reports of a step."""

    @property
    def loss(self) -> float | None: ...
    @property
    def applied(self) -> int: ...
    @property
    def skipped(self) -> int: ...
    @property
    def peer_wait(self) -> float: ...
    @property
    def latencies(self) -> tuple[float, ...]: ...


class Device(Protocol):
    def step(self, batch: Any) -> None: ...
    def finish(self) -> Finished: ...


def timed_steps(
    batches: Iterator[Any],
    device: Device,
    count: Callable[[Any], int],
    clock: Callable[[], float] = time.perf_counter,
) -> Iterator[Step]:
    """An endless series of steps; the clock starts with the first request. `count` gives a batch's samples.

    The device is synchronised after every step. So it is idle at both edges of any window, and the time of an
    asynchronous device is never counted as loader wait.
    """
    end = clock()
    while True:
        start, asked = end, clock()
        batch = next(batches)
        arrived = clock()
        samples = count(batch)
        device.step(batch)
        done = device.finish()
        del batch  # so that the loader may refill its buffer
        end = clock()
        yield Step(
            samples,
            end - start,
            arrived - asked,
            done.loss,
            done.applied,
            done.skipped,
            done.peer_wait,
            done.latencies,
        )
