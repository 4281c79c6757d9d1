from __future__ import annotations

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ipubench.backends.schedule import learning_rate
from ipubench.workloads.conformer.model import build_conformer
from ipubench.workloads.conformer.model.layers import sinusoids
from tests.workloads.conformer.model.tiny import DROPOUT_KEYS, seeded_model, tiny_config, varied_batch

PLAIN = {"benchmark.path": "plain"}
# From PopTorch's list of supported operations, by the names that torch's Python functions have.
POPTORCH_OPERATIONS = {
    *("linear", "conv1d", "conv2d", "layer_norm", "embedding", "dropout", "matmul", "ctc_loss", "one_hot"),
    *("relu", "silu", "glu", "softmax", "log_softmax", "masked_fill", "logical_not", "sum", "mean"),
    *("add", "sub", "mul", "div", "neg", "lt", "le", "arange", "float", "long", "to"),
    *("cat", "reshape", "flatten", "transpose", "permute", "unsqueeze", "getitem"),
}


class Trace(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.__name__.strip("_")
        if name == "getitem":
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert all(isinstance(part, slice) for part in index), "only constant slices are supported"
        if name != "get":
            self.calls.append((name, getattr(result, "shape", None)))
        return result


@pytest.mark.parametrize("flipped", [False, True])
def test_the_plain_path_uses_only_poptorch_operations_with_static_shapes(flipped):
    flags = {f"{part}.concat_after": flipped for part in ("encoder", "decoder")}
    flags.update({"encoder.normalize_before": not flipped, "loss_fn.normalize_length": flipped})
    config = tiny_config({**PLAIN, **dict.fromkeys(DROPOUT_KEYS, 0.1), **flags})
    model, traces = seeded_model(config), []
    for seed in (0, 1):
        batch = varied_batch(config, 2, seed)
        with Trace() as trace:
            model(*batch)
        traces.append(trace.calls)
    assert {name for name, _ in traces[0]} - POPTORCH_OPERATIONS == set()
    assert traces[0] == traces[1]


def test_the_blocks_that_pipelines_name_are_called_in_order():
    config = tiny_config({**PLAIN, "encoder.num_blocks": 3})
    model, called = seeded_model(config), []
    for index, block in enumerate(model.encoder.encoders):
        block.register_forward_pre_hook(lambda *_, index=index: called.append(index))
    model(*varied_batch(config, 2))
    assert called == [0, 1, 2]


@pytest.mark.parametrize("normalize_length", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_loss_is_smoothed_kl_divergence_plus_ctc(normalize_length, smoothing):
    changes = {"loss_fn.normalize_length": normalize_length, "loss_fn.smoothing": smoothing}
    config = tiny_config({**PLAIN, **changes, "train_iterator.batch_size": 5})
    model, batch, seen = seeded_model(config), varied_batch(config, 5), {}
    for name in ("decoder", "ctc_head"):
        getattr(model, name).register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    loss = model(*batch)

    attention = ctc = 0
    for row, (frames, labels, tokens) in enumerate(zip(batch[2].tolist(), batch[4], batch[5].tolist())):
        target = torch.full((tokens, 11), smoothing / 10).scatter(1, labels[:tokens, None], 1 - smoothing)
        attention += F.kl_div(seen["decoder"][row, :tokens].log_softmax(-1), target, reduction="sum")
        log_probs = seen["ctc_head"][row, : math.ceil(frames / 4), None].log_softmax(-1)
        ctc += F.ctc_loss(log_probs, labels[None], [len(log_probs)], [tokens - 1], reduction="sum")
    expected = 0.7 * attention / (batch[5].sum() if normalize_length else 5) + 0.3 * ctc / 5
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize("path", ["plain", "tuned"])
def test_padding_in_targets_and_hidden_frames_do_not_reach_the_loss(path):
    # The depthwise convolution does see padding, so here it is one frame wide.
    config = tiny_config({"benchmark.path": path, "encoder.cnn_module_kernel": 1})
    model, batch = seeded_model(config), varied_batch(config, 6)
    keys, features, frames, target_in, target_out, tokens = batch
    padding = torch.arange(5) >= tokens[:, None]
    unseen = torch.arange(63) >= frames[:, None] + 6
    assert padding.any() and unseen.any()
    targets = target_in.masked_fill(padding, 7), target_out.masked_fill(padding, 2)
    changed = model(keys, features.masked_fill(unseen[..., None], 9.0), frames, *targets, tokens)
    torch.testing.assert_close(changed, model(*batch))


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch has no FLOAT16 kernels for the CPU")
def test_the_plain_path_stays_finite_in_float16():
    config = tiny_config(PLAIN)
    model, batch = seeded_model(config), varied_batch(config, 4)
    expected = model(*batch)
    batch[1] = batch[1].float()
    loss = model.half()(*batch)
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=1e-2, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_features_are_normalised_by_the_given_statistics():
    config = tiny_config()
    batch = varied_batch(config, 2)
    expected = seeded_model(config)(*batch)
    mean, deviation = np.linspace(-3, 3, 12), np.linspace(1, 4, 12)
    torch.manual_seed(0)
    model = build_conformer(config, tuned=True, cmvn=(mean, 1 / deviation))
    batch[1] = batch[1] * torch.tensor(deviation) + torch.tensor(mean)
    torch.testing.assert_close(model(*batch), expected)


@pytest.mark.parametrize("kind", ["xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal"])
def test_init_type_sets_the_weights_and_spares_the_norms(kind):
    model = seeded_model(tiny_config({"trainer.init_type": kind, "encoder.linear_units": 512}))
    branch = model.encoder.encoders[0].feed_forward
    weight = branch.layer.expand.weight.detach()
    deviation = math.sqrt(2 / (16 + 512 if "xavier" in kind else 16))
    assert float(weight.std()) == pytest.approx(deviation, rel=0.05)
    assert bool(weight.abs().max() < 1.74 * deviation) == ("uniform" in kind)
    assert not branch.layer.expand.bias.any()
    assert (branch.norm.weight == 1).all()


def test_the_position_table_alternates_sines_and_cosines():
    expected = [math.sin(3), math.cos(3), math.sin(0.03), math.cos(0.03)]
    assert sinusoids(4, 4)[0, 3].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("step", [0, 1, 97, 98, 99, 10_000])
def test_the_learning_rate_follows_the_warm_up_schedule(step):
    n = step + 2
    expected = 0.002 * 100**0.5 * min(n**-0.5, n * 100**-1.5)
    config = tiny_config({"scheduler.warmup_steps": 100})
    assert learning_rate(config.optimizer, config.scheduler, step) == pytest.approx(expected)
