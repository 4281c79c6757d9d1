"""The reduced-class CTC loss, against the stand-in for the SDK."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ipubench.backends.ipu.ctc import ReducedClassCtc

FRAMES, CLASSES, MAX_LABELS = 12, 20, 4


def inputs(batch_size=2, classes=CLASSES):
    scores = torch.randn(FRAMES, batch_size, classes, requires_grad=True)
    labels = torch.randint(1, classes - 1, (batch_size, MAX_LABELS))
    return scores, labels, torch.full((batch_size,), FRAMES), torch.randint(MAX_LABELS + 1, (batch_size,))


def on_the_ipu(sdk, loss_function, *args, **kwargs):
    """The loss, and how many classes the IPU would copy to every tile for it."""
    with sdk.ops.tracing() as trace, ReducedClassCtc():
        return loss_function(*args, **kwargs), trace.ctc_classes


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    seed=st.integers(0, 1000),
    batch_size=st.integers(1, 4),
    blank=st.sampled_from([0, CLASSES - 1]),
    reduction=st.sampled_from(["sum", "mean"]),
    padding=st.sampled_from([-100, -1, 0, CLASSES]),
    too_short=st.booleans(),
)
def test_the_loss_and_its_gradient_are_torchs(sdk, seed, batch_size, blank, reduction, padding, too_short):
    torch.manual_seed(seed)
    scores, labels, frames, lengths = inputs(batch_size)
    labels[torch.arange(MAX_LABELS) >= lengths[:, None]] = padding
    frames[0] = 1 if too_short else FRAMES
    criterion = torch.nn.CTCLoss(blank, reduction, zero_infinity=too_short)
    loss, classes = on_the_ipu(sdk, criterion, scores.log_softmax(2), labels, frames, lengths)
    expected = criterion(scores.log_softmax(2), labels, frames, lengths)
    assert classes == [MAX_LABELS + 1] and torch.allclose(loss, expected)
    assert torch.allclose(torch.autograd.grad(loss, scores)[0], torch.autograd.grad(expected, scores)[0])


def test_float16_scores_give_a_float16_loss(sdk):
    scores, *rest = inputs()
    loss, _ = on_the_ipu(sdk, F.ctc_loss, scores.log_softmax(2).half(), *rest)
    assert loss.dtype == torch.float16
    assert loss.item() == pytest.approx(F.ctc_loss(scores.log_softmax(2), *rest).item(), rel=1e-2)


def test_other_calls_keep_poptorchs_own_path(sdk):
    scores, labels, frames, lengths = inputs()
    assert on_the_ipu(sdk, F.ctc_loss, scores, labels, frames.tolist(), lengths.tolist())[1] == [CLASSES]
    assert on_the_ipu(sdk, F.ctc_loss, *inputs(classes=4))[1] == [4]
    with pytest.raises(sdk.Error, match='reduction="none"'):
        on_the_ipu(sdk, F.ctc_loss, scores, labels, frames, lengths, reduction="none")
    with pytest.raises(sdk.Error, match="Unsupported shape"):
        on_the_ipu(sdk, F.ctc_loss, scores, labels.flatten(), frames, torch.full((2,), MAX_LABELS))


def test_conformer_medium_plans_for_its_labels_and_not_for_4233_classes(cli, sdk):
    # The real vocabulary, labels and pipeline, with thin layers so that a CPU is quick.
    thin = "--encoder.output_size=8", "--encoder.linear_units=8", "--decoder.linear_units=8"
    small = "--train_iterator.num_workers=0", "--ipu_options.gradient_accumulation=7"
    done = cli(
        "train", "--config=conformer_medium", "--compile-only", "--train_dataset.dtype=FLOAT32", *thin, *small
    )
    assert done.code == 0, done.err
    (executor,) = sdk.executors
    assert (executor.trace.ctc_classes, executor.trace.ipus) == ([49], [0, 1, 2, 3])


class OwnCtcModel(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layer = torch.nn.Linear(1, CLASSES)

    def forward(self, values, index):
        log_probs = self.layer(values.T.unsqueeze(2)).log_softmax(2)
        ones = torch.ones_like(index)
        return F.ctc_loss(log_probs, (index % 7 + 1).unsqueeze(1), ones * 3, ones)


def test_a_users_own_model_gets_it_too(cli, tiny, sdk):
    flags = "--workload.dataset=tests.user_code:Numbers", f"--workload.model={__name__}:OwnCtcModel"
    on_ipu = cli("train", "--config", tiny, *flags, "--benchmark.backend=ipu")
    assert sdk.executors[0].trace.ctc_classes == [2] and "reduced classes" in on_ipu.out
    assert on_ipu.json["losses"] == pytest.approx(
        cli("train", "--config", tiny, *flags).json["losses"], rel=1e-4
    )
