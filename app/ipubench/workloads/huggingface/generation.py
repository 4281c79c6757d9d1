"""Generating text with transformers' own `generate`, as a model whose `forward` is one whole generation."""

from __future__ import annotations

import time
from typing import Any

import torch

from ipubench.backends.eager.inference import Generated
from ipubench.errors import InputError, RunError
from ipubench.workloads.huggingface.model_config import import_transformers

# Fields of a training batch, which `generate` would refuse or take for part of the prompt.
_TRAINING_FIELDS = ("labels", "decoder_input_ids", "decoder_attention_mask")
_CACHE_NAMES = ("cache", "past_key_values")


class Generator(torch.nn.Module):
    def __init__(self, model: Any, new_tokens: int) -> None:
        super().__init__()
        if not model.can_generate():
            raise InputError(f"benchmark.task is generate, but {type(model).__name__} cannot generate")
        self.model, self._new_tokens = model, new_tokens
        transformers, stored = import_transformers(), model.generation_config
        pad = stored.pad_token_id or 0
        start = stored.decoder_start_token_id
        # A new config, because the model's may ask for beams, sampling or penalties. With no eos token, no
        # sequence ends early.
        model.generation_config = transformers.GenerationConfig(
            max_new_tokens=new_tokens,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            pad_token_id=pad,
            decoder_start_token_id=pad if start is None else start,
            return_dict_in_generate=True,
        )
        if hasattr(stored, "return_legacy_cache"):
            model.generation_config.return_legacy_cache = False
        # Whisper wraps the general method in language detection and a loop over segments, steered by the tokens
        # that it generates. With random weights those mean nothing.
        is_whisper = model.config.model_type == "whisper"
        self._generate = (transformers.GenerationMixin if is_whisper else type(model)).generate

    def forward(self, **fields: Any) -> Generated:
        prompts = {name: field for name, field in fields.items() if name not in _TRAINING_FIELDS}
        if "input_features" in prompts:
            prompts["input_features"] = prompts["input_features"].to(self.model.dtype)
        clock = _TokenClock()
        output = self._generate(
            self.model, **prompts, generation_config=self.model.generation_config, streamer=clock
        )
        # A streamer is handed the prompt first.
        times = clock.times[1:]
        if len(times) != self._new_tokens:
            raise RunError(
                f"invalid run: generate took {len(times)} steps for workload.new_tokens {self._new_tokens}"
            )
        cache = next((field for name, field in output.items() if name in _CACHE_NAMES), None)
        return Generated(output.sequences, times, _cache_bytes(cache) or None)


class _TokenClock:
    """A streamer: `generate` hands it each step's tokens once they are on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _cache_bytes(node: Any) -> int:
    """The classes that hold a cache's tensors differ between models and between releases of transformers."""
    if isinstance(node, torch.Tensor):
        return node.numel() * node.element_size() if node.dim() > 1 else 0
    if "Cache" in type(node).__name__ or "Layer" in type(node).__name__:
        node = vars(node)
    if isinstance(node, dict):
        node = list(node.values())
    return sum(map(_cache_bytes, node)) if isinstance(node, (list, tuple)) else 0
