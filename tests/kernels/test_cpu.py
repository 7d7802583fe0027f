"""What the CPU kernels promise beyond parity, on every instruction set of this processor."""

import ctypes
import re
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch

from dynquant_hf.format import GROUP_SIZES, WIDTHS, Layout, PackedWeight, grid, stream, trellis
from dynquant_hf.format.codes import pack_codes, unpack_codes
from dynquant_hf.format.rotation import unrotate_
from dynquant_hf.kernels import native, ops, registry
from dynquant_hf.kernels.cpu.backend import ISA_VARIABLE, CpuBackend
from dynquant_hf.kernels.search import Search, search_grids
from dynquant_hf.kernels.viterbi import search_streams
from tests.kernels.conftest import Target
from tests.kernels.test_parity import DTYPES, check_matmul, randn
from tests.weights import decoded, random_packed, relative_error

CPU = torch.device("cpu")
BACKEND = registry.backends()["cpu"]
# Without the compiled module, the parity suite reports the failure.
ISAS = [] if BACKEND.refusal(CPU) else BACKEND.isas
SEARCH = Search(tuple((1 - 0.02 * step, 0.01 * (step % 3 - 1)) for step in range(11)), rounds=3)


def on_isa(isa):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(BACKEND), "_path", ISAS.index(isa))
        yield Target("cpu", CPU)


@pytest.fixture(scope="module", params=ISAS)
def target(request):
    yield from on_isa(request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_environment_caps_the_instruction_set(monkeypatch):
    monkeypatch.delenv(ISA_VARIABLE, raising=False)
    assert CpuBackend().isa == ISAS[-1]
    for isa in ISAS:
        monkeypatch.setenv(ISA_VARIABLE, isa)
        assert CpuBackend().isa == isa
    monkeypatch.setenv(ISA_VARIABLE, "avx3")
    with pytest.raises(ValueError, match=f"{ISA_VARIABLE}='avx3'.*portable"):
        CpuBackend().bind(random_packed(Layout(32, 32, 4, 32)))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux libraries")
def test_the_kernels_use_the_openmp_runtime_of_torch_and_bring_none():
    found, of_torch = (ctypes.CDLL(name).GOMP_parallel for name in (None, "libtorch_cpu.so"))
    assert ctypes.cast(found, ctypes.c_void_p).value == ctypes.cast(of_torch, ctypes.c_void_p).value
    assert BACKEND._module.SHARES_OPENMP
    binary = next(path for folder in native.search_path() for path in folder.glob("_cpu.*so")).read_bytes()
    assert not re.search(rb"lib[gi]?omp", binary)


def test_results_do_not_depend_on_the_threads(target, set_threads):
    bank = random_packed(Layout(330, 1000, 5, 64, has_col_scale=True, experts=3))
    weight = random_packed(Layout(1100, 1000, 3, 32, has_col_scale=True))
    x, experts = randn(target, 150, 1000), torch.arange(300).view(150, 2) % 3
    results = []
    for threads in (1, 3):
        set_threads(threads)
        products = [ops.matmul(x[:1], weight), ops.matmul(x, weight), ops.expert_matmul(x, experts, bank)]
        fit = BACKEND.fit(x, x.abs() + 0.1, torch.ones(150), weight.layout, SEARCH)
        results.append([*products, ops.dequantize(bank), *fit])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("bits", WIDTHS)
def test_a_token_gets_the_same_bits_in_any_batch(target, bits):
    weight, x = random_packed(Layout(50, 300, bits, 64, has_col_scale=True)), randn(target, 135, 300)
    together = ops.matmul(x, weight)
    for size in (1, 7):
        assert torch.equal(torch.cat([ops.matmul(part, weight) for part in x.split(size)]), together)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_largest_codes_and_bytes_do_not_saturate(target, bits):
    weight = random_packed(Layout(20, 64, bits, 32))
    weight.codes[:10], weight.codes[10:] = -1, 0
    x = torch.tensor([1.0, -1, 1, -1, 3])[:, None].repeat(1, 64)
    for rows in (x, x[:1], x[1:2]):
        assert relative_error(ops.matmul(rows, weight), rows @ decoded(weight).T) < 1e-5


@pytest.mark.parametrize("encoding", ["compact", "wide"])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_rows_with_more_groups_than_are_held_at_once(target, group_size, encoding):
    for bits in (3, 8):
        weight = random_packed(Layout(37, 8900, bits, group_size, encoding))
        for m in (1, 6):
            check_matmul(target, weight, randn(target, m, 8900))


def test_more_tokens_than_one_wave_holds(target):
    layout = Layout(17, 8192, 4, 64, has_col_scale=True)
    x = randn(target, 450, 8192)
    check_matmul(target, random_packed(layout), x)
    bank, experts = random_packed(replace(layout, experts=4)), torch.arange(900).view(450, 2).square() % 7 - 1
    expected = ops.expert_matmul(x, experts, bank, "reference")
    assert relative_error(ops.expert_matmul(x, experts, bank), expected) < target.tolerance(x.dtype, exact=False)


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_activations_of_any_size(target, size):
    weight, x = random_packed(Layout(64, 96, 4, 32)), randn(target, 2, 96) * size
    expected = x.double() @ decoded(weight).double().T
    assert (ops.matmul(x, weight) - expected).norm() <= 0.015 * expected.norm()


@pytest.mark.parametrize(("n", "k"), [(3, 2), (15, 200), (200, 15)])
def test_narrow_layers_do_not_round_activations(target, n, k):
    weight, x = random_packed(Layout(n, k, 2, 32)), randn(target, 15, k)
    expected = x @ decoded(weight).T
    assert relative_error(ops.matmul(x, weight), expected) < 1e-5
    assert relative_error(ops.expert_matmul(x, torch.zeros(15, 1).long(), weight)[:, 0], expected) < 1e-5


def with_outliers(columns, factor, rows, k=256, **options):
    """A weight that ignores these inputs, so that they cannot hide the error in the others, and inputs."""
    weight = random_packed(Layout(64, k, 8, 32, **options))
    weight.groups[:, 1::2] = 0
    order = weight.perm.view(-1, k) if weight.layout.has_perm else torch.arange(k).expand(weight.layout.experts, k)
    stored = unpack_codes(weight.codes, 8, k).view(len(order), 64, k)
    stored = stored.masked_fill(torch.isin(order, torch.tensor(columns))[:, None], 128)
    weight.codes[:] = pack_codes(stored.flatten(0, 1), 8)
    assert not decoded(weight)[:, columns].any()
    x = torch.randn(rows, k, generator=torch.Generator().manual_seed(0))
    x[:, columns] *= factor
    return weight, x


OUTLIERS = {
    "one": ([5], 256),
    "in_the_only_block": ([31], 32),
    "in_a_short_last_block": ([1099], 1100),
    "two_in_a_block": ([64, 91], 256),
    "side_by_side": (list(range(28, 40)), 256),
    "in_every_block": (list(range(3, 256, 16)), 256),
}


@pytest.mark.parametrize("case", OUTLIERS)
@pytest.mark.parametrize("options", [{}, {"has_col_scale": True}, {"has_perm": True}], ids=["plain", "scaled", "perm"])
def test_outliers_spare_the_other_inputs(target, case, options):
    columns, k = OUTLIERS[case]
    for factor in (10, 30, 100, 1000):
        weight, x = with_outliers(columns, factor, 150, k, **options)
        together = ops.matmul(x, weight)
        assert relative_error(together, x @ decoded(weight).T) < 0.04
    assert torch.equal(torch.cat([ops.matmul(row, weight) for row in x[-20:].split(1)]), together[-20:])


def test_outliers_among_zeros_and_in_experts(target):
    bank, x = with_outliers([5, 200], 1000, 40, has_col_scale=True, experts=3)
    experts = torch.arange(80).view(40, 2) % 3
    for inputs in (x, x.relu(), x * (x > 1.3)):
        expected = ops.expert_matmul(inputs, experts, bank, "reference")
        assert relative_error(ops.expert_matmul(inputs, experts, bank), expected) < 0.04


@pytest.mark.parametrize("dtype", DTYPES)
def test_decoding_gives_the_bits_of_the_reference(target, dtype):
    for encoding in ("compact", "wide"):
        weight = random_packed(Layout(120, 100, 6, 32, encoding, has_col_scale=True))
        # From below float16's smallest value to past its largest.
        weight.row_scale[:] = grid.encode_bfloat16(2 ** torch.linspace(-30, 20, 120))
        if weight.layout.wide:
            weight.groups.view(torch.float16)[:, 0] = 2.0**-20
        assert torch.equal(ops.dequantize(weight, dtype), decoded(weight).to(dtype))


def test_tensors_that_are_aligned_only_to_a_word(target):
    def shifted(tensor):
        memory = torch.empty(4 + tensor.nbytes, dtype=torch.uint8)
        return memory[4:].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    weight = random_packed(Layout(35, 200, 5, 32, has_col_scale=True, has_perm=True))
    moved = PackedWeight(weight.layout, **{name: shifted(tensor) for name, tensor in weight.tensors().items()})
    x = randn(target, 3, 200)
    assert torch.equal(ops.matmul(x, moved), ops.matmul(x, weight))
    assert torch.equal(ops.dequantize(moved), ops.dequantize(weight))


def test_indices_of_a_damaged_permutation_are_clamped(target):
    weight, x = random_packed(Layout(18, 70, 4, 32, has_perm=True)), randn(target, 2, 70)
    clamped = replace(weight, perm=weight.perm.clone())
    weight.perm[:3], clamped.perm[:3] = torch.tensor([-1, 70, 2**31 - 1]), 69
    assert torch.equal(ops.matmul(x, weight), ops.matmul(x, clamped))
    assert torch.equal(ops.dequantize(weight), ops.dequantize(clamped))


@pytest.mark.parametrize("dtype", DTYPES)
def test_exact_products_over_many_slabs_and_under_autocast(target, dtype, monkeypatch):
    monkeypatch.setattr(BACKEND, "slab_weights", 500)
    weight = random_packed(Layout(333, 100, 4, 32, has_col_scale=True))
    x, grad = randn(target, 20, 100, dtype=dtype), randn(target, 20, 333, dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16):
        out, grad_x = BACKEND.matmul(x, weight, None, exact=True), BACKEND.matmul_transposed(grad, weight)
    assert relative_error(out, x.float() @ decoded(weight).T) < target.tolerance(dtype)
    assert relative_error(grad_x, grad.float() @ decoded(weight)) < target.tolerance(dtype)


@pytest.mark.parametrize("encoding", ["compact", "wide"])
def test_the_fit_picks_the_grids_of_the_reference(target, encoding):
    layout, weight = Layout(50, 600, 4, 32, encoding), randn(target, 50, 600)
    arguments = (weight, randn(target, 1, 600, seed=1).exp(), torch.full((50,), 0.5), layout, SEARCH)
    (codes, groups, errors), expected = BACKEND.fit(*arguments), search_grids(*arguments)
    # Sums in another order may tip a near tie.
    assert (codes == expected[0]).float().mean() > 0.99
    assert (groups == expected[1]).float().mean() > 0.99
    torch.testing.assert_close(errors, expected[2], rtol=0.01, atol=0)


def test_the_fit_refuses_shapes_that_disagree():
    with pytest.raises(ValueError, match=r"\[3, 64\]"):
        BACKEND.fit(torch.ones(4, 64), torch.ones(3, 64), torch.ones(4), Layout(4, 64, 4, 32), SEARCH)


def test_trellis_results_do_not_depend_on_the_threads(target, set_threads):
    bank, weight = (random_packed(trellis.layout_of(330, 1000, 3, experts)) for experts in (3, 1))
    x, experts = randn(target, 150, 1000), torch.arange(300).view(150, 2) % 3
    results = []
    for threads in (1, 3):
        set_threads(threads)
        products = [ops.matmul(x[:1], weight), ops.matmul(x, weight), ops.expert_matmul(x, experts, bank)]
        windows = BACKEND.search_trellis(200 * x[:, :20], torch.arange(150), 4, 16)
        results.append([*products, ops.dequantize(bank), windows])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_a_trellis_token_gets_the_same_bits_in_any_batch(target, bits):
    weight, x = random_packed(trellis.layout_of(50, 600, bits)), randn(target, 135, 600)
    together = ops.matmul(x, weight)
    assert 1e-6 < relative_error(together, x @ decoded(weight).T) < 1e-4
    assert torch.equal(ops.matmul(x[:15], weight), together[:15])
    assert torch.equal(torch.cat([ops.matmul(row, weight) for row in x[-3:].split(1)]), together[-3:])


@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_the_largest_trellis_sums_do_not_overflow(target, bits):
    """Zero codes give the lowest level, and these inputs are constant once they are scaled and rotated."""
    weight = random_packed(trellis.layout_of(20, 512, bits))
    weight.codes[:10], weight.codes[10:] = -1, 0
    x = unrotate_(torch.tensor([[1.0], [-1]]).repeat(1, 512)) / grid.decode_bfloat16(weight.col_scale)
    for rows in (x, x[:1], x[1:]):
        assert relative_error(ops.matmul(rows, weight), rows @ decoded(weight).T) < 1e-5


def test_more_trellis_tokens_than_one_wave_holds(target):
    check_matmul(target, random_packed(trellis.layout_of(17, 8200, 4)), randn(target, 450, 8200))


@cache
def rising_aims(bits):
    """From rows that suit the levels to rows whose costs overflow 16 bits, with the reference's path."""
    noise, previous = torch.randn(7, 96, generator=torch.Generator().manual_seed(bits)), torch.arange(7) * 601
    aim = (noise * torch.tensor([100, 130, 170, 200, 250, 400, 900])[:, None]).clamp(-500, 500)
    aim[1, 50], aim[2, 0] = 511.99, -512
    return aim, previous, search_streams(aim, previous, bits, 96)


@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_a_trellis_search_is_near_the_best_on_both_sides_of_an_overflow(target, bits):
    aim, previous, best = rising_aims(bits)
    windows = BACKEND.search_trellis(aim, previous, bits, 96)
    found, least = ((stream.levels(bits, CPU)[each] - aim).square().sum(1) for each in (windows, best))
    assert (found <= 1.01 * least).all()


@pytest.mark.parametrize("bits", trellis.WIDTHS)
def test_every_instruction_set_finds_the_same_trellis_stream(bits):
    aim = 160 * torch.randn(60, 96, generator=torch.Generator().manual_seed(0))
    found = [BACKEND.search_trellis(aim, torch.arange(60) * 68, bits, 96) for isa in ISAS for _ in on_isa(isa)]
    assert all(torch.equal(windows, found[0]) for windows in found)
