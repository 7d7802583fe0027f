"""What the CPU's decode step promises beyond parity, on every instruction set of this processor."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from dynquant_hf.kernels.cpu.step import CpuStep
from dynquant_hf.kernels.step import Add, Attend, Matrix, Product, Route
from tests.kernels import test_cpu
from tests.kernels.test_cpu import CPU, with_outliers
from tests.kernels.test_step import DTYPES, Maker, run_both, worst_row

STEPS = 3
target, set_threads = test_cpu.target, test_cpu.set_threads


def routed_block(rows):
    """Operations of every kind, each of which reads what the one before wrote, and their running state."""
    make, width, scheme = Maker(CPU, torch.bfloat16), 256, (4, 64, "compact", True)
    hidden, qkv, mixed, logits, weights = (make.noise(rows, size) for size in (width, 2 * width, width, 8, 2))
    experts, inner, parts = torch.zeros(rows, 2).long(), make.noise(2 * rows, 200), make.noise(2 * rows, width)
    projections = (make.matrix(width, width, scheme, rank=20), make.matrix(width, width, None, bias=True, rank=4))
    operations = [
        Product(hidden, projections, qkv, make.norm(width)),
        Attend(qkv, mixed, *(make.stored(rows, 2, 400 + STEPS, 64) for _ in range(2)), 400, 0.125),
        Product(mixed, (make.matrix(width, width, scheme),), hidden, factor=1.0),
        Product(hidden, (make.matrix(8, width, None),), logits),
        Route(logits, experts, weights, True),
        Product(hidden, (make.matrix(400, width, scheme, experts=8),), inner, make.norm(width), "silu", None, experts),
        Product(inner, (make.matrix(width, 200, scheme, experts=8),), parts, experts=experts),
        Add(parts, hidden, 0.5, weights, make.norm(width)),
    ]
    return 4 * operations, hidden


def decoded_by(operations, hidden):
    step = CpuStep(operations, CPU, STEPS)
    for index in range(STEPS):
        step.start(index)
    assert hidden.isfinite().all()
    return hidden


@pytest.mark.parametrize("rows", [1, 5])
def test_results_do_not_depend_on_the_threads(target, set_threads, rows):
    results = []
    for threads in (1, 2, 3, 16):
        set_threads(threads)
        results.append(decoded_by(*routed_block(rows)))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="finds OpenMP among the process's symbols")
def test_the_runtime_may_give_fewer_threads_than_asked(set_threads):
    set_threads(4)
    expected, openmp = decoded_by(*routed_block(2)), ctypes.CDLL(None)
    levels, block = openmp.omp_get_max_active_levels(), routed_block(2)
    openmp.omp_set_max_active_levels(0)
    try:
        assert torch.equal(decoded_by(*block), expected)
    finally:
        openmp.omp_set_max_active_levels(levels)


def test_several_python_threads_decode_at_once(set_threads):
    set_threads(3)
    expected, blocks = decoded_by(*routed_block(2)), [routed_block(2) for _ in range(4)]
    with ThreadPoolExecutor(len(blocks)) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(lambda block: decoded_by(*block), blocks))


@pytest.mark.parametrize("experts", [None, 2])
def test_a_row_gets_the_same_bits_among_more_rows_than_one_batch_holds(target, experts):
    make, rows = Maker(CPU), 75
    if experts:
        matrices, chosen = (make.matrix(74, 72, (4, 32), experts=experts),), (torch.arange(rows) % 7 == 0).long()
    else:
        matrices, chosen = (make.matrix(37, 72, (4, 32), rank=5), make.matrix(37, 72, None, rank=17)), None
    operation = Product(make.noise(rows, 72), matrices, make.noise(rows, 37), make.norm(72), "silu", experts=chosen)
    alone = [
        replace(operation, x=x, out=torch.zeros(1, 37), experts=chosen[row : row + 1] if experts else None)
        for row, x in enumerate(operation.x.split(1))
    ]
    CpuStep([operation, *alone], CPU, 1).start(0)
    assert torch.equal(operation.out, torch.cat([each.out for each in alone]))


def test_a_row_without_an_expert_gets_zeros(target):
    make = Maker(CPU)
    bank, out = make.matrix(40, 64, (4, 32), experts=2), make.noise(3, 40)
    CpuStep([Product(make.noise(3, 64), (bank,), out, experts=torch.tensor([-1, 1, 2]))], CPU, 1).start(0)
    assert out.any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(("n", "k"), [(8, 200), (200, 8)])
def test_narrow_matrices_keep_16_bits_of_their_inputs(target, n, k):
    make = Maker(CPU)
    operation = Product(make.noise(3, k), (make.matrix(n, k, (4, 32)),), make.noise(3, n))
    assert worst_row(*run_both(operation, "out")) < 1e-4


@pytest.mark.parametrize("rows", [1, 40])
def test_outliers_spare_the_other_inputs(target, rows):
    weight, x = with_outliers([5, 9, 100, 250], 1000, rows)
    assert worst_row(*run_both(Product(x, (Matrix(weight),), torch.zeros(rows, 64)), "out")) < 0.04


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [8, 24, 72])
def test_a_float_row_that_is_not_finite_spoils_its_own_output_only(target, dtype, k):
    make = Maker(CPU, dtype)
    matrix = make.matrix(21, k, None, rank=3)
    matrix.weight[7], matrix.update.b[12] = torch.nan, torch.inf
    ((found, wanted),) = run_both(Product(make.noise(4, k), (matrix,), make.noise(4, 21)), "out")
    assert torch.equal(found.isfinite(), wanted.isfinite())
    torch.testing.assert_close(found[wanted.isfinite()], wanted[wanted.isfinite()])


@pytest.mark.parametrize("size", [24, 72, 80])
def test_attention_with_heads_of_odd_sizes_and_large_scores(target, size):
    make, held = Maker(CPU), 256
    keys, values = (make.stored(2, 1, held + 1, size) for _ in range(2))
    mask = torch.arange(held) >= torch.tensor([[0], [held]])
    operation = Attend(make.noise(2, 7 * size), make.noise(2, 5 * size), keys, values, held, 5.0, mask=mask)
    assert worst_row(run_both(operation, "out", "keys", "values")[0]) < 1e-4


@pytest.mark.parametrize("gate", ["silu", "gelu_tanh"])
def test_gates_over_the_range_of_their_inputs(target, gate):
    sizes = torch.logspace(-6, 6, 200)
    weight = torch.zeros(800, 8)
    weight[:, 0] = torch.cat([sizes, -sizes, torch.ones(400)])
    (pair,) = run_both(Product(torch.ones(1, 8), (Matrix(weight),), torch.zeros(1, 400), gate=gate), "out")
    torch.testing.assert_close(*pair, rtol=1e-5, atol=1e-6)
