"""Each expected count is worked out by hand: two FLOPs for a multiply-add, and as many again for each gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ipubench.jobs.config.flops import can_count_flops, count_flops
from tests.support import workload

needs_counter = pytest.mark.skipif(not can_count_flops(), reason="this torch has no FLOP counter")


@needs_counter
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_counts_the_same_whether_or_not_it_is_fused(dropout):
    q = torch.randn(2, 3, 16, 8, requires_grad=True)
    flops = count_flops(
        lambda: F.scaled_dot_product_attention(q, q, q, dropout_p=dropout).sum(), backward=True
    )
    assert flops == 3 * 2 * (2 * 2 * 3 * 16 * 16 * 8)


@needs_counter
@pytest.mark.parametrize(("layer", "positions"), [(nn.Conv2d, 6 * 6), (nn.ConvTranspose2d, 8 * 8)])
def test_a_depthwise_convolution(layer, positions):
    convolution, x = layer(4, 4, 3, groups=4), torch.randn(2, 4, 8, 8, requires_grad=True)
    assert count_flops(lambda: convolution(x).sum(), backward=True) == 3 * 2 * 2 * positions * 4 * 9


@needs_counter
def test_a_recurrent_layer_and_a_transformer_layer_in_eval_mode():
    x, lstm = torch.randn(2, 5, 8), nn.LSTM(8, 16, batch_first=True).eval()
    assert count_flops(lambda: lstm(x), backward=False) == 2 * 10 * 4 * 16 * (8 + 16)
    layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True).eval()
    assert count_flops(lambda: layer(x), backward=False) == 2 * 10 * (4 * 8 * 8 + 2 * 8 * 32 + 2 * 5 * 8)
    assert torch.backends.mkldnn.enabled


def test_a_users_model_gets_its_flops_or_unknown(cli, tiny):
    done = cli("train", "--config", tiny, *workload("Numbers", "Linear"))
    if can_count_flops():
        assert done.json["flops_per_sample"] == 12 and "MFU" in done.out and "estimate" not in done.out
    else:
        assert done.json["flops_per_sample"] is done.json["tflops"] is None and "unknown GFLOP" in done.out


@needs_counter
def test_flops_of_varied_batches_are_called_an_estimate(cli, tiny):
    done = cli("train", "--config", tiny, *workload("Sentences", "Classifier"))
    tokens = done.json["padded_tokens_per_sec"] / done.json["samples_per_sec"]
    assert done.json["flops_per_sample"] == round(3 * 2 * 4 * tokens) and "an estimate from 5" in done.out
