"""LoRA and activation checkpointing. Both change the model in place, so its modules keep their names."""

from __future__ import annotations

import warnings
from typing import Any

from ipubench.errors import InputError
from ipubench.workloads.huggingface.architecture import Head
from ipubench.workloads.huggingface.keys import Lora

_ALL_LINEAR = "all-linear"
# With these, peft trains the new head as well as the adapters.
_CLASSIFIERS: dict[Head, dict[str, Any]] = {
    Head.TEXT_CLASSIFICATION: {"task_type": "SEQ_CLS"},
    Head.IMAGE_CLASSIFICATION: {"modules_to_save": ["classifier"]},
}


def add_lora(model: Any, head: Head, keys: Lora) -> None:
    try:
        import peft
    except ImportError as error:
        raise InputError(
            f"workload.lora.r needs the peft library ({error}); run `pip install peft`"
        ) from None
    targets = list(keys.target_modules)
    names = [f".{name}" for name, _ in model.named_modules()]
    # peft ignores a misspelt name as long as another one matches.
    for target in set(targets) - {_ALL_LINEAR}:
        if not any(name.endswith(f".{target}") for name in names):
            raise InputError(f"workload.lora.target_modules: no module is named {target}; {_choices(model)}")
    config = peft.LoraConfig(
        r=keys.r or 0,
        target_modules=_ALL_LINEAR if targets == [_ALL_LINEAR] else targets or None,
        **_CLASSIFIERS.get(head, {}),
    )
    choices = _choices(model)
    try:
        with warnings.catch_warnings():
            # peft sets this option itself for GPT-2's layers, and warns that it has.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            peft.get_peft_model(model, config)
    except ValueError as error:
        reason = str(error).splitlines()[0].rstrip(".:") if targets else "it has no default modules for it"
        raise InputError(
            f"workload.lora.target_modules: peft cannot adapt {type(model).__name__} ({reason}); {choices}"
        ) from error


def _choices(model: Any) -> str:
    linear = (
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
    )
    return f"give {_ALL_LINEAR}, or a list from [{', '.join(dict.fromkeys(linear))}]"


def checkpoint_activations(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(
            f"trainer.activation_checkpointing is true, but {type(model).__name__} does not support it"
        )
    # transformers 5 renamed the method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # Only reentrant checkpointing needs gradients for frozen embeddings, which would add to the arithmetic.
    if hasattr(model, "_require_grads_hook"):
        model.disable_input_require_grads()
