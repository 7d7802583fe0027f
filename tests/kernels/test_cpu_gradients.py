"""The input gradient in 16-bit integers, which a probe gets on the CPU and training never does."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynquant_hf import QuantLinear
from dynquant_hf.format import GROUP_SIZES, WIDTHS, Layout, grid, trellis
from dynquant_hf.kernels import guard
from dynquant_hf.kernels.eager import rounding_gradients
from tests.kernels import test_cpu
from tests.kernels.test_cpu import BACKEND
from tests.kernels.test_parity import DTYPES, assert_rows_match, randn
from tests.weights import decoded, random_packed, relative_error

ROUNDING = 0.001
target, set_threads = test_cpu.target, test_cpu.set_threads


def gradient(grad, weight, exact=False):
    layer = QuantLinear(weight)
    layer.backend_choice = "cpu"
    x = grad.new_zeros(len(grad), layer.in_features).requires_grad_()
    with nullcontext() if exact else rounding_gradients():
        return torch.autograd.grad(layer(x), x, grad)[0]


@given(
    layout=st.builds(
        Layout,
        out_features=st.integers(16, 300),
        in_features=st.integers(16, 1300),
        bits=st.sampled_from(WIDTHS),
        group_size=st.sampled_from(GROUP_SIZES),
        encoding=st.sampled_from(["compact", "wide"]),
        has_col_scale=st.booleans(),
    ),
    tokens=st.integers(1, 70),
    dtype=st.sampled_from(DTYPES),
)
def test_any_shape(target, layout, tokens, dtype):
    weight, grad = random_packed(layout), randn(target, tokens, layout.out_features, dtype=dtype)
    dense, found = decoded(weight).double(), gradient(grad, weight)
    magnitude = (grad.double().square() @ dense.square()).sqrt()
    assert found.dtype == dtype
    assert_rows_match(found, grad.double() @ dense, magnitude, ROUNDING + target.tolerance(dtype))


def test_only_a_pass_that_allows_it_gets_rounded_gradients(target):
    weight, grad = random_packed(Layout(200, 100, 4, 32)), randn(target, 9, 200)
    expected = grad @ decoded(weight)
    assert 1e-5 < relative_error(gradient(grad, weight), expected) < ROUNDING
    assert relative_error(gradient(grad, weight, exact=True), expected) < 1e-5


@pytest.mark.parametrize("layout", [Layout(40, 64, 4, 32, has_perm=True), trellis.layout_of(40, 64, 3)], ids=str)
def test_weights_that_the_kernel_refuses_get_exact_gradients(target, layout):
    weight, grad = random_packed(layout), randn(target, 3, 40)
    found = gradient(grad, weight)
    assert relative_error(found, grad @ decoded(weight)) < 1e-5
    with pytest.raises(RuntimeError, match="one affine matrix"):
        BACKEND._module.matmul_transposed(0, 1, guard.describe(weight), grad.data_ptr(), 3, found.data_ptr(), 0)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_largest_sums_do_not_overflow(target, bits):
    """Every level is the lowest one, in a grid far from zero, and every gradient is the largest."""
    weight = random_packed(Layout(384, 64, bits, 32, "wide"))
    weight.codes[:], weight.row_scale[:] = 0, weight.row_scale[0].clone()
    weight.groups[:] = grid.encode_groups(torch.ones(384, 2), torch.full((384, 2), 16384.0), bits, True)
    grad = torch.tensor([[1.0], [-1]]).repeat(1, 384)
    assert relative_error(gradient(grad, weight), grad @ decoded(weight)) < 1e-5


@pytest.mark.parametrize("size", [0, 1e-25, 1e30])
def test_gradients_and_rows_of_any_size(target, size):
    weight, rows = random_packed(Layout(64, 96, 4, 32)), 2 ** torch.linspace(-20, 20, 64).round()
    weight.row_scale[:] = grid.encode_bfloat16(grid.decode_bfloat16(weight.row_scale) * rows * (rows != 1))
    grad = randn(target, 2, 64) * size / rows
    expected = grad.double() @ decoded(weight).double()
    assert (gradient(grad, weight) - expected).norm() <= ROUNDING * expected.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_gradient_spoils_its_own_token_only(target, value):
    weight, grad = random_packed(Layout(200, 100, 4, 32)), randn(target, 3, 200)
    clean = gradient(grad, weight)
    grad[1, 150] = value
    found = gradient(grad, weight)
    assert not found[1].isfinite().any()
    assert torch.equal(found[::2], clean[::2])


def test_a_token_gets_the_same_bits_in_any_batch_and_on_any_threads(target, set_threads):
    weight, grad = random_packed(Layout(301, 2100, 5, 64, has_col_scale=True)), randn(target, 135, 301)
    set_threads(1)
    together = gradient(grad, weight)
    set_threads(5)
    for size in (7, 135):
        assert torch.equal(torch.cat([gradient(part, weight) for part in grad.split(size)]), together)
