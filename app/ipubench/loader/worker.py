"""The life of a worker process."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection

import torch

from ipubench.loader.channel import Channel
from ipubench.loader.collate import keep_torch_out_of_shared_memory
from ipubench.loader.failures import RemoteError, locate
from ipubench.loader.fetch import Fetcher, Job, PassStart, Task
from ipubench.loader.seeding import seed_worker
from ipubench.loader.wire import Packer, Parcel
from ipubench.loader.worker_info import announce_process


def work(
    job: Job, worker: int, seed: int, connection: socket.socket, lifeline: Connection, arena: Connection
) -> None:
    # Ctrl-C reaches the whole process group, and it is for the consumer to decide what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _die_with_consumer(lifeline.fileno())
    # Collecting inherited objects would copy their pages and run their finalizers a second time.
    gc.freeze()
    # OpenMP's threads do not survive a fork, and waiting for them would hang.
    torch.set_num_threads(1)
    keep_torch_out_of_shared_memory()
    seed_worker(seed)
    announce_process(worker, job.config.num_workers, seed, job.dataset)
    fetcher, packer, channel = Fetcher(job, worker), Packer(arena.fileno()), Channel(connection)
    fetcher.initialise_worker()
    with contextlib.suppress(EOFError):
        while True:
            if not channel.wait(None):
                continue
            message, offered = channel.take()
            if isinstance(message, PassStart):
                fetcher.set_dataset_epoch(message)
                fetcher.begin(message)
            else:
                packer.start(offered)
                channel.send((_attempt(fetcher, message, packer, worker), packer.appended))


def _attempt(fetcher: Fetcher, task: Task, packer: Packer, worker: int) -> Parcel:
    try:
        batch = fetcher.fetch(task, packer.allocate)
        try:
            return packer.pack(batch)
        except Exception as error:
            raise locate(error, "a batch, in sending it from the worker")  # noqa: B904
    except Exception as error:
        return packer.pack_inline(RemoteError.of(error, worker))


def _die_with_consumer(lifeline: int) -> None:
    """Only the consumer holds the other end of this pipe, and it never writes."""
    if sys.platform == "linux":
        # The kernel does the killing, so it works even inside a C call that holds the GIL.
        # PR_SET_PDEATHSIG would also fire when merely the thread that started the worker ends.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    # For other systems, and for a consumer that died before the lines above.
    threading.Thread(target=watch, daemon=True).start()
