"""Give torch fewer threads, where they and the loader's workers outnumber the cores."""

from __future__ import annotations

import torch

_before: list[int] = []


def enable(threads: int) -> None:
    _before.append(torch.get_num_threads())
    torch.set_num_threads(threads)


def disable() -> None:
    torch.set_num_threads(_before.pop())
