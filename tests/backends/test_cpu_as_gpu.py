"""The parts of the shared step that only a GPU is given, run on the CPU."""

from __future__ import annotations

from functools import partial

import pytest
import torch

from ipubench.backends.batches import to_device
from ipubench.backends.eager import update
from ipubench.backends.eager.executor import EagerExecutor
from ipubench.backends.eager.model_runner import StepOptions
from tests.backends.training import OWN_MODEL, Regression, losses, points, train
from tests.workloads.conformer.model.tiny import relative_error, tiny_config

CPU = torch.device("cpu")
needs_float16 = pytest.mark.skipif(
    torch.__version__ < "2.4", reason="this torch has no FLOAT16 autocast on CPUs"
)


class AsGpu(EagerExecutor):
    def __init__(self, setup, **options):
        super().__init__(setup, StepOptions(CPU, "stand-in", 1, **options))

    def close(self):
        pass


def run(scale, steps, **options):
    config = tiny_config(
        {**OWN_MODEL, "optimizer.loss_scaling": scale, "ipu_options.gradient_accumulation": 2}
    )
    return train(config, [points(4)] * steps, Regression(), partial(AsGpu, **options))


@needs_float16
@pytest.mark.parametrize("fused", [False, True])
def test_float16_finds_its_scale_before_the_first_step_and_leaves_no_trace(fused):
    outcomes, model, facts = run(2.0**18, 3, compute_dtype=torch.float16, fused_optimizer=fused)
    expected, reference, _ = run(1, 3)
    assert len(model.calls) > len(reference.calls) + 2
    assert [outcome.applied for outcome in outcomes] == [1, 1, 1]
    assert losses(outcomes) == pytest.approx(losses(expected), rel=2e-2)
    assert model.norm.num_batches_tracked == reference.norm.num_batches_tracked
    assert facts.compute_dtype == "FLOAT16"


@needs_float16
def test_float16_goes_on_backing_off_from_a_scale_far_too_high():
    applied = [outcome.applied for outcome in run(2.0**30, 16, compute_dtype=torch.float16)[0]]
    assert (applied[0], applied[-1]) == (0, 1)


def test_the_scale_recovers_but_never_beyond_the_configured_one(monkeypatch):
    monkeypatch.setattr(update, "_RECOVERY_UPDATES", 2)
    model = torch.nn.Linear(1, 1, bias=False)
    updater = update.Updater(model, tiny_config().optimizer, CPU, fused=False, dynamic_scale=True)
    scales = []
    for gradient in (float("inf"), 1.0, float("nan"), 1.0, 1.0, 1.0, 1.0, 1.0, 1.0):
        model.weight.grad = torch.tensor([[gradient]])
        updater.update(0.1)
        scales.append(float(updater.scale))
    assert scales == [512, 512, 256, 256, 512, 512, 1024, 1024, 1024]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_dry_run_for_a_compiler_changes_nothing(mode, monkeypatch):
    # A real compilation takes longer than all these tests together; the GPU's tests make one.
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    outcomes, model, _ = run(1024, 3, compile_mode=mode)
    expected, reference, _ = run(1024, 3)
    assert len(model.calls) > len(reference.calls)
    assert losses(outcomes) == pytest.approx(losses(expected))
    assert relative_error(model.state_dict(), reference.state_dict()) < 1e-6


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    (moved,) = to_device([torch.nn.utils.rnn.pack_sequence([torch.ones(3, 2)])], torch.device("meta"))
    assert moved.data.is_meta and moved.batch_sizes.is_cpu
