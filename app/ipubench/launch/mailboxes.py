"""Two ways to pass small values among instances: Open MPI, and torch.distributed's store.

Both are polled rather than waited on. A collective call can only time out; a mailbox can tell who is late.
"""

from __future__ import annotations

import json
import os
import socket
import time
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist

from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo


class Mailbox(Protocol):
    def post(self, number: int, value: Any) -> None:
        """Send a value to every instance, this one included."""

    def has(self, number: int, sender: int) -> bool: ...

    def read(self, number: int, sender: int) -> Any: ...

    def flush(self, deadline: float) -> None:
        """See that what was posted has left this process."""

    def store(self) -> Any:
        """Where torch.distributed's process group meets."""

    def close(self) -> None:
        """Leave a job that every instance has finished."""


class StoreMailbox:
    def __init__(self, timeout: float) -> None:
        missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
        if missing:
            raise InputError(
                f"RANK and WORLD_SIZE are set without {' and '.join(missing)}; start with torchrun"
            )
        store, self._index, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        # torchrun's store outlives a restart of its workers.
        self._store = dist.PrefixStore(f"ipubench{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)

    def post(self, number: int, value: Any) -> None:
        self._store.set(f"{number}/{self._index}", json.dumps(value))
        self._store.add(f"{number}/{self._index}/posted", 1)

    def has(self, number: int, sender: int) -> bool:
        return self._store.add(f"{number}/{sender}/posted", 0) > 0

    def read(self, number: int, sender: int) -> Any:
        return json.loads(self._store.get(f"{number}/{sender}"))

    def flush(self, deadline: float) -> None:
        pass

    def store(self) -> Any:
        return self._store

    def close(self) -> None:
        pass


class MpiMailbox:
    _TAGS = 32_767  # the fewest that the MPI standard promises

    def __init__(self, rank: RankInfo, timeout: float) -> None:
        try:
            import mpi4py

            # Finalising waits for every instance. One that fails exits without it, and mpirun ends the rest.
            mpi4py.rc.finalize = False
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise InputError(
                f"{rank.launcher} needs mpi4py, which did not load ({error}); run `pip install mpi4py`"
            ) from None
        self._mpi, self._world = MPI, MPI.COMM_WORLD
        self._rank, self._timeout = rank, timeout
        self._sends: list[Any] = []
        if (self._world.rank, self._world.size) != (rank.index, rank.world_size):
            raise InputError(
                f"the launcher's variables make this instance {rank.index} of {rank.world_size}, but MPI says "
                f"{self._world.rank} of {self._world.size}; start with poprun or mpirun, and build mpi4py "
                "against the same Open MPI"
            )

    def post(self, number: int, value: Any) -> None:
        self._sends += [self._world.isend(value, to, number % self._TAGS) for to in range(self._world.size)]

    def has(self, number: int, sender: int) -> bool:
        return bool(self._world.iprobe(source=sender, tag=number % self._TAGS))

    def read(self, number: int, sender: int) -> Any:
        return self._world.recv(source=sender, tag=number % self._TAGS)

    def flush(self, deadline: float) -> None:
        while not self._mpi.Request.Testall(self._sends) and time.monotonic() < deadline:
            time.sleep(0)
        self._sends = [send for send in self._sends if send]

    def store(self) -> Any:
        rank, timeout = self._rank, timedelta(seconds=self._timeout)
        if rank.index:
            host, port = self._world.bcast(None)
            return dist.TCPStore(host, port, rank.world_size, False, timeout)
        nearest = "127.0.0.1" if rank.local_world_size == rank.world_size else socket.gethostname()
        host = os.environ.get("MASTER_ADDR", nearest)
        store = dist.TCPStore(host, 0, rank.world_size, True, timeout, wait_for_workers=False)
        self._world.bcast((host, store.port))
        return store

    def close(self) -> None:
        self._mpi.Finalize()
