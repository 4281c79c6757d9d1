"""PopTorch's optimizers, from the `optimizer` section."""

from __future__ import annotations

from typing import Any

import torch

from ipubench.backends.ipu.sdk import import_poptorch
from ipubench.config.training_keys import Optimizer


def build_optimizer(model: torch.nn.Module, keys: Optimizer, learning_rate: float, dtype: torch.dtype) -> Any:
    optim = import_poptorch().optim
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    shared = {
        "lr": learning_rate,
        "weight_decay": keys.decay,
        "loss_scaling": keys.loss_scaling,
        "max_grad_norm": float("inf") if keys.max_grad_norm is None else keys.max_grad_norm,
        "accum_type": dtype,
    }
    if keys.name == "sgd":
        return optim.SGD(parameters, momentum=keys.momentum, **shared)
    return (optim.AdamW if keys.name == "adamw" else optim.Adam)(parameters, **shared)
