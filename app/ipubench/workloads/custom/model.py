"""Building the user's own model, and checking what it returns."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch

from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.workloads.custom.user_code import Factory


def build_model(factory: Factory, config: Config) -> torch.nn.Module:
    model = factory.call(config)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"{factory} returned a {type(model).__name__}, not a torch.nn.Module")
    if not config.benchmark.trains:
        return model
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"{factory} returned a model with no parameter to train")
    model.register_forward_hook(_loss_hook(factory, model))
    return model


def _loss_hook(factory: Factory, model: torch.nn.Module) -> Callable[[Any, Any, Any], Any]:
    """A forward hook that replaces the output by its loss."""
    code = getattr(model.forward, "__code__", None)
    where = f"\n  at {code.co_filename}, line {code.co_firstlineno}, in forward" if code else ""

    def take_loss(_model: Any, _inputs: Any, output: Any) -> Any:
        loss = output.get("loss", output) if isinstance(output, Mapping) else getattr(output, "loss", output)
        if not (torch.is_tensor(loss) and loss.numel() == 1):
            returned = (
                f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            )
            raise InputError(
                f"{factory}'s forward returned {returned}, not a scalar loss, or an object or mapping with one "
                f"as `loss`{where}"
            )
        return loss

    return take_loss
