"""A loader's position, and its saved form for `state_dict`."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import Any, Mapping

import torch

from ipubench.loader.config import integer

VERSION = 1


@dataclass
class Position:
    """A position within an epoch. The iterator advances it as batches are consumed."""

    epoch: int
    batches: int = 0
    items: int = 0
    finished: bool = False
    generator: torch.Tensor | None = None  # the generator's state before the epoch was shuffled


def save(position: Position, epoch_is_fixed: bool, settings: dict[str, Any]) -> dict[str, Any]:
    """Return plain values only, which both JSON and `torch.load(weights_only=True)` accept."""
    generator = position.generator
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "epoch_pinned": epoch_is_fixed,
        "batches": position.batches,
        "items": position.items,
        "generator": None if generator is None else base64.b64encode(generator.numpy().tobytes()).decode(),
        "settings": settings,
    }


def load(state: Mapping[str, Any], settings: dict[str, Any]) -> tuple[Position, bool]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a DataLoader state: pass what state_dict() returned")
    if state["version"] != VERSION:
        raise ValueError(f"the state has version {state['version']!r}, and this release reads {VERSION}")
    try:
        differences = [
            f"{name} was {state['settings'][name]!r} and is now {value!r}"
            for name, value in settings.items()
            if state["settings"][name] != value
        ]
        epoch, batches, items = (integer(name, state[name], 0) for name in ("epoch", "batches", "items"))
        position, epoch_is_fixed = Position(epoch, batches, items), bool(state["epoch_pinned"])
        if state["generator"] is not None:
            position.generator = torch.tensor(list(base64.b64decode(state["generator"])), dtype=torch.uint8)
            torch.Generator().set_state(position.generator)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"the DataLoader state is damaged: {type(error).__name__}: {error}") from None
    if differences:
        raise ValueError(f"the state is from a different loader: {'; '.join(differences)}")
    return position, epoch_is_fixed
