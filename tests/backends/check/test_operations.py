import pytest
import torch
import torch.nn.functional as F
from torch import arange, nn

from ipubench.backends.ipu.check import operators
from ipubench.backends.ipu.check.meta_model import MetaModel, build_without_weights
from ipubench.backends.ipu.check.record import Problems
from ipubench.backends.ipu.check.tracer import trace
from tests.backends.check import models
from tests.backends.check.models import IMAGE, ROWS, SEQUENCE, Case, classes

only_on_torch_2_0 = pytest.mark.skipif(
    not torch.__version__.startswith("2.0."), reason="needs PopTorch's torch"
)
ON_HOST = torch.tensor(3)


def problems_of(case, trains=True, dtype=torch.float32):
    """The certain problems and the unconfirmed ones."""
    problems = Problems()
    trace(MetaModel.of(case, dtype), case.inputs, trains, problems)
    return [problems.certain, problems.unconfirmed]


@pytest.mark.parametrize("name", models.COMPILE)
def test_what_poptorch_compiles(name):
    case = models.COMPILE[name]
    assert problems_of(case) == problems_of(case, trains=False, dtype=torch.float16) == [[], []]


@pytest.mark.parametrize("name", models.FAIL)
def test_what_poptorch_refuses(name):
    case, words = models.FAIL[name]
    (problem,), unconfirmed = problems_of(case)
    assert words in problem.what and not unconfirmed


@pytest.mark.parametrize("name", models.UNDECIDED)
def test_what_poptorchs_tests_leave_open(name):
    case, words = models.UNDECIDED[name]
    certain, (problem,) = problems_of(case)
    assert words in problem.what and not certain


def normalise_until_small(x):
    while (x * torch.rand(1)).sum() > 1:
        x = x / 2
    return x


def without_autocast(x):
    with torch.autocast(x.device.type, enabled=False):
        return x * 2


def store_a_triangle(x):
    y = torch.zeros_like(x)
    y[:2] = x.tril()[:2]
    return y


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case(lambda x: x if x.sum() > 0 else -x, ROWS), "branches"),
        (Case(normalise_until_small, ROWS), "branches"),
        (Case(lambda x: x * x.max().item(), ROWS), "Python number"),
        (Case(lambda x, length: x[:, : length.max()], ROWS, classes(3, 4) + 1), "bound of a slice"),
        (Case(lambda length: torch.arange(length.max()), classes(3, 4) + 1), "static shapes"),
        (Case(lambda x: x * len(x.tolist()), ROWS), "to the host"),
        (Case(lambda x: x * float(x.detach().cpu().numpy().sum()), ROWS), "to the host"),
        (Case(lambda x: x.nonzero(), ROWS), "nonzero"),
        (Case(lambda x: torch.where(x > 0), ROWS), "nonzero"),
        (Case(lambda x: x.masked_select(x > 0), ROWS), "masked_select"),
        (Case(lambda x: x.unique(), ROWS), "unique"),
        (Case(lambda x: x.tril(), ROWS), "tril except on constants"),
        (Case(store_a_triangle, ROWS), "tril"),
        (Case(lambda x: torch.fft.rfft(x).abs(), ROWS), "fft"),
        (Case(lambda x: torch.linalg.matrix_norm(x, 2), ROWS), "svd"),
        (Case(nn.HuberLoss(), ROWS, ROWS), "huber_loss"),
        (Case(nn.AdaptiveAvgPool2d(3), IMAGE), "divide"),
        (Case(nn.AdaptiveMaxPool2d(2), IMAGE), "adaptive_max_pool2d"),
        (Case(nn.LSTM(8, 4, 2, bidirectional=True), SEQUENCE), "num_layers > 1 and bidirectional"),
        (Case(nn.Embedding(9, 4, sparse=True), classes(9, 3)), "sparse=True"),
        (Case(nn.EmbeddingBag(9, 4), classes(9, 5), torch.tensor([0, 2])), "offsets"),
        (Case(nn.CrossEntropyLoss(torch.ones(6)), ROWS, classes(6, 4)), "class weights"),
        (Case(nn.CTCLoss(reduction="none"), *models.CTC_INPUTS), 'reduction="none"'),
        (Case(without_autocast, ROWS), "autocast"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_poptorchs_source_refuses(case, words):
    (problem,), unconfirmed = problems_of(case)
    assert words in problem.what and not unconfirmed


def only_off_the_ipu(x):
    return x if x.device.type == "ipu" else x.tril()


@pytest.mark.parametrize(
    "case",
    [
        Case(only_off_the_ipu, ROWS),
        Case(lambda x: torch.diagonal(x), ROWS),
        Case(nn.GRU(8, 4, 2), SEQUENCE),
        Case(nn.CrossEntropyLoss(label_smoothing=0.1), ROWS, classes(6, 4)),
        Case(lambda x: x * torch.equal(x, x), ROWS),
        Case(lambda x: (x.tril(), x @ x), ROWS),
        Case(lambda x: nn.utils.rnn.pack_padded_sequence(x, [5, 3]), SEQUENCE),
    ],
    ids=["device branch", "decomposed", "gru", "label smoothing", "equal", "broken", "packed"],
)
def test_what_is_only_likely_is_never_certain(case):
    certain, unconfirmed = problems_of(case)
    assert unconfirmed and not certain


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.tril(), x + 1)[1],
        lambda x: x * torch.ones_like(x).tril() * x.new_ones(4, 6).triu(),
        lambda x: x * torch.linspace(0, 1, 6).erfinv(),
        lambda x: x * ON_HOST.item() * int(torch.ones(1, device="cpu")),
        lambda x: x + ON_HOST.to(x.device) + torch.eye(4, 6).to(x),
        lambda x: x[[0, 2]][:, : x.shape[1] // 2],
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
        lambda x: x.repeat_interleave(2, 0),
        lambda x: x + torch.normal(0.0, 1.0, (4, 6)) + torch.zeros_like(ROWS) + torch.arange(ON_HOST * 2),
        lambda x: x * arange(3).sum().item(),
        lambda x: torch.normal(x, x) + x.clone().normal_(),
        lambda x: F.interpolate(x[None, None], size=(2, 3), mode="area"),
    ],
)
def test_what_poptorch_never_has_to_compile(function):
    assert problems_of(Case(function, ROWS)) == [[], []]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls, self.scale = nn.Linear(6, 6), 0, torch.tensor(2.0)
        self.register_buffer("seen", torch.zeros(()))
        self.through_closure = lambda x: self.linear(x)

    def forward(self, x):
        self.calls += 1
        self.seen += 1
        return torch.lerp(self.through_closure(x), x, self.scale.item())


def test_a_problem_has_its_module_its_line_and_a_replacement():
    (problem,), unconfirmed = problems_of(
        Case(build_without_weights(lambda: nn.Sequential(nn.ReLU(), Block())), ROWS)
    )
    line = Block.forward.__code__.co_firstlineno + 3
    assert problem.where == f"function.1 (Block), at {__file__}, line {line}"
    assert "lerp" in problem.what and "a + weight * (b - a)" in problem.fix and not unconfirmed


def test_a_repeated_block_reports_its_problem_once():
    (problem,), _ = problems_of(Case(nn.Sequential(Block(), Block(), Block()), ROWS))
    assert problem.where.startswith("function.0 (Block) and 2 more modules, at ")


def test_the_trace_changes_neither_the_model_nor_the_generator():
    block, state = Block(), torch.get_rng_state()
    problems_of(Case(nn.Sequential(block, Case(lambda x: x + torch.rand(6, device="cpu").to(x))), ROWS))
    assert (block.calls, block.seen) == (0, 0) and torch.equal(state, torch.get_rng_state())


def test_the_trace_leaves_torch_as_it_was_even_after_an_error():
    def patched():
        return torch.autocast.__init__, torch.distributions.Distribution._validate_args

    before = patched()
    _, (stopped,) = problems_of(Case(lambda x: x @ x, ROWS))
    assert "The trace stopped" in stopped.what and patched() == before


def test_only_a_factory_that_is_called_through_torch_makes_its_tensor_on_the_ipu():
    assert problems_of(Case(lambda x: x + torch.arange(6), ROWS)) == [[], []]
    (problem,), _ = problems_of(Case(lambda x: x + arange(6), ROWS))
    assert "on the host" in problem.what


def test_a_branch_on_the_batch_is_followed_as_it_really_goes():
    def model(x, mask):
        return x.tril() if (mask.float() * 2).sum() > 5 else x.triu()

    for mask, taken in ((torch.ones(3), "tril"), (torch.zeros(3), "triu")):
        (branch, operation), _ = problems_of(Case(model, ROWS, mask))
        assert "branches" in branch.what and taken in operation.what


def test_a_parameter_that_is_registered_twice_stays_one():
    def build():
        model, shared = nn.Module(), nn.Parameter(torch.zeros(3))
        model.first, model.second, model.huge = shared, shared, nn.Embedding(10**9, 10**3)
        return model

    model = build_without_weights(build)
    assert model.first is model.second and model.first.is_meta and model.huge.weight.is_meta


@only_on_torch_2_0
def test_torch_2_0_cannot_break_up_the_operators_that_are_called_certain():
    def needs_a_kernel(name):
        composite = (
            "CompositeImplicitAutograd",
            "CompositeExplicitAutograd",
            "CompositeExplicitAutogradNonFunctional",
        )
        return not any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in composite)

    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    required = {operators.plain_name(name[6:].partition(".")[0]) for name in names if needs_a_kernel(name)}
    assert (operators.NO_HANDLER | operators.DYNAMIC_SHAPE) - required == set()
    assert not operators.NO_HANDLER & operators.COMPILES


@only_on_torch_2_0
def test_torch_2_0_has_no_autocast_for_the_ipu():
    with pytest.raises(RuntimeError, match="device_type"):
        torch.autocast("ipu", enabled=False)


@pytest.mark.parametrize(
    ("before", "wanted", "given"),
    [
        ((17, 17), (65, 65), [64, 64]),
        ((8, 8), (16, 24), [16, 16]),
        ((8, 6), (12, 9), None),
        ((8, 8), (4, 4), None),
    ],
)
def test_a_bilinear_resize_is_a_problem_where_poptorch_would_miss_its_size(before, wanted, given):
    case = Case(lambda x: F.interpolate(x, size=wanted, mode="bilinear"), torch.rand(1, 2, *before))
    certain, unconfirmed = problems_of(case)
    assert len(certain) == bool(given) and not unconfirmed
    assert all(f"would give {given}" in problem.what for problem in certain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_replacement_for_nan_to_num_is_equal_to_it_and_compiles(dtype):
    (problem,), _ = problems_of(Case(torch.nan_to_num, ROWS))
    replacement = eval("lambda x: " + problem.fix[len("Use ") :].partition(". ")[0])
    values = torch.tensor([float("nan"), float("inf"), -float("inf"), 1.5], dtype=dtype)
    assert torch.equal(replacement(values), values.nan_to_num())
    assert problems_of(Case(replacement, ROWS)) == [[], []]
