"""The user's own model, and checks that point at its code."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch

from ipubench.backends.batches import call_with
from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.workloads.custom import user_code as workload


def build_own_model(config: Config, reference: str) -> torch.nn.Module:
    model = workload.build(config, "workload.model")
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"workload.model: {reference} returned a {type(model).__name__}, not a torch.nn.Module"
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"workload.model: {reference} returned a model with no parameter to train")
    model.register_forward_hook(_loss_check(reference, model))
    return model


def check_fields(config: Config, model: torch.nn.Module, batch: Any) -> None:
    """Either side may be the user's: their batches must fit the Conformer, as ours must fit their model."""
    signature = inspect.signature(model.forward)
    try:
        call_with(signature.bind, batch)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(
            f"the fields of a batch from {config.workload.dataset or 'the built-in dataset'} do not fit "
            f"forward({names}) of {config.workload.model or 'the Conformer'}: {error}; "
            "see workload.dataset and workload.model"
        ) from None


def _loss_check(reference: str, model: torch.nn.Module) -> Callable[[Any, Any, Any], None]:
    code = getattr(model.forward, "__code__", None)
    where = f"\n  at {code.co_filename}, line {code.co_firstlineno}, in forward" if code else ""

    def check(_model: Any, _inputs: Any, loss: Any) -> None:
        if not (torch.is_tensor(loss) and loss.numel() == 1):
            found = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise InputError(
                f"workload.model: {reference}'s forward returned {found}, not a scalar loss{where}"
            )

    return check
