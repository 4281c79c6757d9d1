"""Averaging gradients over instances with DistributedDataParallel, and timing the wait for that."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ipubench.probe.device import DeviceClock, Mark


class GradientAllReduce:
    """The all-reduce overlaps the backward pass, so the wait is what remains after the last gradient."""

    def __init__(self, model: nn.Module, clock: DeviceClock, group: Any, *, find_unused: bool) -> None:
        self.model = DistributedDataParallel(
            model,
            process_group=group,
            find_unused_parameters=find_unused,
            gradient_as_bucket_view=True,
        )
        # torch refuses a hook whose annotations are strings, as this module's are.
        self.model.register_comm_hook(group, lambda group, bucket: self._send(group, bucket))
        self._clock = clock
        self._last_gradient: Mark = None
        self._passes: list[tuple[Mark, Mark, Mark, Mark]] = []
        self._buffer_waits: list[tuple[Mark, Mark]] = []
        # This is how it sends rank 0's buffers, such as batch norm's, before each forward pass.
        self._send_buffers: Any = self.model._distributed_broadcast_coalesced
        vars(self.model)["_distributed_broadcast_coalesced"] = self._timed_broadcast

    def pass_ended(self, forward_start: Mark, backward_start: Mark) -> None:
        """Call when a backward pass has returned."""
        end = self._clock.mark()
        self._passes.append((forward_start, backward_start, self._last_gradient or end, end))
        self._last_gradient = None

    def take_seconds(self) -> tuple[float, float, float]:
        """The forward passes, the backward passes and the wait, since the last call. The device must be idle."""
        elapsed = self._clock.elapsed
        forward, backward, wait = (
            sum(elapsed(marks[at], marks[at + 1]) for marks in self._passes) for at in range(3)
        )
        for_buffers = sum(elapsed(*marks) for marks in self._buffer_waits)
        self._passes, self._buffer_waits = [], []
        return forward - for_buffers, backward, wait + for_buffers

    def _timed_broadcast(self, *args: Any, **kwargs: Any) -> None:
        start = self._clock.mark()
        self._send_buffers(*args, **kwargs)
        self._buffer_waits.append((start, self._clock.mark()))

    def _send(self, group: Any, bucket: Any) -> torch.futures.Future[torch.Tensor]:
        self._last_gradient = self._clock.mark()
        return allreduce_hook(group, bucket)
