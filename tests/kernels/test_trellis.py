"""Every backend on trellis weights, against a dense float64 product, and its search against the reference's."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dynquant_hf.format import stream, trellis
from dynquant_hf.kernels import guard, ops, registry
from dynquant_hf.kernels.viterbi import MAX_COLUMNS, search_streams
from tests.kernels.test_parity import DTYPES, assert_rows_match, check_experts, check_matmul, matmul, randn
from tests.weights import decoded, random_packed


def packed(target, n, k, bits=4, experts=1):
    return random_packed(trellis.layout_of(n, k, bits, experts)).to(target.device)


def backend_of(target):
    return registry.resolve(target.backend, target.device, trellis.layout_of(1, 1, 4))


def check_rows(target, actual, expected):
    assert_rows_match(actual, expected.double(), expected.double(), target.tolerance(actual.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_every_trellis_width(target, bits, dtype):
    weight = packed(target, 70, 576, bits)
    check_rows(target, ops.dequantize(weight, dtype, target.backend), decoded(weight))
    for m in (1, 2, 3, 8, 16, 17, 40, 300):
        x, bias = randn(target, m, 576, dtype=dtype), randn(target, 70, dtype=dtype) / 10
        check_matmul(target, weight, x, bias, exact=m in (2, 17))


@pytest.mark.parametrize(
    ("n", "k", "bits"),
    [
        *((7, k, 2 + k % 5) for k in (1, 2, 3, 8, 24, 31, 32, 33, 64, 96, 129, 255, 256, 257, 300, 511, 960)),
        (1, 100, 3),
        (130, 1024, 2),
        (33, 4096, 3),
        (17, 4099, 5),
        (18, 14336, 4),
        (3, 70016, 6),
        (9001, 32, 3),
    ],
)
def test_awkward_trellis_sizes(target, n, k, bits):
    weight = packed(target, n, k, bits)
    check_rows(target, ops.dequantize(weight, backend=target.backend), decoded(weight))
    for m, dtype in [(1, torch.bfloat16), (3, torch.float16), (17, torch.bfloat16), (2, torch.float32)]:
        check_matmul(target, weight, randn(target, m, k, dtype=dtype), exact=m == 2)


@settings(max_examples=25)
@given(
    layout=st.builds(trellis.layout_of, st.integers(1, 150), st.integers(1, 1100), st.sampled_from(trellis.WIDTHS)),
    m=st.integers(1, 70),
    dtype=st.sampled_from(DTYPES),
    exact=st.booleans(),
)
def test_any_trellis_shape(target, layout, m, dtype, exact):
    weight = random_packed(layout).to(target.device)
    check_rows(target, ops.dequantize(weight, dtype, target.backend), decoded(weight))
    check_matmul(target, weight, randn(target, m, layout.in_features, dtype=dtype), exact=exact)


@pytest.mark.parametrize("dtype", DTYPES)
def test_trellis_row_counts_on_both_sides_of_every_threshold(target, dtype):
    weight = packed(target, 40, 256)
    edges = [edge + side for edge in (16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 768) for side in (0, 1)]
    for m in (*range(13), *edges):
        check_matmul(target, weight, randn(target, m, 256, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("m", "k", "bits"), [(1, 100, 3), (5, 256, 2), (200, 576, 4)])
def test_trellis_gradients(target, m, k, bits, dtype):
    weight = packed(target, 72, k, bits)
    x, grad = randn(target, m, k, dtype=dtype).requires_grad_(), randn(target, m, 72, dtype=dtype, seed=1)
    ops.matmul(x, weight, backend=target.backend).backward(grad)
    check_rows(target, x.grad, grad.double() @ decoded(weight).double())


@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_chosen_trellis_rows(target, bits):
    """The ranges cross from one expert's column scales to the next one's."""
    weight = packed(target, 19, 300, bits, experts=3)
    dense, rows = decoded(weight), torch.tensor([[56, 0, 19], [7, 7, 18]], device=target.device)
    for start, stop in [(0, 1), (5, 42), (18, 20), (56, 57)]:
        check_rows(target, backend_of(target).dequantize(weight, start, stop, torch.float32), dense[start:stop])
    for dtype in DTYPES:
        check_rows(target, ops.gather(weight, rows, dtype, target.backend), dense[rows])
    if target.device.type == "cpu":  # on a GPU it is a device-side assertion
        for bad in (-1, 57):
            with pytest.raises(IndexError):
                ops.gather(weight, torch.tensor([bad]), torch.float32, target.backend)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("bits", "tokens", "k"), [(2, 1, 160), (3, 2, 512), (4, 1, 576), (4, 70, 256), (5, 9, 33), (6, 300, 160)]
)
def test_trellis_experts(target, bits, tokens, k, dtype):
    check_experts(target, packed(target, 40, k, bits, experts=6), tokens, dtype)


@pytest.mark.parametrize("tokens", [2, 200])
def test_no_index_reads_outside_a_trellis_bank(target, tokens):
    weight, x = packed(target, 24, 256, experts=2), randn(target, tokens, 256, dtype=torch.bfloat16).requires_grad_()
    experts = torch.tensor([-1, 2, 2**32, -(2**40)], device=target.device).repeat(tokens, 1)
    out = ops.expert_matmul(x, experts, weight, target.backend)
    out.backward(torch.ones_like(out))
    assert not out.any()
    assert not x.grad.any()


@pytest.mark.parametrize(("m", "k"), [(1, 256), (2, 9000), (5, 300), (16, 9000), (40, 256), (300, 300)])
def test_a_trellis_token_keeps_the_range_of_bfloat16(target, m, k):
    weight = packed(target, 24, k)
    sizes = torch.logspace(-15, 15, m, device=target.device)[:, None]
    ramp = torch.logspace(-6, 6, k, device=target.device)
    for slope in (1, ramp, ramp.flip(0)):
        check_matmul(target, weight, (randn(target, m, k) * sizes * slope).bfloat16())
    grad = (randn(target, m, 24) * sizes).bfloat16()
    check_rows(target, ops.matmul_transposed(grad, weight, target.backend), grad.double() @ decoded(weight).double())


@pytest.mark.parametrize("m", [1, 16, 300])
def test_a_rotated_input_may_pass_the_range_of_float16(target, m):
    """These signs send all of the input to one rotated column, which is then some ten times as large."""
    weight = packed(target, 32, 256)
    weight.row_scale[:, 1] -= 2  # a sixteenth, so that the products fit
    signs = weight.col_scale.view(torch.bfloat16).sign().T
    check_matmul(target, weight, (signs * 30000).half().repeat(m, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m", [1, 8, 40])
def test_outlying_channels_meet_a_trellis(target, m, dtype):
    x = randn(target, m, 576)
    x[:, [3, 400, 575]] *= 1000
    x[1:2] = 0
    check_matmul(target, packed(target, 70, 576), x.to(dtype))


@pytest.mark.parametrize("m", [3, 16, 300])
@pytest.mark.parametrize(("poison", "column"), [(torch.nan, 0), (torch.nan, 299), (torch.inf, 100)])
def test_a_non_finite_input_spoils_its_own_trellis_row_only(target, m, poison, column):
    x = randn(target, m, 300, dtype=torch.bfloat16)
    x[1, column] = poison
    finite = matmul(x, packed(target, 32, 300), backend=target.backend).isfinite()
    assert not finite[1].any()
    assert finite[0].all()
    assert finite[2:].all()


@pytest.mark.parametrize("m", [1, 16, 300])
def test_a_zero_row_scale_gives_zeros(target, m):
    weight = packed(target, 32, 300)
    weight.row_scale[::3] = 0
    assert not matmul(randn(target, m, 300, dtype=torch.bfloat16), weight, backend=target.backend)[:, ::3].any()
    assert not ops.dequantize(weight, backend=target.backend)[::3].any()


@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_bits_past_the_last_column_mean_nothing(target, bits):
    weight, other = packed(target, 20, 300, bits), packed(target, 20, 300, bits)
    word, shift = divmod(300 * bits, 32)
    other.codes[:, word] ^= -1 << shift
    other.codes[:, word + 1 :] ^= -1
    assert torch.equal(*(ops.dequantize(each, backend=target.backend) for each in (weight, other)))
    for m in (1, 17):
        x = randn(target, m, 300, dtype=torch.bfloat16)
        assert torch.equal(*(matmul(x, each, backend=target.backend) for each in (weight, other)))


AIMS = {
    "gaussian": lambda noise: 130 * noise,
    "outlying": lambda noise: (130 * noise * torch.where(noise.abs() > 2, 20, 1)).clamp(-4096, 4096),
    "constant": lambda noise: torch.tensor([0, 0.5, -77, 300, 4096, -4096])[:, None].expand(6, noise.shape[1]).clone(),
}


@cache
def search_case(kind, rows, columns, bits):
    """Aims, the windows before them, and the reference's path."""
    generator = torch.Generator().manual_seed(columns)
    aim = AIMS[kind](torch.randn(rows, columns, generator=generator))
    previous = torch.randint(2**stream.WINDOW, (len(aim),), generator=generator, dtype=torch.int32)
    return aim, previous, search_streams(aim, previous, bits, columns)


def search(target, aim, previous, bits, keep):
    windows = backend_of(target).search_trellis(aim.to(target.device), previous.to(target.device), bits, keep)
    assert (windows.shape, windows.dtype, windows.device) == ((len(aim), keep), torch.int32, target.device)
    return windows.cpu()


def check_search(target, kind, rows, columns, bits):
    aim, previous, best = search_case(kind, rows, columns, bits)
    windows = search(target, aim, previous, bits, columns)
    assert ((windows >= 0) & (windows < 2**stream.WINDOW)).all()
    before = torch.cat([previous[:, None], windows[:, :-1]], dim=1)
    assert torch.equal(windows % 2 ** (stream.WINDOW - bits), before >> bits), "the windows are not one stream"
    found, least = ((stream.levels(bits, aim.device)[each] - aim).double().square().sum(1) for each in (windows, best))
    # Rounded costs may lose a near-tie, which weighs more in a small sample than in a layer.
    assert (found <= 1.05 * least + 100).all()
    assert found.sum() <= least.sum() * (1.003 + 0.2 / aim.numel() ** 0.5)
    return windows


@pytest.mark.parametrize("kind", AIMS)
@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_a_search_finds_the_nearest_stream(target, bits, kind):
    check_search(target, kind, 35 if kind == "gaussian" else 5, MAX_COLUMNS, bits)


@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_a_search_of_any_length(target, bits):
    """The widths share out the longer lengths."""
    for columns in (*range(1, 8), *range(6 + bits, MAX_COLUMNS, 5)):
        windows = check_search(target, "gaussian", 1, columns, bits)
        if columns % 3 == 2:
            aim, previous, _ = search_case("gaussian", 1, columns, bits)
            keep = columns // 2
            assert torch.equal(search(target, aim, previous, bits, keep), windows[:, :keep])


@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_a_row_is_searched_alike_in_any_company(target, bits):
    aim, previous, _ = search_case("outlying", 5, MAX_COLUMNS, bits)
    windows = search(target, aim, previous, bits, 64)
    for rows, keep in [([0, 1, 2, 3, 4], 64), ([3], 1), ([4, 4, 0], 32)]:
        assert torch.equal(search(target, aim[rows], previous[rows], bits, keep), windows[rows, :keep])


def test_a_search_of_many_rows(target):
    aim, previous, _ = search_case("gaussian", 7, 3, 3)
    rows = torch.arange(1100 if target.device.type == "cpu" else 70000) % 7
    assert torch.equal(search(target, aim[rows], previous[rows], 3, 2), search(target, aim, previous, 3, 2)[rows])


@pytest.mark.parametrize(
    ("shape", "before", "bits", "keep"),
    [
        ((2, MAX_COLUMNS + 1), (2,), 4, 1),
        ((2, 8), (2,), 4, 9),
        ((2, 8), (2,), 4, 0),
        ((2, 8), (3,), 4, 8),
        ((2, 8), (2, 1), 4, 8),
        ((0, 8), (0,), 4, 8),
        ((8,), (8,), 4, 1),
        ((2, 8), (2,), 1, 8),
        ((2, 8), (2,), 8, 8),
    ],
)
def test_a_search_that_does_not_fit_is_refused(target, shape, before, bits, keep):
    """The reference takes no pointer and so needs no guard; its cases check the guard alone."""
    arguments = randn(target, *shape), torch.zeros(before, dtype=torch.int32, device=target.device), bits, keep
    with pytest.raises(ValueError, match="A search at"):
        if target.backend == "reference":
            guard.search_inputs(*arguments, target.device)
        else:
            backend_of(target).search_trellis(*arguments)
