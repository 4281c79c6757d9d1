"""The tuned paths against the plain one. `Tuned` is what a GPU runs; here it runs on the CPU."""

from __future__ import annotations

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ipubench.probe.speedups import onednn_matmul
from ipubench.workloads.conformer.model import front_end_cpu
from ipubench.workloads.conformer.model.conformer import Conformer
from ipubench.workloads.conformer.model.plain import Plain
from ipubench.workloads.conformer.model.tuned import Tuned
from ipubench.workloads.conformer.model.tuned_cpu import TunedForCpu, dropout_mask
from tests.probe.speedups.products import needs_onednn, record_small_products
from tests.workloads.conformer.model.tiny import (
    DROPOUT_KEYS,
    loss_and_gradients,
    relative_error,
    tiny_config,
    varied_batch,
)

ARCHITECTURES = st.fixed_dictionaries(
    {
        "encoder.normalize_before": st.booleans(),
        "encoder.concat_after": st.booleans(),
        "decoder.normalize_before": st.booleans(),
        "decoder.concat_after": st.booleans(),
        "loss_fn.normalize_length": st.booleans(),
        "loss_fn.smoothing": st.sampled_from([0.1, 0.0]),
        "loss_weight.ctc_weight": st.sampled_from([0.3, 0.0, 1.0]),
        "encoder.output_size": st.sampled_from([16, 12]),
        "encoder.attention_heads": st.sampled_from([2, 1, 4]),
        "encoder.cnn_module_kernel": st.sampled_from([5, 1, 31]),
        "encoder.input_size": st.integers(7, 16),
        "encoder.max_len": st.integers(48, 70),
        "encoder.num_blocks": st.integers(1, 2),
    }
)


def twins(config, path):
    torch.manual_seed(0)
    plain, tuned = Conformer(config, Plain()), Conformer(config, path)
    tuned.load_state_dict(plain.state_dict())
    return plain, tuned


@pytest.mark.parametrize("path", [Tuned(), TunedForCpu()], ids=["gpu", "cpu"])
@settings(max_examples=25)
@given(changes=ARCHITECTURES, samples=st.integers(1, 4), seed=st.integers(0, 99))
def test_loss_and_gradients_are_the_plain_paths(path, changes, samples, seed):
    config = tiny_config(changes)
    batch = varied_batch(config, samples, seed)
    expected, found = (loss_and_gradients(model, batch) for model in twins(config, path))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_the_gpus_path_holds_under_autocast():
    config = tiny_config()
    batch = varied_batch(config, 4)
    plain, tuned = twins(config, Tuned())
    expected_loss, expected = loss_and_gradients(plain, batch)
    with torch.autocast("cpu", torch.bfloat16):
        loss, gradients = loss_and_gradients(tuned, batch)
    torch.testing.assert_close(loss, expected_loss, rtol=2e-2, atol=0)
    assert relative_error(gradients, expected) < 0.15


def test_the_front_end_adds_up_over_blocks(monkeypatch):
    monkeypatch.setattr(front_end_cpu, "_BLOCK_VALUES_PER_THREAD", 500)
    config = tiny_config()
    batch = varied_batch(config, 3)
    expected, found = (loss_and_gradients(model, batch) for model in twins(config, TunedForCpu()))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("path", [Plain(), Tuned(), TunedForCpu()], ids=["plain", "gpu", "cpu"])
@pytest.mark.parametrize("key", DROPOUT_KEYS)
def test_each_dropout_key_acts_in_training_only_and_follows_the_seed(path, key):
    config = tiny_config({key: 0.3})
    model, batch = Conformer(config, path), varied_batch(config, 2)

    def loss(seed):
        torch.manual_seed(seed)
        return model(*batch).item()

    assert loss(1) == loss(1) != loss(2)
    model.eval()
    assert loss(1) == loss(2)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.25, 0.5, 0.999])
def test_dropout_has_its_rate_and_independent_elements(rate):
    torch.manual_seed(0)
    count = 1_000_003
    dropped = dropout_mask(torch.empty(count), rate, ones_are="dropped")
    again = 1 - dropout_mask(torch.empty(count), rate, ones_are="kept")

    def happens_with(probability, events):
        error = math.sqrt(probability * (1 - probability) / len(events))
        return abs(events.double().mean() - probability) < 5 * error

    assert happens_with(rate, dropped) and happens_with(rate, again)
    assert happens_with(rate**2, dropped * again)
    for lag in (1, 2, 7, 8, 256, 2048):
        pairs = dropped[: count - count % (2 * lag)].view(-1, 2, lag)
        assert happens_with(rate**2, pairs.prod(1).flatten())


class PlainWithTunedMasks(Plain):
    def dropout(self, x, rate):
        return x * dropout_mask(x, rate, ones_are="kept") / (1 - rate) if rate else x


def test_with_the_same_masks_dropout_gives_the_plain_loss_and_gradients():
    config = tiny_config(dict.fromkeys(DROPOUT_KEYS, 0.2))
    batch, results = varied_batch(config, 3), []
    for path in (PlainWithTunedMasks(), TunedForCpu()):
        torch.manual_seed(0)
        results.append(loss_and_gradients(Conformer(config, path), batch))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@needs_onednn
@settings(max_examples=10)
@given(changes=ARCHITECTURES, rate=st.sampled_from([0.2, 0.0]))
def test_onednn_gives_the_plain_loss_and_gradients_and_shows_a_nan(changes, rate):
    config = tiny_config({**changes, **dict.fromkeys(DROPOUT_KEYS, rate)})
    batch = varied_batch(config, 3)
    torch.manual_seed(0)
    expected = loss_and_gradients(Conformer(config, PlainWithTunedMasks()), batch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(front_end_cpu, "_BLOCK_VALUES_PER_THREAD", 2000)
        products = record_small_products(patch)
        onednn_matmul.enable(force=True)
        try:
            torch.manual_seed(0)
            model = Conformer(config, TunedForCpu())
            torch.testing.assert_close(loss_and_gradients(model, batch), expected, rtol=1e-3, atol=1e-4)
            batch[1][0, 0, 0] = math.nan
            assert products and model(*batch).isnan()
        finally:
            onednn_matmul.disable()


@pytest.mark.parametrize("activation", [F.silu, F.relu])
def test_a_dropped_unit_is_exactly_zero_however_large(activation):
    torch.manual_seed(0)
    expand, out = nn.Linear(1, 1), nn.Linear(1, 1)
    for layer in (expand, out):
        nn.init.ones_(layer.weight)
        nn.init.zeros_(layer.bias)
    x = torch.full((10, 10, 1), 2.0**40, requires_grad=True)
    y = TunedForCpu().feed_forward(x, expand, activation, 0.5, out)
    y.sum().backward()
    assert y.unique().tolist() == [0, 2.0**41]
    assert torch.equal(x.grad, y / 2.0**40)
