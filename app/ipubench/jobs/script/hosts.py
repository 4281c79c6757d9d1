"""The ipubench commands that watch one job, one on each host or in each task, and what they tell each other.

The one that watches rank 0 leads. Each of the others talks only to it, in JSON, through a torch.distributed store
that the leader opens. When any of them fails, all report their state, and the leader names the cause.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections import Counter
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence, TypeVar

from ipubench.errors import InputError, RunError
from ipubench.launch.rank import RankInfo
from ipubench.probe.messages import Roster
from ipubench.results.packed import pack, unpack
from ipubench.results.rank import RankRecord

if TYPE_CHECKING:
    from ipubench.launch.channels import Channel

T = TypeVar("T")

_STATE, _VERDICT, _DONE = -1, -2, -3
"""Tags. Those of ordinary messages count up from 0."""
_PART_LETTERS = 2**21
"""torch's store refuses a value of over 8 MiB."""
_ANSWER_SECONDS = 15.0
"""For a live host to report its state. It may first wait 10 s for its script to exit."""
_CONNECT_SECONDS = 60.0
_MOST_NAMED = 4


class HostTrouble(Exception):
    """Another host has reported a failure, or no longer answers. `Hosts.fail` finds out which."""


class HostState(NamedTuple):
    """What a host reports when the run has failed."""

    error: str | None = None
    is_bad_input: bool = False
    is_own_fault: bool = False
    """False for a lost connection or a timeout, which another host may have caused."""
    collectives: Sequence[tuple[int, int]] = ()
    """How many collectives each rank has entered, and the rank."""


class Hosts:
    """Every host must call the same methods in the same order. On its own, a host only gets its values back."""

    def __init__(self) -> None:
        self.index, self.watchers = 0, [("", [0])]
        self._channel: Channel | None = None
        self._timeout = float("inf")
        self._sent = 0
        self._received: Counter[int] = Counter()

    @property
    def are_several(self) -> bool:
        return len(self.watchers) > 1

    def connect(self, roster: Roster, announce: Callable[[str], None], timeout: float) -> None:
        """The leader's `announce` passes the address of its store on to the others."""
        # torch's C++ side would warn about host names, which are not how the hosts find each other.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        from ipubench.launch.channels import StoreChannel
        from ipubench.launch.rendezvous import announced_store

        def broadcast(address: str | None) -> str:
            if address:
                announce(address)
            return address or roster.address or ""

        rank = RankInfo(index=roster.index, world_size=len(roster.watchers))
        store = announced_store(rank, _CONNECT_SECONDS, broadcast)
        self.index, self.watchers, self._timeout = roster.index, roster.watchers, timeout
        self._channel = StoreChannel(store, roster.index, "watch")

    def name(self, index: int) -> str:
        host, ranks = self.watchers[index]
        return f"host {host} ({f'ranks {ranks[0]} to {ranks[-1]}' if ranks[1:] else f'rank {ranks[0]}'})"

    def collect(self, value: Any, read: Callable[[Any], T]) -> list[T]:
        """The leader gets what `read` makes of each other host's value, one at a time. The others get nothing."""
        if self.index:
            self._send(value)
            return []
        return [read(self._receive(sender)) for sender in range(1, len(self.watchers))]

    def tell(self, value: Any = None) -> Any:
        """Returns the leader's value."""
        if self.index:
            return self._receive(0)
        if self.are_several:
            self._send(value)
        return value

    def agree(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Returns what the leader has made of all hosts' values. Tuples may arrive as lists."""
        others = self.collect(value, lambda received: received)
        return self.tell(None if self.index else combine([value, *others]))

    def check(self) -> None:
        """Call this now and then during a long wait."""
        senders = [0] if self.index else range(1, len(self.watchers))
        if senders and self._call(lambda channel: any(channel.has_arrived(_STATE, one) for one in senders)):
            raise HostTrouble

    def close(self) -> None:
        """The leader keeps its store open until the others have read its last message."""
        with contextlib.suppress(HostTrouble):
            if self.index:
                self._call(lambda channel: channel.send(_DONE, None))
            else:
                self._await_all(_DONE, range(1, len(self.watchers)), _ANSWER_SECONDS)

    def report(self, own: HostState) -> None:
        with contextlib.suppress(HostTrouble):
            self._call(lambda channel: channel.send(_STATE, own))

    def fail(self, own: HostState) -> Exception:
        """Leave a run that has failed here or elsewhere, and return the error to report."""
        self.report(own)
        try:
            verdict = self._await_verdict() if self.index else self._find_cause(own)
        except HostTrouble:
            verdict = None
        if own.is_own_fault:
            verdict = self._blame({self.index: own})
        message, is_bad_input = verdict or (f"{self.name(0)} has died, or no longer answers", False)
        return (InputError if is_bad_input else RunError)(message)

    def _await_verdict(self) -> Any:
        verdict = self._await_all(_VERDICT, [0], 2 * _ANSWER_SECONDS).get(0)
        self.close()
        return verdict

    def _find_cause(self, own: HostState) -> tuple[str, bool]:
        others = range(1, len(self.watchers))
        received = self._await_all(_STATE, others, _ANSWER_SECONDS)
        verdict = self._blame({0: own, **{index: HostState(*state) for index, state in received.items()}})
        self._call(lambda channel: channel.send(_VERDICT, verdict))
        self._await_all(_DONE, list(received), _ANSWER_SECONDS)
        return verdict

    def _blame(self, states: dict[int, HostState]) -> tuple[str, bool]:
        for index, state in states.items():
            if state.is_own_fault:
                return f"{self.name(index)}: {state.error}", state.is_bad_input
        if silent := [index for index in range(len(self.watchers)) if index not in states]:
            names = ", ".join(map(self.name, silent[:_MOST_NAMED])) + ", ..." * (len(silent) > _MOST_NAMED)
            return f"{names} has died, or no longer answers", False
        counts = sorted((*count, index) for index, state in states.items() for count in state.collectives)
        errors = [f"{self.name(index)}: {state.error}" for index, state in states.items() if state.error]
        if counts and counts[0][0] < counts[-1][0]:
            _, rank, index = counts[0]
            cause = (
                f"rank {rank} on host {self.watchers[index][0]} hangs: the others wait for it in a collective"
            )
            return "\n".join([cause, *errors[:1]]), False
        return next(
            iter(errors), f"the hosts did not all answer within {self._timeout:g} s (--timeout)"
        ), False

    def _send(self, value: Any) -> None:
        text = json.dumps(value)
        for start in range(0, len(text), _PART_LETTERS):
            part = text[start : start + _PART_LETTERS], start + _PART_LETTERS >= len(text)
            self._call(lambda channel: channel.send(self._sent, part))  # noqa: B023
            self._sent += 1

    def _receive(self, sender: int) -> Any:
        parts, is_last = [], False
        while not is_last:
            arrived = self._await_all(self._received[sender], [sender], self._timeout, self.check)
            if not arrived:
                raise HostTrouble
            self._received[sender] += 1
            part, is_last = arrived[sender]
            parts.append(part)
        return json.loads("".join(parts))

    def _await_all(
        self, tag: int, senders: Sequence[int], seconds: float, meanwhile: Callable[[], None] = lambda: None
    ) -> dict[int, Any]:
        """The values that arrive in time, by sender."""
        start, values = time.monotonic(), {}

        def poll(channel: Channel) -> None:
            for sender in senders:
                if sender not in values and channel.has_arrived(tag, sender):
                    values[sender] = channel.receive(tag, sender)

        while senders:
            self._call(poll)
            waited = time.monotonic() - start
            if len(values) == len(senders) or waited > seconds:
                break
            meanwhile()
            # Backing off adds at most 5% to the wait.
            time.sleep(min(waited / 20, 0.1))
        return values

    def _call(self, use: Callable[[Channel], T]) -> T:
        """A call to a store whose host is frozen or cut off never returns, so it runs in a thread."""
        channel, results = self._channel, []
        if channel is None:
            raise HostTrouble

        def call() -> None:
            with contextlib.suppress(RuntimeError):  # the store has closed
                results.append(use(channel))

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        thread.join(2 * _ANSWER_SECONDS)
        if not results:
            self._channel = None
            raise HostTrouble
        return results[0]


def merged(hosts: Hosts, own: Sequence[RankRecord]) -> list[RankRecord]:
    """The leader gets the records of all ranks, in their order. Another host gets its own back."""
    packed = [*map(pack, own)] if hosts.index else None
    others = hosts.collect(packed, lambda records: [*map(unpack, records)])
    if not others:
        return list(own)
    by_rank = {
        rank: record
        for (_, ranks), records in zip(hosts.watchers, [own, *others])
        for rank, record in zip(ranks, records)
    }
    return [by_rank[rank] for rank in sorted(by_rank)]
