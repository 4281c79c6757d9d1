"""Two transports for small values among the instances: torch.distributed's store, and Open MPI.

Both are polled. A blocking collective can only time out, whereas polling shows which instance is late.
"""

from __future__ import annotations

import atexit
import itertools
import json
import os
import sys
import time
from typing import Any, Protocol

import torch.distributed as dist

from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo
from ipubench.launch.rendezvous import announced_store

_run_numbers = itertools.count()


class Channel(Protocol):
    """Each instance sends at most one value under a tag."""

    def send(self, tag: int, value: Any) -> None:
        """Send a value to every instance, this one included."""

    def has_arrived(self, tag: int, sender: int) -> bool: ...

    def receive(self, tag: int, sender: int) -> Any: ...

    def flush(self, deadline: float) -> None:
        """Wait until what was sent has left this process."""

    def store(self) -> Any:
        """A store for torch.distributed's process group. Every instance must call this."""

    def close(self) -> None:
        """End a run that every instance has finished."""


class StoreChannel:
    def __init__(self, store: Any, index: int, name: str | None = None) -> None:
        """Without a `name`, every instance must have made as many channels before this one."""
        self._index = index
        # The store outlives a run, and torchrun's even outlives a restart of its workers.
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(name or f"ipubench/{restart}/{next(_run_numbers)}", store)

    def send(self, tag: int, value: Any) -> None:
        self._store.set(f"{tag}/{self._index}", json.dumps(value))
        self._store.add(f"{tag}/{self._index}/sent", 1)

    def has_arrived(self, tag: int, sender: int) -> bool:
        # In torch 2.0, `add` is the only way to look at a key without waiting for it.
        return self._store.add(f"{tag}/{sender}/sent", 0) > 0

    def receive(self, tag: int, sender: int) -> Any:
        return json.loads(self._store.get(f"{tag}/{sender}"))

    def flush(self, deadline: float) -> None:
        pass

    def store(self) -> Any:
        return self._store

    def close(self) -> None:
        pass


class MpiChannel:
    _TAGS = 32_767  # the fewest that the MPI standard promises

    def __init__(self, rank: RankInfo, timeout: float) -> None:
        self._mpi = _load_mpi(rank)
        self._world = self._mpi.COMM_WORLD
        self._rank, self._timeout = rank, timeout
        self._sends: list[Any] = []
        atexit.unregister(_finalize_mpi)
        if (self._world.rank, self._world.size) != (rank.index, rank.world_size):
            raise InputError(
                f"the launcher's variables make this instance {rank.index} of {rank.world_size}, but mpi4py, on "
                f"{self._mpi.get_vendor()[0]}, says {self._world.rank} of {self._world.size}; start with poprun "
                "or mpirun, and build mpi4py against the same Open MPI"
            )

    def send(self, tag: int, value: Any) -> None:
        self._sends += [self._world.isend(value, to, tag % self._TAGS) for to in range(self._world.size)]

    def has_arrived(self, tag: int, sender: int) -> bool:
        return bool(self._world.iprobe(source=sender, tag=tag % self._TAGS))

    def receive(self, tag: int, sender: int) -> Any:
        return self._world.recv(source=sender, tag=tag % self._TAGS)

    def flush(self, deadline: float) -> None:
        while not self._mpi.Request.Testall(self._sends) and time.monotonic() < deadline:
            time.sleep(0)
        self._sends = [send for send in self._sends if send]

    def store(self) -> Any:
        return announced_store(self._rank, self._timeout, self._world.bcast)

    def close(self) -> None:
        # Finalize only at exit, because MPI could not be started again for another run.
        atexit.register(_finalize_mpi)


def _load_mpi(rank: RankInfo) -> Any:
    # mpi4py's wheels load the first MPI library that they find, and look for MPICH's before Open MPI's. The
    # empty entry lets them go on to their usual names.
    own = os.path.join(sys.prefix, "lib")
    libraries = [os.path.join(own, "libmpi.so.40"), "libmpi.so.40", own, ""]
    if sys.platform == "linux":
        os.environ.setdefault("MPI4PY_LIBMPI", os.pathsep.join(libraries))
    try:
        import mpi4py

        # Finalizing waits for every instance. One that fails exits without it, and mpirun ends the rest.
        mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"{rank.launcher} needs mpi4py, which did not load ({error}); run `pip install mpi4py`"
        ) from None
    return MPI


def _finalize_mpi() -> None:
    mpi = sys.modules["mpi4py.MPI"]
    if not mpi.Is_finalized():
        mpi.Finalize()
