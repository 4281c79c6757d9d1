"""Building a Hugging Face architecture with random weights."""

from __future__ import annotations

import copy
from typing import Any

import torch

from ipubench.errors import InputError
from ipubench.workloads.huggingface.architecture import Architecture, Head
from ipubench.workloads.huggingface.fine_tuning import add_lora, checkpoint_activations
from ipubench.workloads.huggingface.generation import Generator
from ipubench.workloads.huggingface.keys import HuggingFaceKeys
from ipubench.workloads.huggingface.model_config import KEY, import_transformers


def build_model(
    architecture: Architecture, keys: HuggingFaceKeys, *, task: str, eager: bool, checkpoints: bool
) -> torch.nn.Module:
    """Its `forward` returns the loss in training, the logits in inference, or else what it has generated."""
    trains = task == "train"
    if task == "generate" and not eager:
        raise InputError(
            "benchmark.task is generate, which an IPU cannot run: it needs a static graph, but transformers' "
            "generate is a Python loop whose cache grows with every token; set benchmark.backend to cpu or cuda, "
            "or benchmark.task to inference"
        )
    if checkpoints and not eager:
        raise InputError(
            "trainer.activation_checkpointing uses torch's checkpointing, which PopTorch does not compile; "
            "set it to false, or benchmark.backend to cpu or cuda"
        )
    transformers = import_transformers()
    auto_class = getattr(transformers, f"AutoModelFor{architecture.head.value}")
    # PopTorch has no handler for fused attention. Elsewhere None lets transformers choose.
    attention = None if eager else "eager"
    config = copy.deepcopy(architecture.config)
    try:
        model: Any = auto_class.from_config(
            config, attn_implementation=attention, trust_remote_code=keys.trust_remote_code
        )
    except Exception as error:
        raise InputError(
            f"{KEY}: {architecture.class_name} cannot be built from this config and workload.params: {error}"
        ) from error
    if getattr(model, "loss_type", "") is None and architecture.head is Head.CAUSAL_LM:
        # This is transformers' fallback too, but it would print a warning.
        model.loss_type = "ForCausalLM"
    if architecture.head is Head.WHISPER and trains and eager and torch.__version__ < "2.2":
        model.get_encoder().conv2.register_forward_hook(_with_channels_last)
    if keys.lora.r:
        add_lora(model, architecture.head, keys.lora)
    if checkpoints:
        checkpoint_activations(model)
    if task == "generate":
        return Generator(model.float(), keys.new_tokens)
    model.register_forward_hook(_loss if trains else _logits)
    built: torch.nn.Module = model.float()
    return built


def _with_channels_last(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
    """The same values, in a layout that keeps the GELU after this convolution away from oneDNN.

    Whisper permutes that GELU's output. Before torch 2.2, oneDNN's backward pass returns uninitialised memory for a
    permuted gradient.
    """
    return output.transpose(1, 2).contiguous().transpose(1, 2)


def _loss(_model: Any, _inputs: Any, output: Any) -> Any:
    if "loss" not in output:
        raise InputError(
            "the model returned no loss, because the batch has no labels; add a field named `labels`"
        )
    return output["loss"]


def _logits(_model: Any, _inputs: Any, output: Any) -> Any:
    return output["logits"]
