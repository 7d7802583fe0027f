"""Every backend against a dense float64 product with the decoded weight."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynquant_hf import QuantExperts, QuantLinear
from dynquant_hf.format import GROUP_SIZES, WIDTHS, Layout
from dynquant_hf.kernels import ops
from tests.weights import decoded, random_packed, relative_error

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def randn(target, *shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(target.device, dtype)


def assert_rows_match(actual, expected, magnitude, tolerance):
    """Each row on its own. A row of few outputs may cancel to nothing, so it is held to its terms' `magnitude`."""
    assert actual.shape == expected.shape
    error = (actual.double() - expected).norm(dim=-1)
    allowed = 2 * tolerance * torch.maximum(expected.norm(dim=-1), magnitude.norm(dim=-1))
    assert (error <= allowed).all(), f"{(error / allowed).max():.2f} times the tolerance"
    if expected.numel() >= 64:
        assert relative_error(actual, expected) < tolerance


def eager_matmul(x, weight, bias=None, backend="auto", exact=False):
    """Like `ops.matmul`, by the path that a layer takes outside a compiler."""
    layer = QuantLinear(weight)
    layer.backend_choice = backend
    out = layer.eager(x, bias, exact, layer.parameters(), layer._kernel_arguments)
    assert out is not None, "the eager path left this call to the operator"
    return out


# Both paths must give the same bits. Decoding and the float64 product, which take most of the time, are done once.
def matmul(x, weight, bias=None, backend="auto", exact=False):
    out = eager_matmul(x, weight, bias, backend, exact)
    if x.numel() <= 40 * x.shape[-1]:
        torch.testing.assert_close(ops.matmul(x, weight, bias, backend, exact), out, rtol=0, atol=0, equal_nan=True)
    return out


def check_matmul(target, weight, x, bias=None, exact=False):
    dense = decoded(weight).double()
    out = matmul(x, weight, bias, target.backend, exact)
    assert out.dtype == x.dtype
    expected = x.double() @ dense.T + (0 if bias is None else bias.double())
    magnitude = (x.double().square() @ dense.square().T).sqrt()
    assert_rows_match(out, expected, magnitude, target.tolerance(x.dtype, exact))


@pytest.mark.parametrize("encoding", ["compact", "wide"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_every_scheme(target, bits, encoding):
    for index, group_size in enumerate(GROUP_SIZES):
        layout = Layout(70, 640, bits, group_size, encoding, has_col_scale=index % 2 == 0, has_perm=index == 2)
        weight = random_packed(layout, device=target.device)
        for dtype in DTYPES:
            assert relative_error(ops.dequantize(weight, dtype, target.backend), decoded(weight)) < target.tolerance(
                dtype
            )
            for m in (1, 5, 16, 40):
                check_matmul(target, weight, randn(target, m, 640, dtype=dtype), randn(target, 70, dtype=dtype) / 10)


@given(
    layout=st.builds(
        Layout,
        out_features=st.integers(1, 150),
        in_features=st.integers(1, 700),
        bits=st.sampled_from(WIDTHS),
        group_size=st.sampled_from(GROUP_SIZES),
        encoding=st.sampled_from(["compact", "wide"]),
        has_col_scale=st.booleans(),
        has_perm=st.booleans(),
    ),
    m=st.integers(1, 70),
    dtype=st.sampled_from(DTYPES),
    exact=st.booleans(),
)
def test_any_shape(target, layout, m, dtype, exact):
    weight = random_packed(layout, device=target.device)
    torch.testing.assert_close(ops.dequantize(weight, backend=target.backend), decoded(weight), rtol=1e-5, atol=1e-7)
    check_matmul(target, weight, randn(target, m, layout.in_features, dtype=dtype), exact=exact)


@pytest.mark.parametrize(("n", "k"), [(7, 1), (1, 100), (7, 288), (7, 4304), (33, 10944), (50257, 32)])
@pytest.mark.parametrize("bits", WIDTHS)
def test_awkward_sizes(target, bits, n, k):
    weight = random_packed(Layout(n, k, bits, 64, has_col_scale=True), device=target.device)
    for m in (1, 17):
        check_matmul(target, weight, randn(target, m, k, dtype=torch.bfloat16))


@pytest.mark.parametrize("dtype", DTYPES)
def test_row_counts_on_both_sides_of_every_threshold(target, dtype):
    weight = random_packed(Layout(136, 256, 4, 64, has_col_scale=True), device=target.device)
    edges = [edge + side for edge in (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768) for side in (0, 1)]
    for m in (*range(13), *edges, 8192):
        check_matmul(target, weight, randn(target, m, 256, dtype=dtype))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, :96],
        lambda x: x[:12, :96].reshape(2, 3, 2, 96),
        lambda x: x[:96, :5].T,
        lambda x: x[::9, ::2],
        lambda x: x[:1, :96].expand(4, 96),
        lambda x: x.flatten()[1:193].view(2, 96),
        lambda x: x[:0, :96].view(0, 1, 96),
    ],
    ids=["1-D", "4-D", "transposed", "sliced", "expanded", "misaligned", "empty"],
)
def test_any_input_layout(target, view):
    weight = random_packed(Layout(40, 96, 3, 32), device=target.device)
    check_matmul(target, weight, view(randn(target, 100, 192, dtype=torch.bfloat16)))


@pytest.mark.parametrize("m", [1, 16, 100, 600])
def test_large_activations_stay_finite(target, m):
    weight = random_packed(Layout(32, 2048, 4, 64), device=target.device)
    check_matmul(target, weight, randn(target, m, 2048, dtype=torch.bfloat16) * 1e5)
    # Two equal halves under opposite inputs: partial sums pass 65504 and then cancel.
    weight.codes[:, 128:], weight.groups[:, 32:] = weight.codes[:, :128], weight.groups[:, :32]
    half = (decoded(weight)[0, :1024].sign() * 30000).half()
    assert half.float() @ decoded(weight)[0, :1024] > 65504
    assert matmul(torch.cat([half, -half]).repeat(m, 1), weight, backend=target.backend).isfinite().all()


@pytest.mark.parametrize(("m", "k"), [(1, 256), (2, 70016), (5, 300), (16, 9000), (40, 256)])
def test_each_token_keeps_the_range_of_bfloat16(target, m, k):
    """A GPU that multiplies only float16 must scale each token, and a long one again as its later parts grow."""
    weight = random_packed(Layout(24, k, 4, 64, has_col_scale=True), device=target.device)
    sizes = torch.logspace(-15, 15, m, device=target.device)[:, None]
    ramp = torch.logspace(-6, 6, k, device=target.device) if k > 1000 else torch.ones(k, device=target.device)
    for slope in (ramp, ramp.flip(0)):
        x = (randn(target, m, k) * sizes * slope).bfloat16()
        expected = x.double() @ decoded(weight).double().T
        out = matmul(x, weight, backend=target.backend)
        assert_rows_match(out, expected, expected, target.tolerance(x.dtype, exact=False))
    grad = (randn(target, m, 24) * sizes).bfloat16()
    ops.matmul(x.requires_grad_(), weight, backend=target.backend).backward(grad)
    expected = grad.double() @ decoded(weight).double()
    assert_rows_match(x.grad, expected, expected, target.tolerance(x.dtype))


@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_own_row_only(target, m, poison):
    weight = random_packed(Layout(32, 100, 4, 64), device=target.device)
    x = randn(target, m, 100, dtype=torch.bfloat16)
    x[1, 0] = poison
    finite = matmul(x, weight, backend=target.backend).isfinite()
    assert not finite[1].any()
    assert finite[0].all()
    assert finite[2:].all()


@pytest.mark.parametrize("m", [1, 33])
def test_repeats_give_identical_bits(target, m):
    weight = random_packed(Layout(64, 512, 5, 32), device=target.device)
    x = randn(target, m, 512, dtype=torch.bfloat16)
    with ThreadPoolExecutor(2) as pool:
        first, *others = pool.map(lambda _: ops.matmul(x, weight, backend=target.backend), range(100))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m", [1, 512])
@pytest.mark.parametrize("path", [ops.matmul, eager_matmul])
def test_gradients(target, m, dtype, path):
    weight = random_packed(Layout(72, 100, 3, 32, has_col_scale=True, has_perm=True), device=target.device)
    x, bias = randn(target, m, 100, dtype=dtype).requires_grad_(), randn(target, 72).requires_grad_()
    grad = randn(target, m, 72, dtype=dtype, seed=1)
    path(x, weight, bias, target.backend).backward(grad)
    assert relative_error(x.grad, grad.double() @ decoded(weight).double()) < target.tolerance(dtype)
    assert relative_error(bias.grad, grad.double().sum(0)) < target.tolerance(dtype)


@pytest.mark.parametrize("bits", WIDTHS)
def test_gather(target, bits):
    weight = random_packed(Layout(50, 100, bits, 32, has_col_scale=True, has_perm=bits == 4), device=target.device)
    rows = torch.tensor([[49, 0, 7], [7, 7, 1]], device=target.device)
    torch.testing.assert_close(ops.gather(weight, rows, torch.float32, target.backend), decoded(weight)[rows])
    if target.device.type == "cpu":  # on a GPU it is a device-side assertion, as for nn.Embedding
        for bad in (-1, 50):
            with pytest.raises(IndexError):
                ops.gather(weight, torch.tensor([bad]), torch.float32, target.backend)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("bits", "tokens"), [(2, 1), (3, 2), (4, 1), (4, 70), (5, 9), (6, 3), (8, 300)])
def test_experts(target, bits, tokens, dtype):
    layout = Layout(40, 160, bits, 64, has_col_scale=True, has_perm=bits == 4, experts=6)
    check_experts(target, random_packed(layout, device=target.device), tokens, dtype)


def check_experts(target, weight, tokens, dtype):
    """For a bank of 6 experts with 40 outputs."""
    k = weight.layout.in_features
    x = randn(target, tokens, k, dtype=dtype).requires_grad_()
    # Expert 5 gets no token, and 6 is the index that marks a token routed elsewhere.
    experts = torch.randint(5, (tokens, 3), generator=torch.Generator().manual_seed(0)).to(target.device)
    experts[0, 2] = 6
    bank = torch.cat([decoded(weight).double(), x.new_zeros(40, k)]).view(7, 40, k)
    grad = randn(target, tokens, 3, 40, dtype=dtype, seed=1)
    layer, source = QuantExperts(weight), lambda: (weight, target.backend)
    for exact in (False, True):
        out = ops.expert_matmul(x, experts, weight, target.backend, exact)
        expected = torch.einsum("tk,tsnk->tsn", x.double(), bank[experts])
        assert relative_error(out, expected) < target.tolerance(dtype, exact)
        assert not out[0, 2].any()
        assert torch.equal(layer.eager.routed(x.detach(), experts, exact, layer.parameters(), source), out)
    out.backward(grad)
    assert relative_error(x.grad, torch.einsum("tsn,tsnk->tk", grad.double(), bank[experts])) < target.tolerance(dtype)


@pytest.mark.huge
@pytest.mark.parametrize(("n", "k", "m"), [(2**17 + 8, 2**14, 1), (2**17 + 8, 2**14, 20), (2**17 + 8, 32, 2**14)])
def test_indices_past_32_bits(target, n, k, m):
    if target.backend == "reference":
        pytest.skip("torch's own indexing")
    weight = random_packed(Layout(n, k, 8, 128), device=target.device)
    x = randn(target, m, k, dtype=torch.bfloat16)
    last = weight.decode(torch.arange(n - 64, n, device=target.device))
    out = ops.matmul(x, weight, backend=target.backend)
    assert relative_error(out[-4:, -64:], x[-4:].float() @ last.T) < target.tolerance(x.dtype, exact=False)
    del out
    assert relative_error(ops.dequantize(weight, x.dtype, target.backend)[-64:], last) < target.tolerance(x.dtype)
