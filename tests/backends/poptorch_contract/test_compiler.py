"""Rules that PopTorch and PopART enforce in C++. Only a run with the Poplar SDK confirms these."""

import pytest
import torch
import torch.nn.functional as F

from tests.backends.poptorch_contract.parts import Function, Regression

CTC = {"enableReducedClassesInLabel": 1, "reduction": "Sum", "blank": 0, "outDataType": 0}


@pytest.fixture
def model(poptorch):
    return Regression(lambda loss: poptorch.identity_loss(loss, "none"))


def test_training_needs_exactly_one_final_loss(poptorch, options):
    def mark(loss):
        return poptorch.identity_loss(loss, "none")

    def train(finish):
        return poptorch.trainingModel(Regression(finish), options())(torch.ones(1, 3))

    with pytest.raises(poptorch.Error, match="Couldn't find a loss"):
        train(lambda loss: loss)
    with pytest.raises(poptorch.Error, match="Multiple independent losses"):
        train(lambda loss: (mark(loss * 2), mark(loss * 3)))
    assert train(lambda loss: mark(mark(loss * 2) + 1)) > 1


@pytest.mark.parametrize(
    ("wrap", "count", "least"), [("trainingModel", "accumulation", 3), ("inferenceModel", "iterations", 2)]
)
def test_a_pipeline_needs_enough_micro_batches(poptorch, options, model, wrap, count, least):
    poptorch.BeginBlock(model.second, ipu_id=1)
    too_few = getattr(poptorch, wrap)(model, options(**{count: least - 1}))
    with pytest.raises(poptorch.Error, match="number of pipeline stages"):
        too_few.compile(torch.ones(6, 3))
    other = Regression(model.finish)
    poptorch.BeginBlock(other.second, ipu_id=1)
    assert getattr(poptorch, wrap)(other, options(**{count: least}))(torch.ones(6, 3)).isfinite().all()


def test_sharded_stages_need_no_extra_micro_batches(poptorch, options, model):
    poptorch.BeginBlock(model.second, ipu_id=1)
    sharded = options().setExecutionStrategy(poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement))
    assert poptorch.inferenceModel(model, sharded)(torch.ones(6, 3)).isfinite().all()


@pytest.mark.parametrize(("setter", "value"), [("useIpuId", 0), ("useIpuModel", True)])
def test_an_offline_target_excludes_a_device_id_and_the_simulator(poptorch, model, setter, value):
    options = getattr(poptorch.Options().useOfflineIpuTarget(), setter)(value)
    with pytest.raises(poptorch.Error, match="not supported"):
        poptorch.trainingModel(model, options).compile(torch.ones(1, 3))


def test_an_optimizer_setting_left_to_its_default_cannot_change(poptorch, options, model):
    optimizer = poptorch.optim.Adam(model.parameters())
    executor = poptorch.trainingModel(model, options(), optimizer)
    executor(torch.ones(1, 3))
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(poptorch.Error):
        executor.setOptimizer(optimizer)


@pytest.fixture
def ctc_inputs():
    return [
        torch.randn(9, 2, 7).log_softmax(2),
        torch.randint(1, 7, (2, 3)),
        torch.tensor([9, 8]),
        torch.tensor([3, 2]),
    ]


@pytest.fixture
def run_ctc(poptorch, options):
    def run(inputs, attributes):
        def loss(*inputs):
            examples = [torch.zeros((), device=inputs[0].device), inputs[0]]
            return poptorch.custom_op(list(inputs), "Ctc", "ai.graphcore", 1, examples, attributes)[0]

        return poptorch.inferenceModel(Function(loss), options())(*inputs)

    return run


@pytest.mark.parametrize("reduction", ["Sum", "Mean"])
def test_poparts_ctc_computes_torchs_loss(run_ctc, ctc_inputs, reduction):
    expected = F.ctc_loss(*ctc_inputs, reduction=reduction.lower())
    assert float(run_ctc(ctc_inputs, {**CTC, "reduction": reduction})) == pytest.approx(
        float(expected), rel=1e-3
    )


@pytest.mark.parametrize("missing", ["reduction", "blank", "outDataType"])
def test_poparts_ctc_needs_its_attributes(poptorch, run_ctc, ctc_inputs, missing):
    with pytest.raises(poptorch.Error):
        run_ctc(ctc_inputs, {key: value for key, value in CTC.items() if key != missing})


def test_poparts_ctc_has_its_own_names_for_reductions(poptorch, run_ctc, ctc_inputs):
    with pytest.raises(poptorch.Error):
        run_ctc(ctc_inputs, {**CTC, "reduction": "sum"})


@pytest.mark.parametrize(
    ("position", "change"),
    [(1, torch.flatten), (1, torch.Tensor.float), (2, torch.Tensor.float), (3, torch.atleast_2d)],
)
def test_poparts_ctc_checks_its_inputs(poptorch, run_ctc, ctc_inputs, position, change):
    ctc_inputs[position] = change(ctc_inputs[position])
    with pytest.raises(poptorch.Error):
        run_ctc(ctc_inputs, CTC)
