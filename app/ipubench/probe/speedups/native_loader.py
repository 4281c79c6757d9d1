"""Use ipubench's DataLoader, which assembles batches faster than torch's."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Iterator

from torch.utils.data import DataLoader

from ..places import is_users
from .proposal import Callee, Change, Proposal, Surveyed


def install(_: bool) -> None:
    def __new__(kind: type, *_args: Any, **_kwargs: Any) -> Any:
        """ipubench's loader is a subclass, so Python goes on to call its constructor."""
        if kind is DataLoader and is_users(sys._getframe(1).f_code.co_filename):
            kind = importlib.import_module("ipubench.loader").DataLoader
        return object.__new__(kind)

    DataLoader.__new__ = staticmethod(__new__)  # type: ignore[method-assign,assignment]


def propose(job: Surveyed) -> Iterator[Proposal]:
    loader = job.torch_loader
    if loader and loader.site and not loader.is_stream and "ipubench" in job.facts.modules:
        instruction = "Make the training loader with ipubench.DataLoader."
        edit = Callee(loader.site, "ipubench.DataLoader")
        # It cannot speed up the user's own code.
        yield Proposal(
            0.7 * job.share("library_loading"), [Change("native_loader", True, instruction, [edit], "order")]
        )
