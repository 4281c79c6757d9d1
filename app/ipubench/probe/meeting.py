"""Let the ipubench commands that watch one job find each other, through the job's own store or through MPI.

Every rank tells rank 0 its host and its watcher. If there are several watchers, rank 0's opens a store for them,
and rank 0 passes its address on. That happens once, before the measured steps, and uses no collective. Values are
JSON.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from multiprocessing.connection import Client
from typing import Any, Protocol

import torch

from .messages import Roster, receive, send
from .settings import Settings
from .stop import refuse

_HELLO, _ROSTER, _READ = 32_001, 32_002, 32_003
"""As MPI tags, these are far from those that a script would choose."""
_POLL_SECONDS = 0.005
_READ_SECONDS = 10.0
_MOST_NAMED = 8


class _Link(Protocol):
    """Rank 0 sends to all other ranks, and they send to rank 0."""

    rank: int
    size: int

    def send(self, tag: int, text: bytes) -> None: ...

    def poll(self, tag: int, sender: int) -> bytes | None: ...


class _StoreLink:
    def __init__(self) -> None:
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._store = torch.distributed.distributed_c10d._get_default_store()
        # torchrun's store outlives a restart of its workers.
        self._prefix = f"ipubench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    def send(self, tag: int, text: bytes) -> None:
        self._store.set(f"{self._prefix}/{tag}/{self.rank}", text.decode())
        self._store.add(f"{self._prefix}/{tag}/{self.rank}/sent", 1)

    def poll(self, tag: int, sender: int) -> bytes | None:
        key = f"{self._prefix}/{tag}/{sender}"
        return self._store.get(key) if self._store.add(f"{key}/sent", 0) else None


class _MpiLink:
    def __init__(self) -> None:
        # mpi4py's wheels would prefer MPICH, where both are installed.
        if "OMPI_COMM_WORLD_SIZE" in os.environ:
            os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
        from mpi4py import MPI

        self._mpi, self._world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        self._sends: list[Any] = []

    def send(self, tag: int, text: bytes) -> None:
        self._sends += [
            self._world.Isend(text, to, tag) for to in ([0] if self.rank else range(1, self.size))
        ]

    def poll(self, tag: int, sender: int) -> bytes | None:
        status = self._mpi.Status()
        if not self._world.Iprobe(sender, tag, status):
            return None
        text = bytearray(status.Get_count())
        self._world.Recv(text, sender, tag)
        return bytes(text)


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def meet(settings: Settings) -> None:
    """Every rank must call this at the same point of the script."""
    if has_process_group() and torch.distributed.get_backend() != "mpi":
        link: _Link = _StoreLink()
    elif settings.tasks > 1:
        link = _mpi_link(settings)
    else:
        return
    if link.size < settings.tasks:
        refuse(
            settings,
            f"the launcher started {settings.tasks} tasks, but their scripts are not the ranks of one job; "
            "they must join through torch.distributed or MPI",
        )
    own = [socket.gethostname(), settings.watcher]
    roster = _follow(link, own, settings) if link.rank else _lead(link, own, settings)
    if roster.get("refusal"):
        refuse(settings, roster["refusal"])
    for index, (watcher, _, ranks) in enumerate(roster["watchers"]):
        if index and watcher == settings.watcher and link.rank == ranks[0]:
            _tell_watcher(settings, roster["watchers"], index, roster["address"])


def _lead(link: _Link, own: list[str], settings: Settings) -> Any:
    others = range(1, link.size)
    hellos = {0: own, **_receive(link, _HELLO, others, settings.meeting_seconds)}
    by_watcher: dict[str, tuple[str, str, list[int]]] = {}
    for rank, (host, watcher) in sorted(hellos.items()):
        by_watcher.setdefault(watcher, (watcher, host, []))[2].append(rank)
    roster: dict[str, Any] = {"watchers": list(by_watcher.values())}
    if missing := [rank for rank in others if rank not in hellos]:
        roster["refusal"] = _unwatched(missing, settings.meeting_seconds)
    elif len(by_watcher) > 1 and settings.is_paired:
        roster["refusal"] = (
            "its ranks run on several hosts, where only `ipubench watch` can measure it; run this command on a job "
            "of one host, or give the results of `watch` to `ipubench compare`"
        )
    elif len(by_watcher) > 1:
        roster["address"] = _tell_watcher(settings, roster["watchers"], 0, None)
    link.send(_ROSTER, json.dumps(roster).encode())
    # A refusal ends this host's launcher, and with it the store that the others have yet to read.
    _receive(link, _READ, [rank for rank in others if rank in hellos], _READ_SECONDS)
    return roster


def _follow(link: _Link, own: list[str], settings: Settings) -> Any:
    link.send(_HELLO, json.dumps(own).encode())
    # Rank 0 may first wait as long for another rank.
    seconds = 2 * settings.meeting_seconds
    roster = _receive(link, _ROSTER, [0], seconds).get(0)
    with contextlib.suppress(RuntimeError):
        link.send(_READ, b"null")
    return roster or {"refusal": _unwatched([0], seconds)}


def _receive(link: _Link, tag: int, senders: Any, seconds: float) -> dict[int, Any]:
    deadline, values = time.monotonic() + seconds, {}
    for sender in senders:
        while (text := link.poll(tag, sender)) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if text is not None:
            values[sender] = json.loads(text)
    return values


def _unwatched(ranks: list[int], seconds: float) -> str:
    named = ", ".join(map(str, ranks[:_MOST_NAMED])) + ", ..." * (len(ranks) > _MOST_NAMED)
    return (
        f"the host of rank{'s' * (len(ranks) > 1)} {named} does not run ipubench, or is over {seconds:.0f} s late. "
        "Start `ipubench watch` on every host, or in every task as in `srun ipubench watch -- python train.py`; "
        "for a late host, raise --timeout"
    )


def _mpi_link(settings: Settings) -> _MpiLink:
    try:
        return _MpiLink()
    except (ImportError, RuntimeError) as error:
        refuse(
            settings,
            "it does not use torch.distributed, so its tasks can find each other only through mpi4py, which "
            f"did not load ({error}); run `pip install mpi4py` in the script's environment",
        )


def _tell_watcher(settings: Settings, watchers: list[Any], index: int, address: str | None) -> Any:
    """Returns the address of the watchers' store."""
    with Client(settings.socket, "AF_UNIX") as connection:
        send(connection, Roster([(host, ranks) for _, host, ranks in watchers], index, address))
        return receive(connection)
