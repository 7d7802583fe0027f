"""The Triton backend. On a GPU, the parity suites cover it like any other; here a CPU covers what it can."""

import gc
import importlib.util
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from dynquant_hf.format import WIDTHS, Layout, trellis
from dynquant_hf.kernels import ops, registry
from tests.kernels.conftest import Target
from tests.kernels.test_trellis import check_search
from tests.weights import decoded, random_packed, relative_error

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.fixture
def device():
    backend = registry.backends()["triton"]
    if "cpu" in backend.device_types:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU or the interpreter")
    return torch.device("cuda", 0)


@pytest.mark.parametrize("bits", WIDTHS)
def test_each_program(device, bits):
    index = WIDTHS.index(bits)
    encoding = "wide" if index % 2 else "compact"
    layout = Layout(9, 150, bits, (32, 64, 128, -1)[index % 4], encoding, index % 3 != 0, index > 3)
    weight = random_packed(layout, device=device)
    torch.testing.assert_close(ops.dequantize(weight, backend="triton"), decoded(weight))
    for m in (1, 7):
        x = torch.randn(m, 150, generator=torch.Generator().manual_seed(m)).to(device, torch.float16)
        assert relative_error(ops.matmul(x, weight, backend="triton"), x.float() @ decoded(weight).T) < 0.001


@pytest.mark.parametrize(("bits", "k", "m"), [(3, 300, 1), (5, 3, 4)])
def test_each_trellis_program(device, bits, k, m, monkeypatch):
    weight = random_packed(trellis.layout_of(4, k, bits), device=device)
    assert relative_error(ops.dequantize(weight, backend="triton"), decoded(weight)) < 1e-5
    x = torch.randn(m, k, generator=torch.Generator().manual_seed(m)).to(device, torch.float16)
    assert relative_error(ops.matmul(x, weight, backend="triton"), x.float() @ decoded(weight).T) < 0.001
    monkeypatch.setattr("dynquant_hf.kernels.triton.trellis.SEARCH_BYTES", 2 * 5 * 2**12 >> bits)  # two rows at a time
    check_search(Target("triton", device), "gaussian", 3, 5, bits)


@pytest.mark.parametrize(
    "layout", [Layout(8, 64, 4, 32, has_col_scale=True), trellis.layout_of(8, 64, 4)], ids=["affine", "trellis"]
)
def test_a_bound_product_equals_the_operator_and_holds_no_tensor(device, layout):
    weight = random_packed(layout, device=device)
    run = registry.resolve("triton", device).bind(weight)
    generator = torch.Generator().manual_seed(0)
    for shape, biased in [((1, 1), False), ((), False), ((1,), True), ((1,), True), ((2, 20), True)]:
        x = torch.randn(*shape, 64, generator=generator).to(device, torch.bfloat16)
        bias = x.flatten()[:8].clone() if biased else None
        assert torch.equal(run(x, bias), ops.matmul(x, weight, bias, "triton"))
    storage = weakref.ref(weight.codes.untyped_storage())
    del weight
    gc.collect()  # the interpreter leaves cycles
    assert storage() is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the GPU")
def test_under_the_interpreter():
    chosen = "triton_on_cpu and (test_gather and 4 or experts and 4-1-dtype2)"
    chosen = f"program or bound_product and affine or slabs or {chosen}"
    files = [__file__, str(Path(__file__).with_name("test_parity.py"))]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.kernels.interpreted", *files, "-k", chosen]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "12 passed" in result.stdout


def test_a_weight_of_several_slabs(device, monkeypatch):
    monkeypatch.setattr(registry.backends()["triton"], "slab_weights", 16 * 64)
    weight = random_packed(Layout(40, 64, 4, 32), device=device)
    x = torch.randn(70, 64, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    out = ops.matmul(x, weight, backend="triton")
    out.backward(out.detach())
    assert relative_error(out, x @ decoded(weight).T) < 1e-5
    assert relative_error(x.grad, out @ decoded(weight)) < 1e-5
