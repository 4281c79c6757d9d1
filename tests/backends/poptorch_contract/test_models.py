"""`trainingModel`, `inferenceModel`, and the checks that PopTorch makes in Python around a compiled model."""

import copy

import pytest
import torch

from tests.backends.poptorch_contract.parts import Function, Regression


@pytest.fixture
def model(poptorch):
    return Regression(lambda loss: poptorch.identity_loss(loss, "none"))


@pytest.mark.parametrize("replicas", [1, 2])
def test_training_returns_the_last_micro_batchs_loss_on_each_replica(poptorch, options, model, replicas):
    inputs = torch.randn(3, 3).repeat_interleave(replicas, 0)
    expected = float(model(inputs[-1:]).detach())
    executor = poptorch.trainingModel(model, options(accumulation=3, replicas=replicas))
    loss = executor(inputs)
    assert loss.shape == ((2,) if replicas == 2 else ()) and not loss.requires_grad
    assert loss.flatten().tolist() == pytest.approx([expected] * replicas, rel=1e-4)


def test_compiling_changes_no_weight(poptorch, options, model):
    before, executor = copy.deepcopy(model), poptorch.trainingModel(model, options())
    assert not executor.isCompiled()
    executor.compile(torch.ones(1, 3))
    assert executor.isCompiled() and torch.equal(model.first.weight.detach(), before.first.weight)


def test_inference_returns_every_sample_in_the_models_own_structure(poptorch, options):
    model = Function(lambda x, index: {"double": x * 2, "pair": (index + 1, x.sum(1))})
    output = poptorch.inferenceModel(model, options(iterations=3))(torch.ones(6, 2), torch.arange(6))
    assert output["double"].tolist() == [[2, 2]] * 6 and output["pair"][0].tolist() == [1, 2, 3, 4, 5, 6]
    assert output["pair"][0].dtype == torch.int32


def test_inference_leaves_the_model_in_its_mode(poptorch, options):
    dropout = torch.nn.Dropout(0.5)
    assert (poptorch.inferenceModel(dropout, options())(torch.ones(1, 100)) == 0).any()
    assert poptorch.inferenceModel(dropout.eval(), options())(torch.ones(1, 100)).all()


def test_inference_refuses_gradient_accumulation(poptorch, options, model):
    with pytest.raises(poptorch.Error, match="gradientAccumulation to 1"):
        poptorch.inferenceModel(model, options(accumulation=2))


@pytest.mark.parametrize("wrap", ["trainingModel", "inferenceModel"])
class TestEitherKind:
    def test_options_must_be_options(self, poptorch, model, wrap):
        with pytest.raises(poptorch.Error, match="Invalid type"):
            getattr(poptorch, wrap)(model, {"deviceIterations": 2})

    def test_the_batch_must_divide_into_micro_batches(self, poptorch, options, model, wrap):
        with pytest.raises(AssertionError, match="Invalid batch dimension"):
            getattr(poptorch, wrap)(model, options(iterations=2))(torch.ones(3, 3))

    @pytest.mark.parametrize(
        "later", [(torch.ones(4, 3), 2), (torch.ones(2, 3).half(), 2), (torch.ones(2, 3), 3)]
    )
    def test_later_inputs_must_match_the_first(self, poptorch, options, model, wrap, later):
        executor = getattr(poptorch, wrap)(model, options())
        executor(torch.ones(2, 3), 2)
        with pytest.raises(poptorch.Error, match="mismatch"):
            executor(*later)

    def test_an_offline_target_compiles_but_does_not_run(self, poptorch, model, wrap):
        executor = getattr(poptorch, wrap)(model, poptorch.Options().useOfflineIpuTarget())
        executor.compile(torch.ones(1, 3))
        with pytest.raises(AssertionError, match="offline device"):
            executor(torch.ones(1, 3))
        executor.destroy()
        assert not executor.isCompiled()

    def test_forward_may_not_reassign_a_buffer(self, poptorch, options, model, wrap):
        model.first.register_buffer("calls", torch.zeros(1))
        model.first.register_forward_pre_hook(lambda layer, _: setattr(layer, "calls", layer.calls + 1))
        with pytest.raises(poptorch.Error, match="reassigned"):
            getattr(poptorch, wrap)(model, options()).compile(torch.ones(1, 3))


def test_a_model_trains_under_one_wrapper_at_a_time(poptorch, options, model):
    executor = poptorch.trainingModel(model, options())
    executor.compile(torch.ones(1, 3))
    with pytest.raises(RuntimeError, match="already been wrapped"):
        poptorch.trainingModel(model, options())
    executor.destroy()
    assert poptorch.trainingModel(model, options())(torch.ones(1, 3)) > 0


def test_a_module_starts_one_block_and_stays_itself(poptorch, model):
    assert poptorch.BeginBlock(model.second, ipu_id=1) is model.second
    with pytest.raises(poptorch.Error, match="already been assigned"):
        poptorch.BeginBlock(model.second, ipu_id=2)
    with pytest.raises(poptorch.Error, match="not an instance"):
        poptorch.BeginBlock("second", ipu_id=1)


def test_identity_loss_needs_a_known_reduction(poptorch):
    losses = torch.tensor([1.0, 3.0])
    assert [poptorch.identity_loss(losses, how).tolist() for how in ("sum", "mean", "none")] == [4, 2, [1, 3]]
    with pytest.raises(AssertionError, match="Unsupported reduction"):
        poptorch.identity_loss(losses, "Sum")


@pytest.mark.parametrize(
    "attributes", [{1: 1}, {"a": None}, {"a": torch.tensor(1)}, {"a": [1, 1.5]}, {"a": "é"}, {"é": 1}]
)
def test_custom_op_checks_its_attributes(poptorch, attributes):
    with pytest.raises(ValueError, match=r"[Aa]ttribute|ASCII"):
        poptorch.custom_op([torch.ones(1)], "Ctc", "ai.graphcore", 1, [torch.ones(1)], attributes)
