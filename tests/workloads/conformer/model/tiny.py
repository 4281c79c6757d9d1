"""A Conformer that trains in milliseconds, and batches of varied lengths for it."""

from __future__ import annotations

import torch

from ipubench import load_config
from ipubench.workloads.conformer.model import build_conformer

DROPOUT_KEYS = [
    "encoder.dropout_rate",
    "encoder.positional_dropout_rate",
    "encoder.attention_dropout_rate",
    "decoder.dropout_rate",
    "decoder.positional_dropout_rate",
    "decoder.self_attention_dropout_rate",
    "decoder.src_attention_dropout_rate",
]
TINY = {
    "encoder.input_size": 12,
    "encoder.output_size": 16,
    "encoder.attention_heads": 2,
    "encoder.linear_units": 24,
    "encoder.num_blocks": 1,
    "encoder.cnn_module_kernel": 5,
    "encoder.max_len": 63,
    "decoder.vocab_size": 11,
    "decoder.attention_heads": 4,
    "decoder.linear_units": 20,
    "decoder.num_blocks": 1,
    "decoder.max_len": 5,
    "train_iterator.batch_size": 2,
    "scheduler.warmup_steps": 4,
    **dict.fromkeys(DROPOUT_KEYS, 0.0),
}


def tiny_config(changes=None):
    return load_config({}, {**TINY, **(changes or {})})


def seeded_model(config):
    torch.manual_seed(0)
    return build_conformer(config, tuned=config.benchmark.path == "tuned")


def varied_batch(config, samples, seed=0):
    """Few labels are used, so that they recur. Every sample has frames enough for CTC."""
    draw = {"generator": torch.Generator().manual_seed(seed)}
    frames, tokens, eos = config.encoder.max_len, config.decoder.max_len, config.decoder.vocab_size - 1
    features = torch.randn(samples, frames, config.encoder.input_size, **draw).half()
    feature_length = torch.randint(8 * tokens, frames + 1, (samples,), **draw)
    target_length = torch.randint(1, tokens + 1, (samples,), **draw)
    position = torch.arange(tokens)
    labels = torch.randint(1, 4, (samples, tokens), **draw) * (position < target_length[:, None] - 1)
    target_in = torch.cat([torch.full((samples, 1), eos), labels[:, :-1]], 1)
    target_out = labels + eos * (position == target_length[:, None] - 1)
    keys = [f"utterance{index}" for index in range(samples)]
    return [keys, features, feature_length, target_in, target_out, target_length]


def loss_and_gradients(model, batch):
    model.zero_grad()
    loss = model(*batch)
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


def relative_error(ours, theirs):
    """Between two mappings of tensors, each taken as one long vector."""
    ours, theirs = (
        torch.cat([named[key].detach().flatten().cpu() for key in theirs]) for named in (ours, theirs)
    )
    return float((ours - theirs).norm() / theirs.norm())
