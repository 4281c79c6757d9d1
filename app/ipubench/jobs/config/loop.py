"""The timed loop."""

from __future__ import annotations

import time
from typing import Any, Callable, Iterator, Protocol

from ipubench.results.rank import GeneratedBatch, Step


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
    @property
    def generated(self) -> tuple[GeneratedBatch, ...]: ...
    @property
    def passes(self) -> tuple[float, ...]: ...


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
            done.generated,
            (arrived - asked, *done.passes) if done.passes else (),
        )
