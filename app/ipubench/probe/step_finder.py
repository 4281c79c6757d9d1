"""Decide which weight updates end a step."""

from __future__ import annotations

from typing import Any

import torch


class StepFinder:
    """Several optimizers that update after one batch make one step. It ends with the first of them."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        """The number of elements of each parameter that is being trained."""
        self._known: set[int] = set()
        self._stepped: set[int] = set()

    def ends_step(self, optimizer: Any, has_drawn: bool) -> bool:
        key = id(optimizer)
        if key not in self._known:
            self._known.add(key)
            self.sizes.update((id(parameter), parameter.numel()) for parameter in parameters_of(optimizer))
        is_new_step = has_drawn or not self._stepped or key in self._stepped
        self._stepped = {key} if is_new_step else self._stepped | {key}
        return is_new_step


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    if hasattr(optimizer, "param_groups"):
        return [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return list(optimizer.model.parameters())  # a PopTorch training model
