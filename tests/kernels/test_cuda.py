"""What only a GPU can show: streams, graphs, devices, and the launch shapes that large layers get."""

import os
import subprocess
import sys
from itertools import product

import pytest
import torch

from dynquant_hf.format import GROUP_SIZES, WIDTHS, Layout, trellis
from dynquant_hf.kernels import ops, registry
from dynquant_hf.kernels.cuda import launch
from dynquant_hf.kernels.search import Search, search_grids
from dynquant_hf.kernels.step import Product
from tests.kernels.conftest import Target
from tests.kernels.test_parity import DTYPES, check_matmul, randn
from tests.kernels.test_step import Maker, check_product, coded
from tests.weights import decoded, random_packed, relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# One for each of the decode kernel, its two wider forms, the tiled kernel and the dense product.
ROWS = (1, 7, 12, 70, 3000)


@pytest.fixture(params=["cuda_on_cuda"])
def gpu():
    return Target("cuda", torch.device("cuda", 0))


@pytest.fixture(params=["affine", "trellis"])
def layout_of(request):
    """Makes a layout of either encoding, from the arguments of `Layout`."""

    def coded(n, k, bits, *_, experts=1, **__):
        return trellis.layout_of(n, k, bits, experts)

    return coded if request.param == "trellis" else Layout


def routed_product(x, experts, weight):
    bank = decoded(weight).unflatten(0, (weight.layout.experts, -1))
    inside = (experts >= 0) & (experts < len(bank))
    return torch.einsum("tk,tsnk->tsn", x.double(), bank[experts * inside].double()) * inside[..., None]


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(("n", "k"), [(2130, 1184), (200, 14368), (4608, 1024), (20001, 416)])
def test_large_layers(gpu, n, k, bits):
    """Several tiles in a block, x staged in chunks, K split between blocks, and rows that start at any word."""
    for index, m in enumerate((1, 2, 3, 8, 9, 16, 17, 64, 100, 300), start=bits):
        encoding = "wide" if index % 5 == 0 else "compact"
        layout = Layout(n, k, bits, GROUP_SIZES[index % 4], encoding, index % 3 > 0, has_perm=index % 7 < 2)
        weight = random_packed(layout, device=gpu.device)
        for dtype in DTYPES:
            check_matmul(gpu, weight, randn(gpu, m, k, dtype=dtype), randn(gpu, n, dtype=dtype) / 10)


@pytest.mark.parametrize("bits", trellis.WIDTHS)
@pytest.mark.parametrize(("n", "k"), [(2130, 1184), (200, 14368), (4608, 1024), (20001, 416), (20, 120000)])
def test_large_trellis_layers(gpu, n, k, bits):
    """The last is too wide for shared memory, even for one row."""
    weight = random_packed(trellis.layout_of(n, k, bits), device=gpu.device)
    for index, m in enumerate((1, 2, 4, 7, 9, 32, 64, 100, 300, 800), start=bits):
        dtype = DTYPES[index % 3]
        check_matmul(gpu, weight, randn(gpu, m, k, dtype=dtype), randn(gpu, n, dtype=dtype) / 10)


@pytest.mark.parametrize("tokens", [1, 100])
def test_a_routed_trellis_input_may_pass_the_range_of_float16_when_rotated(gpu, tokens):
    weight = random_packed(trellis.layout_of(32, 256, 4, experts=2), device=gpu.device)
    weight.row_scale[:, 1] -= 2  # a sixteenth, so that the products fit
    x = (weight.col_scale.view(torch.bfloat16)[:256].sign().T * 30000).half().repeat(tokens, 1)
    experts = torch.zeros(tokens, 1, dtype=torch.long, device=gpu.device)
    out = ops.expert_matmul(x, experts, weight, "cuda")
    assert relative_error(out, routed_product(x, experts, weight)) < gpu.tolerance(x.dtype)


@pytest.mark.parametrize("bits", WIDTHS)
def test_one_or_two_rows(gpu, bits):
    """Their kernel multiplies codes plus a large constant, which inputs of one sign do not cancel."""
    for k, has_perm, has_col_scale in product((4088, 70000), (False, True), (False, True)):
        weight = random_packed(Layout(40, k, bits, 32, "compact", has_col_scale, has_perm), device=gpu.device)
        for m, dtype in product((1, 2), (torch.float16, torch.bfloat16)):
            check_matmul(gpu, weight, randn(gpu, m, k, dtype=dtype).abs())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_perm", [False, True])
def test_a_matrix_is_dense_only_a_slab_at_a_time(gpu, layout_of, monkeypatch, has_perm, dtype):
    monkeypatch.setattr(launch, "SLAB_WEIGHTS", 2**15)
    weight = random_packed(layout_of(1001, 200, 4, 64, has_col_scale=True, has_perm=has_perm), device=gpu.device)
    x, grad = randn(gpu, ROWS[-1], 200, dtype=dtype).requires_grad_(), randn(gpu, ROWS[-1], 1001, dtype=dtype)
    check_matmul(gpu, weight, x.detach(), randn(gpu, 1001, dtype=dtype))
    ops.matmul(x, weight, backend="cuda").backward(grad)
    assert relative_error(x.grad, grad.double() @ decoded(weight).double()) < gpu.tolerance(dtype)


def test_autocast_does_not_reach_inside(gpu):
    weight = random_packed(Layout(64, 256, 4, 64), device=gpu.device)
    with torch.autocast("cuda", torch.float16):
        check_matmul(gpu, weight, randn(gpu, 40, 256), exact=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("bank", "tokens"), [(3, 1), (3, 30), (3, 400), (130, 20), (130, 500), (5000, 1300)])
def test_any_routing(gpu, layout_of, bank, tokens, dtype):
    n, k = (8, 36) if bank > 1000 else (150, 300)
    weight = random_packed(layout_of(n, k, 3, 32, "compact", True, bank == 130, experts=bank), device=gpu.device)
    x = randn(gpu, tokens, k, dtype=dtype).requires_grad_()
    experts = torch.randint(bank, (tokens, 4), generator=torch.Generator().manual_seed(0)).to(gpu.device)
    experts[::2, 0], experts[::3, 1], experts[::5, 2] = 1, -1, 2**40
    out = ops.expert_matmul(x, experts, weight, "cuda", exact=True)
    expected = routed_product(x, experts, weight)
    assert relative_error(out, expected) < gpu.tolerance(dtype)
    assert torch.equal(out, ops.expert_matmul(x, experts, weight, "cuda", exact=True))
    grad = torch.randn_like(out)
    gradients = [torch.autograd.grad(result, x, grad.to(result.dtype))[0] for result in (out, expected)]
    assert relative_error(*gradients) < gpu.tolerance(dtype)
    assert relative_error(ops.dequantize(weight, dtype, "cuda"), decoded(weight)) < gpu.tolerance(dtype)


@pytest.mark.parametrize("m", ROWS)
def test_input_made_late_on_a_side_stream(gpu, layout_of, m):
    weight = random_packed(layout_of(256, 1024, 4, 64, has_col_scale=True), device=gpu.device)
    source = randn(gpu, m, 1024, dtype=torch.float16)
    expected, x = ops.matmul(source, weight, backend="cuda"), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        out = ops.matmul(x.copy_(source), weight, backend="cuda")
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("m", ROWS)
def test_a_graph_of_chained_layers_follows_new_inputs_and_weights(gpu, layout_of, m):
    """Each kernel starts before the last has ended, and must still see everything that it wrote."""
    layout = layout_of(2048, 2048, 4, 64, has_col_scale=True)
    weight, x = random_packed(layout, device=gpu.device), randn(gpu, m, 2048, dtype=torch.float16)
    run = registry.resolve("cuda", gpu.device).bind(weight)

    def chain(between):
        out = x
        for _ in range(6):
            out = run(out, None)
            between()
        return out

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain(lambda: None)
    for seed in (1, 2):
        x.copy_(randn(gpu, m, 2048, seed=seed))
        weight.codes.copy_(random_packed(layout, seed, gpu.device).codes)
        graph.replay()
        assert torch.equal(out, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_graph_follows_new_routing(gpu, layout_of, tokens, dtype):
    weight = random_packed(layout_of(64, 128, 4, 64, experts=8), device=gpu.device)
    x, experts = randn(gpu, tokens, 128, dtype=dtype), torch.zeros(tokens, 2, dtype=torch.long, device=gpu.device)
    ops.expert_matmul(x, experts, weight, "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.expert_matmul(x, experts, weight, "cuda")
    experts.random_(8)
    graph.replay()
    assert relative_error(out, routed_product(x, experts, weight)) < gpu.tolerance(dtype, exact=False)


def test_a_damaged_permutation_stays_inside_the_row(gpu):
    weight = random_packed(Layout(32, 256, 4, 64, has_perm=True), device=gpu.device)
    weight.perm[:2] = torch.tensor([-5, 2**31 - 1])
    ops.dequantize(weight, backend="cuda")
    for m in ROWS:
        assert ops.matmul(randn(gpu, m, 256, dtype=torch.float16), weight, backend="cuda").isfinite().all()


def test_mismatched_devices(gpu):
    weight = random_packed(Layout(32, 64, 4, 64), device=gpu.device)
    with pytest.raises(RuntimeError, match="move both to one device"):
        ops.matmul(torch.zeros(1, 64), weight, backend="cuda")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("m", ROWS)
def test_a_device_that_is_not_current(gpu, m):
    second = Target("cuda", torch.device("cuda", 1))
    weight = random_packed(Layout(256, 8192, 4, 64, has_col_scale=True), device=second.device)
    with torch.cuda.device(gpu.device):
        check_matmul(second, weight, randn(second, m, 8192, dtype=torch.float16))
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("layout", ["Layout(50, 8, 4, 32)", "trellis.layout_of(50, 8, 4)"])
def test_a_bad_row_index_is_an_assertion(gpu, layout):
    """In a process of its own, because no CUDA call works after one."""
    script = f"""
import torch
from dynquant_hf.format import Layout, trellis
from dynquant_hf.kernels import ops
from tests.weights import random_packed
weight = random_packed({layout}, device="cuda")
print(ops.gather(weight, torch.tensor([3, 50], device="cuda"), torch.float32, "cuda"))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert result.returncode != 0
    assert "row_index_is_in_range" in result.stderr


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_fit_picks_the_same_grids_without_waiting_for_the_device(gpu, bits):
    search = Search(tuple((1 - i / 100, 0.01 * (i % 3 - 1)) for i in range(12)), rounds=3)
    weight, importance = randn(gpu, 70, 1100), randn(gpu, 1, 1100, seed=1).exp()
    row_scale = torch.full((70,), 8 / 2**bits, device=gpu.device)
    for group_size, encoding in product(GROUP_SIZES, ("compact", "wide")):
        arguments = (weight, importance, row_scale, Layout(70, 1100, bits, group_size, encoding), search)
        backend = registry.resolve("cuda", gpu.device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            codes, groups, error = backend.fit(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        expected = search_grids(*arguments)
        assert (codes == expected[0]).float().mean() > 0.97
        assert (groups == expected[1]).float().mean() > 0.97
        assert relative_error(error, expected[2]) < 0.005


def test_the_trellis_search_does_not_wait_for_the_device(gpu):
    aim, previous = 130 * randn(gpu, 300, 96), torch.zeros(300, dtype=torch.int32, device=gpu.device)
    backend = registry.resolve("cuda", gpu.device)
    expected = backend.search_trellis(aim, previous, 4, 64)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        windows = backend.search_trellis(aim, previous, 4, 64)
    graph.replay()
    assert torch.equal(windows, expected)


@pytest.mark.parametrize("scheme", [(3, 64), (6, 64), coded(3), coded(5), coded(6)])
def test_the_second_half_of_a_gated_matrix_may_start_at_any_word(gpu, scheme):
    make = Maker(gpu.device)
    check_product(Product(make.noise(1, 96), (make.matrix(2 * 37, 96, scheme),), make.noise(1, 37), gate="silu"))
