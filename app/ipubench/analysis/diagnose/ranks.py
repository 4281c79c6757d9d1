"""The causes that lie between a job's ranks: a straggler, uneven work, and communication."""

from __future__ import annotations

from typing import Iterator

from ipubench.results.balance import UNEVEN_PERCENT, straggler_place
from ipubench.results.diagnosis import Cause
from ipubench.results.result import Balance

_MUCH_COMMUNICATION = 0.15
"""Of a step. Copying the gradients to and from their buckets alone takes some per cent."""
_FIXES = {
    "loader_wait": "Check that host's disk, network and free cores, and whether its shard holds costlier samples.",
    "other": "Look for work that only this rank does, such as logging or saving, and do it less often.",
}
_SLOW_DEVICE = "Check that device for throttling and other programs, and whether its batches are larger."


def rank_causes(balance: Balance | None) -> Iterator[Cause]:
    if balance is None:
        return
    gain = balance.even_gain_percent
    share, most = 100 * gain / (100 + gain), f"An even job would be at most {gain:.0f}% faster."
    if place := straggler_place(balance):
        yield Cause(
            kind="straggler",
            where=place,
            share_percent=share,
            what=f"The other ranks wait for it. {most}",
            fix=_FIXES.get(balance.phase or "", _SLOW_DEVICE),
        )
    elif gain >= UNEVEN_PERCENT:
        yield Cause(
            kind="uneven_ranks",
            where="a different rank in each step",
            share_percent=share,
            what=f"In every step the ranks wait for whichever is slowest. {most}",
            fix="Give the ranks batches of similar cost, such as texts of similar length, and cores of their own.",
        )
    if balance.communication_fraction and balance.communication_fraction >= _MUCH_COMMUNICATION:
        yield Cause(
            kind="communication",
            where="the collectives between ranks",
            share_percent=100 * balance.communication_fraction,
            what="Even the slowest rank waits this long, so no computation hides it.",
            fix="Accumulate more batches under no_sync(), or use a larger batch or a faster network.",
        )
