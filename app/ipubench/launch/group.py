"""The instances of a job, together: they exchange figures, and name one that is lost."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from dataclasses import asdict
from datetime import timedelta
from typing import Any, Iterator, Mapping

import torch.distributed as dist

from ipubench.errors import InputError, RunError
from ipubench.host.cores import CoreLimits, core_limits, core_share
from ipubench.launch.mailboxes import Mailbox, MpiMailbox, StoreMailbox
from ipubench.launch.rank import RankInfo

START_SECONDS = 60.0
"""The least time that instances get to start, however short the timeout."""
ROLL_CALL_SECONDS = 5.0
_ROLL_CALL = 0
_BROKEN_EXCHANGE = re.compile(r"gloo|nccl|ddp_comm_hooks", re.IGNORECASE)


class Group:
    def __init__(self, rank: RankInfo, mailbox: Mailbox | None, timeout: float) -> None:
        self.rank = rank
        self._mailbox = mailbox
        self._timeout = timeout
        self._meetings = 0
        self._owns_process_group = False

    def gather(self, occasion: str, value: Any = None) -> list[Any]:
        """Every instance's value, which must be plain data. Also a barrier."""
        if self._mailbox is None:
            return [value]
        timeout = self._timeout if self._meetings else max(self._timeout, START_SECONDS)
        self._meetings += 1
        values = self._collect(self._meetings, value, timeout)
        if len(values) < self.rank.world_size:
            raise RunError(
                f"{self._absent(values)} did not reach {occasion} within {timeout:g} s "
                "(benchmark.timeout_seconds), so it hangs or has died"
            )
        return [values[index] for index in range(self.rank.world_size)]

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
            self.leave()
            raise InputError("\n".join(differences[:8]))

    def core_share(self) -> int:
        """How many cores this instance has to itself, going by the affinity masks and CPU quotas of the
        instances on its host. Every instance must call this."""
        own = core_limits()
        ranks = self.gather("the division of the cores", asdict(own))
        return core_share(own, [CoreLimits(**limits) for limits in ranks])

    def start_process_group(self) -> None:
        """Bring up torch.distributed's default group, for DistributedDataParallel."""
        if self._mailbox is not None and not dist.is_initialized():
            self.gather("the start of training")
            dist.init_process_group(
                "gloo",
                store=self._mailbox.store(),
                rank=self.rank.index,
                world_size=self.rank.world_size,
                timeout=timedelta(seconds=self._timeout),
            )
            self._owns_process_group = True

    def leave(self) -> None:
        """Part in good order. Instance 0 may hold the store, so it goes last."""
        if self._mailbox is None:
            return
        if self._owns_process_group:
            dist.destroy_process_group()
        self._meetings += 1
        self._collect(self._meetings, None, ROLL_CALL_SECONDS)
        self._mailbox.close()

    def explain(self, error: Exception) -> RunError:
        """After an exchange of gradients broke, find out who is no longer there."""
        present = self._collect(_ROLL_CALL, None, ROLL_CALL_SECONDS)
        if len(present) == self.rank.world_size:
            return RunError(f"exchanging gradients failed, though every instance answers: {error}")
        return RunError(
            f"{self._absent(present)} has died, or gave no gradients for {self._timeout:g} s "
            "(benchmark.timeout_seconds)"
        )

    def _absent(self, present: Mapping[int, Any]) -> str:
        # Without even its own value back, this instance has lost the store, and so its holder.
        absent = [index for index in range(self.rank.world_size) if index not in present] if present else [0]
        return ", ".join(f"instance {index}" for index in absent)

    def _collect(self, number: int, value: Any, timeout: float) -> dict[int, Any]:
        mailbox = self._mailbox
        values: dict[int, Any] = {}
        assert mailbox is not None
        start = time.monotonic()

        def poll() -> None:
            mailbox.post(number, value)
            while len(values) < self.rank.world_size and time.monotonic() < start + timeout:
                for sender in range(self.rank.world_size):
                    if sender not in values and mailbox.has(number, sender):
                        values[sender] = mailbox.read(number, sender)
                time.sleep(min((time.monotonic() - start) / 20, 0.02))
            mailbox.flush(start + timeout)

        def poll_store() -> None:
            with contextlib.suppress(RuntimeError):
                poll()

        if self.rank.over_mpi:
            poll()
        else:
            # A call to a store whose holder is frozen never returns.
            thread = threading.Thread(target=poll_store, daemon=True)
            thread.start()
            thread.join(timeout + 1)
        return dict(values)


@contextlib.contextmanager
def joined(rank: RankInfo, timeout: float) -> Iterator[Group]:
    mailbox: Mailbox | None = None
    if rank.world_size > 1:
        patience = max(timeout, START_SECONDS)
        try:
            mailbox = MpiMailbox(rank, patience) if rank.over_mpi else StoreMailbox(patience)
        except (RuntimeError, OSError) as error:
            late = "instance 0 did not answer" if rank.index else "not every instance came"
            raise RunError(f"the {rank.world_size} instances could not meet, as {late}: {error}") from None
    group = Group(rank, mailbox, timeout)
    try:
        yield group
    except RuntimeError as error:
        if mailbox and not isinstance(error, RunError) and _BROKEN_EXCHANGE.search(str(error)):
            raise group.explain(error) from None
        raise
    group.leave()
