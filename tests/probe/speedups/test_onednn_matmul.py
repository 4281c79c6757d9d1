"""oneDNN's products against torch's own, under everything that a training script does around them."""

import copy
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from ipubench.probe.speedups import onednn_matmul
from tests.probe.speedups.products import needs_onednn, record_small_products
from tests.support import Processes

pytestmark = needs_onednn

LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).t(),
    "offset": lambda rows, columns: torch.randn(columns + 3, rows)[3:].t(),
    "gaps": lambda rows, columns: torch.randn(rows, 2 * columns + 1)[:, 1::2],
    "padded": lambda rows, columns: torch.randn(rows, columns + 5)[:, :columns],
    "broadcast": lambda rows, columns: torch.randn(columns).expand(rows, columns),
}
layouts, sides = st.sampled_from(sorted(LAYOUTS)), st.integers(0, 70)


@pytest.fixture
def products(monkeypatch):
    onednn_matmul.enable(force=True)
    yield record_small_products(monkeypatch)
    onednn_matmul.disable()


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(sides, sides, sides, layouts, layouts, st.sampled_from([1, 0, 2.5]), st.sampled_from([1, -2]))
def test_any_shape_and_strides_give_the_product(products, rows, inner, columns, left, right, beta, alpha):
    torch.manual_seed(0)
    a, b = LAYOUTS[left](rows, inner), LAYOUTS[right](inner, columns)
    exact, before = a.double() @ b.double(), len(products)
    torch.testing.assert_close(a @ b, exact.float(), rtol=1e-4, atol=1e-4, check_stride=bool(exact.numel()))
    assert len(products) - before == (min(rows, inner, columns) >= 4)
    for bias in (torch.randn(2 * columns)[::2], torch.randn(rows, columns), torch.randn(1), torch.randn(())):
        expected = (beta * bias + alpha * exact).float()
        torch.testing.assert_close(
            torch.addmm(bias, a, b, beta=beta, alpha=alpha), expected, rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_batch_of_products(products, count):
    a, b = torch.randn(count, 20, 9).mT, torch.randn(20, count, 7).transpose(0, 1)
    torch.testing.assert_close(a @ b, (a.double() @ b.double()).float())
    assert len(products) == count


def test_lazily_negated_and_conjugated_views(products):
    z = torch.randn(8, 8, dtype=torch.complex64)
    torch.testing.assert_close(z.conj() @ z, z.conj().resolve_conj() @ z)
    torch.testing.assert_close(z.conj().imag @ z.real, -z.imag @ z.real)


def test_nan_and_infinity_reach_the_result(products):
    a = torch.ones(8, 8)
    a[0, 0], a[1, 0] = float("nan"), float("-inf")
    y = a @ torch.ones(8, 8)
    assert products and y[0].isnan().all() and y[1].isneginf().all() and y[2:].eq(8).all()


def test_bad_arguments_get_torchs_errors(products):
    square = torch.ones(8, 8)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        square @ torch.ones(9, 8)
    with pytest.raises(RuntimeError, match="must be a matrix"):
        torch.mm(square, torch.ones(8))
    with pytest.raises(RuntimeError, match=r"(?i)double"):
        square @ square.double()


def gradients(model, x, create_graph=False):
    return torch.autograd.grad(
        model(x).float().square().mean(), list(model.parameters()), create_graph=create_graph
    )


def penalty_gradients(model, x):
    penalty = sum(gradient.square().sum() for gradient in gradients(model, x, create_graph=True))
    return torch.autograd.grad(penalty, list(model.parameters()))


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return gradients(model, x)


def in_inference(model, x):
    with torch.inference_mode():
        return model(x)


def vectorised(model, x):
    return torch.vmap(model)(x)


def compiled(model, x):
    return gradients(torch.compile(model, backend="aot_eager", fullgraph=True), x)


def counted(model, x):
    with pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        gradients(model, x)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "use",
    [
        *(gradients, penalty_gradients, under_autocast, in_inference, vectorised, counted),
        pytest.param(compiled, marks=pytest.mark.slow),
    ],
)
def test_a_model_behaves_as_before(products, use):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.Linear(40, 6)), torch.randn(3, 20, 8)
    with_onednn, calls = use(copy.deepcopy(model), x), len(products)
    onednn_matmul.disable()
    torch.testing.assert_close(with_onednn, use(model, x))
    assert len(products) == calls and bool(calls) == (use is not under_autocast)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.1", reason="torch.compiler came with 2.1")
def test_the_kernels_are_not_compiled_with_a_models_eager_parts(products):
    eager, graphs = torch.compiler.disable(lambda x: x @ x, recursive=False), []
    model = torch.compile(
        lambda x: eager(x.sin()), backend=lambda graph, _inputs: graphs.append(graph) or graph
    )
    model(torch.ones(8, 8))
    assert products and len(graphs) == 1


@pytest.mark.parametrize(("side", "allowed", "calls"), [(512, True, 1), (64, True, 0), (512, False, 0)])
def test_only_large_products_use_it_and_torchs_switch_holds(monkeypatch, side, allowed, calls):
    seen, square = [], torch.ones(side, side)
    monkeypatch.setattr(onednn_matmul, "linear", lambda *arguments: seen.append(arguments) or square)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", allowed)
    onednn_matmul._mm(square, square)
    assert len(seen) == calls


@pytest.mark.parametrize(
    ("vendor", "family", "flags", "has_mkl", "is_faster"),
    [
        ("AuthenticAMD", 26, "avx2 avx512f", True, True),
        ("AuthenticAMD", 26, "avx2 avx512f", False, False),
        ("AuthenticAMD", 26, "avx2", True, False),
        ("AuthenticAMD", 25, "avx2 avx512f", True, False),
        ("GenuineIntel", 6, "avx2 avx512f", True, False),
    ],
)
def test_the_choice_follows_the_processor(monkeypatch, vendor, family, flags, has_mkl, is_faster):
    text = f"vendor_id\t: {vendor}\ncpu family\t: {family}\nflags\t\t: {flags}\n"
    monkeypatch.setattr(onednn_matmul, "Path", lambda _name: SimpleNamespace(read_text=lambda: text))
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: has_mkl)
    try:
        assert onednn_matmul.enable() == onednn_matmul.is_enabled() == is_faster
    finally:
        onednn_matmul.disable()


def test_without_the_operator_nothing_changes(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    monkeypatch.setattr(onednn_matmul, "is_available", onednn_matmul.is_available.__wrapped__)
    assert not onednn_matmul.enable(force=True) and not onednn_matmul.is_enabled()


@pytest.mark.slow
def test_a_copy_of_the_file_works_alone_and_prints_nothing(tmp_path):
    shutil.copy(onednn_matmul.__file__, tmp_path)
    script = """
import sys, torch, onednn_matmul
assert onednn_matmul.enable(force=True)
model = torch.nn.Linear(512, 512)
collate = lambda _: torch.eye(512) @ torch.eye(512)
for batch in torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=collate):
    model(batch).sum().backward()
assert model.weight.grad.eq(2).all() and "ipubench" not in sys.modules
"""
    with Processes(tmp_path) as processes:
        assert processes.run([sys.executable, "-c", script], PYTHONPATH=str(tmp_path)) == (0, "")
