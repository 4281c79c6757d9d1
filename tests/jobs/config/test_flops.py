"""Each expected count is worked out by hand: two FLOPs for a multiply-add, and as many again for each gradient."""

import copy
import json
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ipubench.probe.profiling import flops as counting
from ipubench.probe.profiling.flop_formulas import FORMULAS
from ipubench.probe.profiling.flops import FlopCounter, can_count_flops
from ipubench.probe.speedups import onednn_matmul
from tests.support import Processes, workload

needs_counter = pytest.mark.skipif(not can_count_flops(), reason="this torch has no FLOP counter")


def flops_of(forward, backward):
    return counting.count_flops(forward, backward).flops


def live(step, **options):
    counter = FlopCounter(**options)
    counter.start()
    try:
        step()
    finally:
        count = counter.stop()
    return count


@needs_counter
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_counts_the_same_whether_or_not_it_is_fused(dropout):
    q = torch.randn(2, 3, 16, 8, requires_grad=True)
    flops = flops_of(lambda: F.scaled_dot_product_attention(q, q, q, dropout_p=dropout).sum(), backward=True)
    assert flops == 3 * 2 * (2 * 2 * 3 * 16 * 16 * 8)


@needs_counter
@pytest.mark.parametrize(("layer", "positions"), [(nn.Conv2d, 6 * 6), (nn.ConvTranspose2d, 8 * 8)])
def test_a_depthwise_convolution(layer, positions):
    convolution, x = layer(4, 4, 3, groups=4), torch.randn(2, 4, 8, 8, requires_grad=True)
    assert flops_of(lambda: convolution(x).sum(), backward=True) == 3 * 2 * 2 * positions * 4 * 9


@needs_counter
def test_a_recurrent_layer_and_a_transformer_layer_in_eval_mode():
    x, lstm = torch.randn(2, 5, 8), nn.LSTM(8, 16, batch_first=True).eval()
    assert flops_of(lambda: lstm(x), backward=False) == 2 * 10 * 4 * 16 * (8 + 16)
    layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True).eval()
    assert flops_of(lambda: layer(x), backward=False) == 2 * 10 * (4 * 8 * 8 + 2 * 8 * 32 + 2 * 5 * 8)
    assert torch.backends.mkldnn.enabled


@needs_counter
def test_the_formulas_for_cudnn_s_recurrent_layers_agree_with_the_cpu_s_count():
    x, gru = torch.randn(100, 2, 8), nn.GRU(8, 16, num_layers=2, bidirectional=True)
    forward, backward = (
        FORMULAS[f"aten::_cudnn_rnn{end}"](None, x, [*gru.parameters()]) for end in ("", "_backward")
    )
    assert forward == flops_of(lambda: gru(x), backward=False)
    assert forward + backward == pytest.approx(flops_of(lambda: gru(x)[0].sum(), backward=True), rel=0.05)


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


class OwnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@needs_counter
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("linear", [torch.mm, OwnLinear.apply])
def test_recomputation_does_not_count(reentrant, linear):
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)

    def block(x):
        return linear(linear(x, weight).tanh(), weight).tanh()

    def forward():
        return checkpoint(block, checkpoint(block, x, use_reentrant=reentrant), use_reentrant=reentrant).sum()

    assert flops_of(forward, backward=True) == 4 * 3 * 2 * 4 * 8 * 8


@needs_counter
def test_the_products_of_a_gradient_penalty_are_not_taken_for_recomputation():
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)

    def penalty():
        return torch.autograd.grad((x @ weight).sum(), x, create_graph=True)[0].square().sum()

    # The forward pass, the input's gradient, and that product's gradient for the weight.
    assert flops_of(penalty, backward=True) == 3 * 2 * 4 * 8 * 8


@needs_counter
def test_frozen_weights_have_no_gradient_cost():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False))
    assert flops_of(lambda: model(torch.ones(4, 8)).sum(), backward=True) == (2 + 2) * 2 * 4 * 8 * 8


@needs_counter
def test_only_active_experts_count(cli):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    params = json.dumps({**sizes, **heads, "num_local_experts": 8, "num_experts_per_tok": 2})
    flags = "--workload.huggingface=mixtral", f"--workload.params={params}", "--workload.sequence_length=64"
    done = cli("train", *flags, "--benchmark.steps=1", "--train_iterator.num_workers=0")
    attention, router, experts = 4 * 128 * 128 + 2 * 64 * 128, 128 * 8, 2 * 3 * 128 * 256
    expected = 3 * 2 * 64 * (2 * (attention + router + experts) + 128 * 512)
    assert done.json["flops_per_sample"] == pytest.approx(expected, rel=1e-3)
    assert round(expected / 1e6, 1) == 239.9
    assert cli("plan", *flags).json["flops_per_sample"] in (None, done.json["flops_per_sample"])


@needs_counter
def test_live_steps_give_the_same_weights_and_random_numbers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.lstm = nn.Conv1d(5, 5, 3, padding=1), nn.LSTM(8, 8, batch_first=True)
            self.layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)

        def forward(self, x):
            return self.layer(self.lstm(self.convolution(x))[0]).square().mean()

    def train(model):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(2, 5, 8)).backward()
            optimizer.step()
        model.random_state = torch.get_rng_state()

    plain = Model()
    counted = copy.deepcopy(plain)
    train(plain)
    count = live(lambda: train(counted))
    assert all(map(torch.equal, plain.parameters(), counted.parameters()))
    assert torch.equal(plain.random_state, counted.random_state)
    convolution, lstm = 2 * 8 * 5 * 5 * 3, 10 * 4 * 8 * (8 + 8)
    transformer = 10 * (4 * 8 * 8 + 2 * 8 * 32 + 2 * 5 * 8)
    assert count.flops == pytest.approx(2 * 2 * (2 * convolution + 3 * lstm + 3 * transformer), rel=0.02)


@needs_counter
def test_a_teacher_in_inference_mode_counts_and_what_is_not_the_model_does_not():
    teacher, x, phases = nn.Linear(8, 8), torch.ones(4, 8), []

    def step():
        for phase in ("model", "optimizer"):
            phases.append(phase)
            with torch.inference_mode():
                teacher(x)

    assert live(step, is_model=lambda: phases[-1] == "model").flops == 2 * 4 * 8 * 8


@needs_counter
@pytest.mark.skipif(not onednn_matmul.is_available(), reason="this torch lacks oneDNN's operator")
def test_a_product_through_onednn_counts_once():
    x = torch.ones(256, 256)
    assert live(lambda: onednn_matmul.linear(x, x)).flops == 2 * 256**3
    onednn_matmul.enable(force=True)
    try:
        assert live(lambda: x @ x).flops == 2 * 256**3
    finally:
        onednn_matmul.disable()


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        output = torch.zeros_like(x)
        time.sleep(0.3)
        return output


@needs_counter
@pytest.mark.parametrize(
    ("hidden", "name"),
    [
        (OwnKernel.apply, "an autograd.Function"),
        (lambda x: torch.linalg.svd(torch.eye(600) + x.sum()), "aten::_linalg_svd"),
    ],
)
def test_much_time_without_a_formula_makes_the_count_unknown(hidden, name):
    x = torch.ones(4, 4)
    count = live(lambda: (hidden(x @ x), x + 1))
    assert count.flops is None and name in count.note and "without a FLOP formula" in count.note


@needs_counter
def test_a_sparse_product_is_not_counted_as_a_dense_one():
    graph, features = torch.eye(64).to_sparse(), torch.ones(64, 8)
    count = live(lambda: torch.mm(graph, features))
    assert not count.flops and "aten::mm" in count.uncounted


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch cannot run compiled code eagerly")
def test_compiled_code_is_unknown_unless_it_may_run_eagerly(tmp_path):
    script = """
import torch
from ipubench.probe.profiling.flops import FlopCounter
model, x = torch.compile(torch.nn.Linear(8, 8), backend="aot_eager", fullgraph=True), torch.ones(4, 8)
model(x)
for uncompile in (False, True):
    counter = FlopCounter(uncompile=uncompile)
    counter.start()
    model(x).sum().backward()
    print(counter.stop())
"""
    with Processes(tmp_path) as processes:
        code, output = processes.run([sys.executable, "-c", script])
    assert code == 0 and "torch.compile hides" in output and f"flops={2 * 2 * 4 * 8 * 8}," in output, output


class Checkpointed(nn.Sequential):
    def __init__(self, config):
        super().__init__(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
        self.checkpoints = config["workload"]["params"]["checkpoints"]

    def forward(self, x):
        layers = super().forward
        return (checkpoint(layers, x, use_reentrant=False) if self.checkpoints else layers(x)).mean()


class Rows(list):
    def __init__(self, config):
        super().__init__(torch.ones(16, 8))


@needs_counter
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_model_has_the_same_flops_with_activation_checkpointing(cli, tiny, checkpoints):
    names = f"--workload.model={__name__}:Checkpointed", f"--workload.dataset={__name__}:Rows"
    flags = "--config", tiny, *names, f"--workload.params.checkpoints={checkpoints}"
    assert cli("train", *flags).json["flops_per_sample"] == (2 + 3) * 2 * 8 * 8
    assert cli("plan", *flags).json["flops_per_sample"] == (2 + 3) * 2 * 8 * 8
