"""The instances of a job as a group: they exchange values, and name an instance that fails or hangs."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import threading
import time
from dataclasses import asdict
from datetime import timedelta
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch.distributed as dist

from ipubench.errors import InputError, RunError
from ipubench.host.cores import CoreLimits, core_limits, core_share
from ipubench.launch import network
from ipubench.launch.channels import Channel, MpiChannel, StoreChannel
from ipubench.launch.rank import RankInfo
from ipubench.launch.rendezvous import rendezvous

_START_SECONDS = 60.0
"""The least time that instances get to start, however short the timeout."""
_ANSWER_SECONDS = 5.0
"""How long a live instance may take to answer once the run has ended or failed."""
_STATUS_TAG = 0
"""Under this tag an instance whose run has failed sends a `_Failure`, or None if it does not know the cause."""
_COLLECTIVE_ERROR = re.compile(r"gloo|nccl|ddp_comm_hooks", re.IGNORECASE)


class _Failure(NamedTuple):
    instance: int
    is_bad_input: bool

    def error(self) -> Exception:
        """For the other instances to raise. It is of the same kind, so that all exit with the same code."""
        kind = InputError if self.is_bad_input else RunError
        return kind(f"stopped because instance {self.instance} failed; its own message gives the cause")


class Group:
    """Every instance must call the same methods in the same order.

    torchrun and mpirun end a job when one instance fails. srun and mpiexec do not, so under them an instance
    tells the others of its failure, and a job with an instance that hangs is ended through `abort`.
    """

    def __init__(
        self, rank: RankInfo, channel: Channel | None, timeout: float, abort: Callable[[], None] | None = None
    ) -> None:
        self.rank = rank
        self._channel = channel
        self._timeout = timeout
        self._abort = abort
        self._last_tag = _STATUS_TAG
        self._failure: _Failure | None = None
        self._timed_out = False
        self._owns_process_group = False

    def gather(self, stage: str, value: Any = None) -> list[Any]:
        """An all-gather of plain data, and so also a barrier. `stage` names this point of the run in errors."""
        if self._channel is None:
            return [value]
        is_first = self._last_tag == _STATUS_TAG
        timeout = max(self._timeout, _START_SECONDS) if is_first else self._timeout
        self._last_tag += 1
        values = self._exchange(self._last_tag, value, timeout)
        if len(values) == self.rank.world_size:
            return [values[index] for index in range(self.rank.world_size)]
        if self._failure:
            raise self._failure.error()
        if not self._timed_out:
            raise RunError(f"instance 0 ended before {stage}")
        raise RunError(
            f"{self._missing(values)} did not reach {stage} within {timeout:g} s "
            "(benchmark.timeout_seconds), so it hangs or has died"
        )

    def check_same(self, what: str, values: Mapping[str, Any]) -> None:
        """Refuse to go on unless every instance holds the values that instance 0 does."""
        first, *others = self.gather(f"the check of the {what}", dict(values))
        differences = [
            f"instance {index} has another {what}: {key} is {other.get(key)}, but {first.get(key)} on instance 0"
            for index, other in enumerate(others, 1)
            for key in {**first, **other}
            if other.get(key) != first.get(key)
        ]
        if differences:
            self.close()
            raise InputError("\n".join(differences[:8]))

    def core_share(self) -> int:
        """How many cores this instance has to itself, by the affinity masks and CPU quotas on its host."""
        own = core_limits()
        ranks = self.gather("the division of the cores", asdict(own))
        return core_share(own, [CoreLimits(**limits) for limits in ranks])

    def start_process_group(self) -> None:
        """Initialise torch.distributed's default group, for DistributedDataParallel."""
        if self._channel is None or dist.is_initialized():
            return
        hosts = self.gather("the start of training", network.own_addresses())
        if "GLOO_SOCKET_IFNAME" not in os.environ and (
            interface := network.gloo_interface([address for host in hosts for address in host])
        ):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        dist.init_process_group(
            "gloo",
            store=self._channel.store(),
            rank=self.rank.index,
            world_size=self.rank.world_size,
            timeout=timedelta(seconds=self._timeout),
        )
        self._owns_process_group = True

    def close(self) -> None:
        """Shut down together, since instance 0 may host the store that the others are still reading."""
        if self._channel is None:
            return
        if self._owns_process_group:
            dist.destroy_process_group()
        self._exchange(self._last_tag + 1, None, _ANSWER_SECONDS)
        self._channel.close()
        self._channel = None

    def fail(self, error: BaseException) -> BaseException:
        """Leave a run that raised `error` on this instance, and return the error to report."""
        if self._channel is None:
            return error
        is_torchs = isinstance(error, RuntimeError) and not isinstance(error, RunError)
        if is_torchs and _COLLECTIVE_ERROR.search(str(error)):
            error = self._explain_failed_collective(error)
        elif self._abort and not self._timed_out:
            failure = self._failure or _Failure(self.rank.index, isinstance(error, InputError))
            # Instance 0 keeps the store up until the others have read this.
            self._exchange(_STATUS_TAG, failure, 0 if self.rank.index else _ANSWER_SECONDS)
            return error
        if self._abort and self._timed_out:
            atexit.register(self._abort)  # by then the error has been printed
        return error

    def _explain_failed_collective(self, error: BaseException) -> Exception:
        statuses = self._exchange(_STATUS_TAG, None, _ANSWER_SECONDS)
        for status in filter(None, statuses.values()):
            return _Failure(*status).error()
        if len(statuses) == self.rank.world_size:
            return RunError(f"exchanging gradients failed, though every instance answers: {error}")
        return RunError(
            f"{self._missing(statuses)} has died, or sent no gradients for {self._timeout:g} s "
            "(benchmark.timeout_seconds)"
        )

    def _missing(self, values: Mapping[int, Any]) -> str:
        # An instance that lacks even its own value has lost the store, and so instance 0, which hosts it.
        missing = [index for index in range(self.rank.world_size) if index not in values] if values else [0]
        return ", ".join(f"instance {index}" for index in missing)

    def _exchange(self, tag: int, value: Any, timeout: float) -> dict[int, Any]:
        """Send `value`, and return the values by sender that arrive before the timeout or a failure."""
        values: dict[int, Any] = {}
        start = time.monotonic()

        def poll_store() -> None:
            with contextlib.suppress(RuntimeError):  # the store has closed
                self._poll(tag, value, values, start + timeout)

        if self.rank.over_mpi:
            self._poll(tag, value, values, start + timeout)
        else:
            # A call to a store whose host process is frozen never returns.
            thread = threading.Thread(target=poll_store, daemon=True)
            thread.start()
            thread.join(timeout + 1)
        arrived = dict(values)
        self._timed_out = len(arrived) < self.rank.world_size and time.monotonic() >= start + timeout
        return arrived

    def _poll(self, tag: int, value: Any, values: dict[int, Any], deadline: float) -> None:
        channel, start = self._channel, time.monotonic()
        assert channel is not None
        channel.send(tag, value)
        while len(values) < self.rank.world_size and time.monotonic() < deadline:
            for sender in set(range(self.rank.world_size)) - set(values):
                if channel.has_arrived(tag, sender):
                    values[sender] = channel.receive(tag, sender)
                elif self._abort and tag != _STATUS_TAG and channel.has_arrived(_STATUS_TAG, sender):
                    self._failure = _Failure(*channel.receive(_STATUS_TAG, sender) or (sender, False))
                    return
            # Backing off adds at most 5% to the wait.
            time.sleep(min((time.monotonic() - start) / 20, 0.02))
        channel.flush(deadline)


@contextlib.contextmanager
def joined(rank: RankInfo, timeout: float) -> Iterator[Group]:
    """The group of this process and the job's other instances, for one run."""
    group = _connect(rank, timeout) if rank.world_size > 1 else Group(rank, None, timeout)
    try:
        yield group
    except (Exception, SystemExit) as error:
        reported = group.fail(error)
        if reported is error:
            raise
        raise reported from None
    group.close()


def _connect(rank: RankInfo, timeout: float) -> Group:
    start_timeout = max(timeout, _START_SECONDS)
    try:
        if rank.over_mpi:
            return Group(rank, MpiChannel(rank, start_timeout), timeout)
        store, abort = rendezvous(rank, start_timeout)
        return Group(rank, StoreChannel(store, rank.index), timeout, abort)
    except (RuntimeError, OSError) as error:
        raise RunError(f"the {rank.world_size} instances could not connect to each other: {error}") from None
