"""The workers and the memory of one loader, which outlive a single pass."""

from __future__ import annotations

import os
from typing import Any

from ipubench.loader.arena import Arena
from ipubench.loader.buffers import Allocate, Pool
from ipubench.loader.config import LoaderConfig
from ipubench.loader.crew import Crew
from ipubench.loader.device import Delivery
from ipubench.loader.fetch import Job
from ipubench.loader.processes import ProcessCrew
from ipubench.loader.threads import ThreadCrew


class Resources:
    def __init__(self, config: LoaderConfig, delivery: Delivery | None) -> None:
        self.pid = os.getpid()
        self._config = config
        self._pinned = delivery.pinned_allocator() if delivery else None
        # Besides the prefetched batches: the one being handed over, and the one the loop still holds.
        limit = config.producers * (config.prefetch_factor or 0) + 2
        self._private, self._shared = Pool(limit), Pool(limit)
        self._arena: Arena | None = None
        self._crews: list[Crew] = []
        self._idle: list[Crew] = []

    def allocator(self) -> Allocate:
        """Memory for one batch that is collated in this process."""
        return self._pinned or self._private.private_allocator()

    def hire(self, job: Job, seed: int, context: Any) -> Crew:
        """Workers for one pass alone, so that two loops at once are each whole."""
        if self._idle:
            return self._idle.pop()
        crew: Crew
        if self._config.uses_processes:
            if self._arena is None:
                self._arena = Arena()
            crew = ProcessCrew(job, seed, context, self._arena, self._shared)
        else:
            crew = ThreadCrew(job, seed, self.allocator)
        self._crews.append(crew)
        return crew

    def release(self, crew: Crew, healthy: bool = True) -> None:
        if self.pid != os.getpid() or crew not in self._crews:
            return
        if healthy and self._config.persistent_workers and not self._idle:
            self._idle.append(crew)
            return
        self._crews.remove(crew)
        crew.stop()
        if self._arena is not None and not self._crews:
            self._arena.sweep()

    def close(self) -> None:
        self._idle.clear()
        for crew in list(self._crews):
            self.release(crew, healthy=False)
        self._private.clear()
        self._shared.clear()
        if self._arena is not None:
            self._arena.file.close()
            self._arena = None
