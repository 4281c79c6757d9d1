from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ipubench import load_config
from ipubench.workloads.conformer import costs
from ipubench.workloads.conformer.model import build_conformer
from tests.workloads.conformer.model.tiny import DROPOUT_KEYS, seeded_model, tiny_config, varied_batch

SHAPES = [
    {},
    {"encoder.concat_after": True, "decoder.normalize_before": False, "encoder.max_len": 200},
    {"decoder.concat_after": True, "encoder.normalize_before": False, "encoder.input_size": 41},
    {"encoder.num_blocks": 3, "decoder.num_blocks": 2, "encoder.linear_units": 256},
    {"decoder.vocab_size": 999},
]


class ProductCounter(TorchFunctionMode):
    """Counts each product once, and once more for each operand that needs a gradient."""

    flops = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.__name__.strip("_")
        if name in ("linear", "conv1d", "conv2d", "matmul"):
            inner = args[0].shape[-1] if name == "matmul" else args[1][0].numel()
            self.flops += 2 * result.numel() * inner * (1 + args[0].requires_grad + args[1].requires_grad)
        return result


def test_conformer_medium_has_graphcores_parameter_counts():
    model = build_conformer(load_config({}), tuned=False)
    parts = [sum(p.numel() for p in part.parameters()) for part in model.children()]
    assert parts == [32_663_040, 10_855_049, 1_087_881]
    assert costs.parameters(load_config({})) == sum(parts) == 44_605_970


@pytest.mark.parametrize("changes", SHAPES)
def test_parameters_and_flops_are_the_models(changes):
    config = tiny_config({**changes, "benchmark.path": "plain"})
    model, batch = seeded_model(config), varied_batch(config, 2)
    with ProductCounter() as counter:
        model(*batch)
    assert costs.parameters(config) == sum(parameter.numel() for parameter in model.parameters())
    assert costs.flops_per_sample(config) == counter.flops // 2


@pytest.mark.parametrize("path", ["plain", "tuned"])
@pytest.mark.parametrize("changes", SHAPES)
def test_the_activation_estimate_covers_what_a_pass_keeps(changes, path):
    config = tiny_config({**changes, **dict.fromkeys(DROPOUT_KEYS, 0.1), "benchmark.path": path})
    model = seeded_model(config)

    def kept_bytes(samples):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            model(*varied_batch(config, samples))
        return sum(storage.nbytes() for storage in storages.values())

    per_sample = (kept_bytes(4) - kept_bytes(2)) / 2
    assert per_sample <= costs.activation_bytes_per_sample(config, 4) <= 3.5 * per_sample


def test_subsampled_is_the_front_ends_length():
    front_end = seeded_model(tiny_config({"benchmark.path": "plain"})).encoder.embed
    for frames in range(7, 16):
        assert costs.subsampled(frames) == front_end(torch.zeros(1, frames, 12))[0].shape[1]


def test_costs_need_no_torch():
    code = "import sys, ipubench.workloads.conformer.costs; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(costs.__file__).parents[3]).returncode == 0
