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
        self._waits: list[tuple[Mark, Mark]] = []

    def backward_returned(self) -> None:
        """Call when the backward pass that reduces the gradients has returned."""
        self._waits.append((self._last_gradient, self._clock.mark()))

    def take_seconds(self) -> float:
        """The wait since the last call. The device must be idle."""
        waits, self._waits = self._waits, []
        return sum(self._clock.elapsed(start, end) for start, end in waits)

    def _send(self, group: Any, bucket: Any) -> torch.futures.Future[torch.Tensor]:
        self._last_gradient = self._clock.mark()
        return allreduce_hook(group, bucket)
