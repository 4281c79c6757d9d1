import copy

import pytest
import torch

from tests.backends.poptorch_contract.parts import Regression

NAMES = ["Adam", "AdamW", "SGD"]


@pytest.fixture
def model(poptorch):
    return Regression(lambda loss: poptorch.identity_loss(loss, "none"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"weight_decay": 0.5, "betas": (0.8, 0.9)}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_updates_match_torchs(poptorch, options, model, name, settings):
    reference, inputs = copy.deepcopy(model), torch.randn(4, 3)
    optimizer = getattr(poptorch.optim, name)(model.parameters(), lr=0.05, loss_scaling=8.0, **settings)
    assert isinstance(optimizer, getattr(torch.optim, name))
    executor = poptorch.trainingModel(model, options(accumulation=2), optimizer)
    plain = getattr(torch.optim, name)(reference.parameters(), lr=0.05, **settings)
    for _ in range(3):
        executor(inputs)
        plain.zero_grad()
        reference(inputs).backward()
        plain.step()
    assert torch.allclose(model.first.weight.detach(), reference.first.weight, atol=1e-4)


def test_the_gradient_norm_is_clipped(poptorch, options, model):
    def weights():
        return torch.cat([weight.detach().flatten() for weight in model.parameters()])

    before, optimizer = weights(), poptorch.optim.SGD(model.parameters(), lr=1.0, max_grad_norm=0.01)
    executor = poptorch.trainingModel(model, options(), optimizer)
    executor(torch.full((1, 3), 10.0))
    assert float((weights() - before).norm()) == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_a_new_learning_rate_needs_set_optimizer(poptorch, options, model, name):
    optimizer, inputs = getattr(poptorch.optim, name)(model.parameters(), lr=0.0), torch.ones(1, 3)
    executor = poptorch.trainingModel(model, options(), optimizer)
    first = executor(inputs)
    optimizer.param_groups[0]["lr"] = 0.01
    assert executor(inputs) == executor(inputs) == first
    executor.setOptimizer(optimizer)
    assert executor(inputs) == first != executor(inputs)


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        *((name, {"accum_type": torch.bfloat16}, AssertionError) for name in NAMES),
        *((name, {"lr": -1.0}, ValueError) for name in NAMES),
        *((name, {"weight_decay": -1.0}, ValueError) for name in NAMES),
        ("Adam", {"first_order_momentum_accum_type": torch.float64}, AssertionError),
        ("AdamW", {"second_order_momentum_accum_type": torch.float64}, AssertionError),
        ("SGD", {"velocity_accum_type": torch.float64}, AssertionError),
        ("Adam", {"momentum": 0.9}, TypeError),
        ("AdamW", {"momentum": 0.9}, TypeError),
        ("SGD", {"betas": (0.9, 0.99)}, TypeError),
        ("SGD", {"first_order_momentum_accum_type": torch.float16}, TypeError),
        ("SGD", {"nesterov": True}, ValueError),
    ],
)
def test_bad_arguments_are_refused(poptorch, model, name, arguments, error):
    with pytest.raises(error):
        getattr(poptorch.optim, name)(model.parameters(), **{"lr": 0.1, **arguments})


def test_only_sgd_has_no_default_learning_rate(poptorch, model):
    assert poptorch.optim.Adam(model.parameters()).param_groups[0]["lr"] == 1e-3
    assert poptorch.optim.AdamW(model.parameters()).param_groups[0]["weight_decay"] == 1e-2
    with pytest.raises(TypeError, match="lr"):
        poptorch.optim.SGD(model.parameters())


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_amsgrad_is_refused_when_the_model_is_wrapped(poptorch, options, model, name):
    optimizer = getattr(poptorch.optim, name)(model.parameters(), amsgrad=True)
    with pytest.raises(ValueError, match="amsgrad"):
        poptorch.trainingModel(model, options(), optimizer)


def test_which_of_torchs_optimizers_are_accepted(poptorch, options, model):
    with pytest.raises(AssertionError, match="Unsupported optimizer"):
        poptorch.trainingModel(model, options(), torch.optim.Adagrad(model.parameters()))
    executor = poptorch.trainingModel(model, options(), torch.optim.SGD(model.parameters(), lr=0.01))
    assert executor(torch.ones(1, 3)) > executor(torch.ones(1, 3))


def test_settings_must_be_plain_numbers(poptorch, options, model):
    optimizer = poptorch.optim.Adam(model.parameters(), lr=0.1)
    executor = poptorch.trainingModel(model, options(), optimizer)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
    with pytest.raises(AssertionError, match="Expected a number"):
        executor.setOptimizer(optimizer)
