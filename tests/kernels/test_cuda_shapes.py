"""Replays the launch shapes against each architecture's limits, by working out what the C++ launches ask for."""

from bisect import bisect
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dynquant_hf.format import WIDTHS, Layout, PackedWeight, trellis
from dynquant_hf.kernels.cuda import shapes, step_shapes
from dynquant_hf.kernels.cuda.shapes import Gpu, ceil_div
from dynquant_hf.kernels.step import MAX_HEAD_SIZE, Attend, Matrix, Product

# The architecture of the code, the device's multiprocessors, and its KiB of shared memory for a block.
DEVICES = {
    "T4": (75, 40, 64),
    "A100": (80, 108, 163),
    "RTX 3060": (86, 28, 99),
    "RTX 4090": (89, 128, 99),
    "H100": (90, 132, 227),
    "B200": (100, 148, 227),
    "RTX 5090": (120, 170, 99),
    "RTX 5090 from compute_90": (90, 170, 99),
    "RTX 5090 from compute_80": (80, 170, 99),
    "RTX 3060 from compute_75": (75, 28, 99),
    "one multiprocessor": (86, 1, 99),
}
GPUS = {name: Gpu(0, code, count, 1024 * size) for name, (code, count, size) in DEVICES.items()}
each_gpu = pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
quick = settings(max_examples=25, deadline=None, derandomize=True)
sizes = st.sampled_from([576, 4096, 14336, 28672, 53248, 128256]) | st.integers(1, 2**22)

# The lines of csrc/cuda that the functions below restate.
RESTATED = {
    "tiled.cuh": [
        "kAhead = 2, kWeightSlots = kAhead + 1;",
        "uint32_t codes[16][kBits == 8 ? 40 : 4 * (kBits | 1)];",
        "uint4 pieces[2][kTokens][8];",
        "(kWeightSlots + (queue.architecture == 90)) * sizeof(TokenSlot<kTokens>);",
        "4 * shape.warpgroups * kWeightSlots * sizeof(WeightSlot<kBits>);",
        "std::max(x_bytes + weight_bytes, 4 * kTokens * (64 * shape.warpgroups + 4));",
        "while (shape.warpgroups > 1 && shared() > queue.shared_limit) shape.warpgroups /= 2;",
    ],
    "decode.cuh": [
        "kDecodeWarps = 16;",
        "kDecodeDepth = kBits < 6 ? 2 : 1;",
        "std::min(queue.shared_limit, 180 * 1024) / 16;",
        "partial = a.m * (4 * splits * shape.tiles + 1), rows = a.m + (kTokens == 2 && w.col_scale);",
        "ceil_div(rows * (chunk + 1), 8) * 8;",
    ],
    "multiplier.cuh": ["kZeros = 8;", "return kZeros + chunk / 4;"],
    "step/fused.cu": ["ceil_div(m * (pieces + 1), 8) * 8 +", "sizeof(Header) + 16 * teams * team_size;"],
    "trellis/product.cu": [
        "kWarps = kDecodeWarps,",
        "WarpSums = float[kWarps][17];",
        "kGroupSize = kGroupTokens * sizeof(WarpSums);",
        "bytes = kGroupSize + inputs * a.m * a.spans * Rounded::kSpanSize;",
    ],
    "trellis/multiply.cuh": ["kGroupTokens = 4,"],
    "trellis/rounding.cuh": [
        "SpanBytes = Vector<uint32_t, 4>[4][8];",
        "struct alignas(16) SpanFacts",
        "kSpanSize = sizeof(SpanBytes) + sizeof(SpanFacts);",
    ],
    "trellis/tiled.cu": ["kWidest = 6,"],
    "step/attend.cuh": [
        "kMaxHeadSize = 256, kMaxGroup = 8;",
        "args.group * threads / 32 * record_size(args.attend.head_size);",
        "sizeof(Prepared<T>) + 4 * records",
    ],
    "step/attend.cu": ["kThreads = 512;"],
    "step/attend_tiled.cu": ["kThreads = kSize > 128 ? 256 : 512;"],
}


def tiled_bytes(gpu, shape, bits):
    def shared(warpgroups):
        x = (3 + (gpu.architecture == 90)) * 256 * shape.tokens
        weights = 4 * warpgroups * 3 * 64 * (40 if bits == 8 else 4 * (bits | 1))
        return max(x + weights, 4 * shape.tokens * (64 * warpgroups + 4))

    warpgroups = shape.warpgroups
    while warpgroups > 1 and shared(warpgroups) > gpu.shared_limit:
        warpgroups //= 2
    return shared(warpgroups)


def staged_pieces(rows, chunk, table):
    return ceil_div(rows * (chunk + 1), 8) * 8 + (8 + chunk // 4 if table else 0)


def decode_bytes(gpu, shape, k, m, bits):
    def staged(steps):
        return staged_pieces(m + (m <= 2), 16 * steps, table=m <= 2)  # with a column scale

    partial, depth, steps = m * (4 * shape.splits * shape.tiles + 1), 2 if bits < 6 else 1, ceil_div(k, 128)
    capacity = (min(gpu.shared_limit, 180 * 1024) // 16 - partial - staged(0)) // (staged(1) - staged(0))
    assert capacity >= depth
    if steps > capacity:
        turn = min(shape.splits, capacity // depth) * depth
        rounds = ceil_div(steps, turn)
        steps = turn * ceil_div(rounds, ceil_div(rounds, capacity // turn))
    return 16 * (staged(steps) + partial)


def fused_bytes(k, m, teams):
    header = 4 * 2 * 16 * (1 + 1 + 16)
    return header + 16 * teams * staged_pieces(m, 16 * ceil_div(k, 128), table=True)


def rounded_bytes(k, rows):
    return rows * ceil_div(k, 256) * (4 * 8 * 16 + 16)


def trellis_bytes(k, rows):
    return 4 * 4 * 16 * 17 + rounded_bytes(k, rows)


def attend_bytes(shape, size, dtype):
    prepared = 4 * (8 + 2) * 256 + 2 * 256 * dtype.itemsize + 16
    warps = 8 if shape.group and size > 128 else 16
    return prepared + 4 * max(1, shape.group) * warps * (size + 4)


def meta(*shape, dtype=torch.float32):
    """Only the shape and the dtype are looked at."""
    return SimpleNamespace(shape=shape, dtype=dtype)


@pytest.mark.parametrize("name", RESTATED)
def test_the_launches_still_compute_what_is_restated_here(name):
    source = " ".join((Path(__file__).parents[2] / "csrc/cuda" / name).read_text(encoding="utf-8").split())
    assert [line for line in RESTATED[name] if line not in source] == []


@each_gpu
@quick
@given(n=sizes, k=sizes, pairs=st.sampled_from([0, 2, 16, 256]))
def test_the_decode_kernel_fits(gpu, n, k, pairs):
    shape = shapes.decode_shape(gpu, n, k, pairs)
    assert min(shape.tiles, shape.splits) >= 1
    assert shape.tiles * shape.splits <= 16
    for m in range(1, 2 if pairs else shapes.DECODE_ROWS + 1):
        assert max(decode_bytes(gpu, shape, k, m, bits) for bits in WIDTHS) <= gpu.shared_limit


@each_gpu
@quick
@given(n=sizes, k=sizes)
def test_the_tiled_kernel_fits(gpu, n, k):
    assert bool(gpu.tiled_rows) == (gpu.architecture >= 80)
    for m in (m for m in (9, 32, 33, 64, 65, 128, 129, 768) if m <= gpu.tiled_rows):
        for shape in (shapes.tiled_shape(gpu, n, k, m), shapes.routed_shape(gpu, 16 * m, 16)):
            assert shape.tokens in (32, 64, 128)
            assert shape.warpgroups in (1, 2, 4)
            assert 1 <= shape.splits <= ceil_div(k, 128)
            assert max(tiled_bytes(gpu, shape, bits) for bits in WIDTHS) <= gpu.shared_limit


@each_gpu
@pytest.mark.parametrize(("rows", "teams"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_the_fused_product_fits_up_to_the_widest_input_that_it_takes(gpu, rows, teams):
    def shape_for(k, n):
        matrices = (Matrix(PackedWeight.empty(Layout(n, k, 4, 128), "meta")),) * teams
        operation = Product(meta(rows, k), matrices, meta(rows, n), gate="silu" if teams == 2 else None)
        return step_shapes.fused_shape(gpu, operation)

    widest = 8 * bisect(range(1, 2**15), False, key=lambda eighths: shape_for(8 * eighths, 64) is None)
    assert widest >= 4096
    for k, n in product((8, 576, 4096, widest), (8, 4096, 128256)):
        shape = shape_for(k, n)
        assert min(shape) >= 1
        assert teams * shape.tiles * shape.splits <= 16
        assert fused_bytes(k, rows, teams) <= gpu.shared_limit


@each_gpu
@quick
@given(n=sizes, k=sizes, pairs=st.sampled_from([0, 2, 16, 256]))
def test_the_trellis_decode_kernel_fits(gpu, n, k, pairs):
    for m in range(1, 2 if pairs else shapes.trellis_rows(gpu) + 1):
        shape = shapes.trellis_shape(gpu, (n,), k, m, pairs=pairs)
        assert min(shape.tiles, shape.splits) >= 1
        assert shape.tiles * shape.splits <= 16
        assert shapes.rounded_bytes(k, m) == rounded_bytes(k, m)
        assert not shapes.stages_trellis(gpu, k, m) or (m <= 4 and trellis_bytes(k, m) <= gpu.shared_limit)


@each_gpu
@pytest.mark.parametrize(("count", "gate"), [(1, None), (3, None), (1, "silu"), (2, "silu")])
def test_a_trellis_product_is_staged_only_where_it_fits(gpu, count, gate):
    teams = 2 if gate else 1
    for k, rows in product((8, 4096, 8192, 14336, 28672, 53248, 120000), (1, 2, 3, 8)):
        matrices = (Matrix(PackedWeight.empty(trellis.layout_of(4096, k, 4), "meta")),) * count
        operation = Product(meta(rows, k), matrices, meta(rows, 4096 * count // teams), gate=gate)
        whole, rounded, shape = step_shapes.trellis_shape(gpu, operation)
        assert whole
        assert step_shapes.fused_shape(gpu, operation) is None
        assert 1 <= teams * shape.tiles * shape.splits <= 16
        if rounded:
            assert rounded == rounded_bytes(k, rows * count)
            assert rows > 1 or k > 8192, "one token of an ordinary model takes one launch"
        else:
            assert trellis_bytes(k, rows * min(teams, count)) <= gpu.shared_limit


@each_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_attention_fits(gpu, dtype):
    for size, shared_by, rows, held in product(range(8, MAX_HEAD_SIZE + 1, 8), (1, 3, 4, 8, 32), (1, 64), (9, 9000)):
        keys = meta(rows, 2, held + 1, size, dtype=dtype)
        shape = step_shapes.attend_shape(gpu, Attend(None, meta(rows, 2 * shared_by * size), keys, keys, held, 1.0), 1)
        assert shape.splits >= 1
        assert attend_bytes(shape, size, dtype) <= gpu.shared_limit
        if shape.group:
            assert shape.group <= 8
            assert size in (64, 128, 256)
            assert dtype == torch.float16 or (dtype == torch.bfloat16 and gpu.architecture >= 80)


def test_only_a_gpu_with_hoppers_shared_memory_gets_its_shapes():
    hopper, small = GPUS["H100"], GPUS["RTX 5090 from compute_90"]
    assert (hopper.tiled_rows, small.tiled_rows) == (768, 128)
    assert shapes.tiled_shape(hopper, 14336, 4096, 512) == (128, 4, 1, 73)
    assert shapes.tiled_shape(hopper, 4096, 4096, 64) == (64, 2, 4, 64)
    assert shapes.routed_shape(hopper, 1024, 8) == (128, 4, 1, 0)
    assert tiled_bytes(small, shapes.tiled_shape(hopper, 4096, 4096, 65), 2) > small.shared_limit
