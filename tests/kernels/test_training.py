"""The CUDA kernels of a training step, against their definitions in torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dynquant_hf import QuantLinear
from dynquant_hf.format import Layout, trellis
from dynquant_hf.kernels import ops
from dynquant_hf.kernels.cuda.training import MAX_ADAPTERS, Placed, readable, training_kernels
from dynquant_hf.kernels.step import GATES, Norm
from dynquant_hf.train import frozen
from tests.kernels.training import InTorch
from tests.weights import random_packed

dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
sizes = st.sampled_from([8, 72, 1024, 1032, 4104])
tokens = st.integers(1, 5)
quick = settings(max_examples=20)


@pytest.fixture(scope="module", params=["cuda_on_cuda"])
def kernels():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return training_kernels(torch.device("cuda", 0))


def compare(kernels, run):
    """`run(kernels, rows)` gets its matrices from `rows`. All of them must agree afterwards, and so must their gaps."""
    results = []
    for each in (kernels, InTorch(kernels.device)):
        generator, made = torch.Generator().manual_seed(0), []

        def rows(count, size, dtype, gap=8, generator=generator, made=made):
            made.append((2 * torch.randn(count, size + gap, generator=generator)).to(kernels.device, dtype))
            return made[-1][:, :size]

        results.append([*(run(each, rows) or ()), *made])
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found, expected, rtol=max(1e-4, torch.finfo(found.dtype).eps), atol=1e-4)


@quick
@given(st.integers(1, 40), sizes, dtypes, st.booleans())
def test_a_weight_is_written_into_wider_rows(kernels, n, k, dtype, coded):
    layout = trellis.layout_of(n, k, 3) if coded else Layout(n, k, 4, 32, has_col_scale=True)
    layer, whole = QuantLinear(random_packed(layout)).cuda(), torch.ones(n + 1, k + 64, dtype=dtype).cuda()
    expected = whole.clone()
    expected[1:, :k] = ops.dequantize(layer.packed, dtype, "cuda")
    frozen.dequantize(layer, whole[1:, :k])
    assert torch.equal(whole, expected)


@quick
@given(tokens, sizes, dtypes, dtypes)
def test_copy(kernels, count, size, source, target):
    compare(kernels, lambda each, rows: each.copy(rows(count, size, source, gap=0), rows(count, size, target)))


@quick
@given(tokens, sizes, dtypes, st.sampled_from([*GATES]), st.booleans())
def test_gate(kernels, count, size, dtype, gate, in_place):
    def run(each, rows):
        x = rows(count, 2 * size + 8, dtype)
        x[0, :2] = torch.tensor([-300, 300])
        each.gate(gate, x, rows(count, size, dtype))
        each.gate_backward(gate, x, rows(count, size, dtype, gap=0), x if in_place else rows(count, 2 * size, dtype))

    compare(kernels, run)


@quick
@given(tokens, sizes, dtypes, dtypes, dtypes, st.sampled_from([0.0, 1.0]))
def test_norm(kernels, count, size, outer, inner, weights, offset):
    def run(each, rows):
        norm, x = Norm(rows(1, size, weights, gap=0)[0], 0.5, offset), rows(count, size, outer, gap=0)
        each.norm(norm, x, rows(count, size, inner))
        each.norm_backward(norm, x, rows(count, size, inner), rows(count, size, outer))

    compare(kernels, run)


@quick
@given(tokens, st.sampled_from([(16, 16), (24, 16), (128, 96), (256, 256)]), dtypes, dtypes, st.data())
def test_rotate(kernels, length, shape, dtype, angles, data):
    (size, turned), heads = shape, data.draw(st.sampled_from([1, 3, 20]))
    count, heads_first = data.draw(st.sampled_from([1, 2])), data.draw(st.booleans())

    def run(each, rows):
        x = rows(2 * length, heads * size, dtype).view(2, length, heads, size).transpose(1, 2)
        cos, sin = (rows(count * length, turned, angles, gap=0).view(count, length, turned) for _ in range(2))
        return [each.rotate(x.contiguous() if heads_first else x, cos, sin, back) for back in (False, True)]

    compare(kernels, run)


@quick
@given(
    st.lists(st.tuples(st.integers(1, 8), st.sampled_from([(0, 24), (24, 8), (32, 40)])), max_size=MAX_ADAPTERS),
    dtypes,
    dtypes,
    st.booleans(),
)
def test_move_adapters(kernels, adapters, stored, dtype, collect):
    def run(each, rows):
        placed = [
            Placed(rows(rank, 40, stored, gap=0), rows(n, rank, stored, gap=1), 0.3 * rank, first)
            for rank, (first, n) in adapters
        ]
        each.move_adapters(placed, rows(64, 40, dtype), rows(72, 64, dtype), collect)

    compare(kernels, run)


@quick
@given(st.sampled_from([2, 511, 4096, 50257]), dtypes, st.booleans())
def test_loss(kernels, size, dtype, in_place):
    logits = (8 * torch.randn(4, size, generator=torch.Generator().manual_seed(0))).to(kernels.device, dtype)
    logits[0, 1:-1], logits[3] = -torch.inf, logits[3] + 1000
    targets, leaf = torch.tensor([0, -100, size - 1, 1]).cuda(), logits.float().clone().requires_grad_()
    expected = torch.nn.functional.cross_entropy(leaf, targets, reduction="none")
    expected.sum().backward(grad := torch.tensor(3.0).cuda())
    losses, totals = kernels.loss(logits, targets, -100)
    kernels.loss_backward(logits, targets, -100, totals, grad, out := logits if in_place else logits + torch.nan)
    torch.testing.assert_close(losses, expected.detach())
    torch.testing.assert_close(out, leaf.grad.to(dtype), rtol=max(1e-4, torch.finfo(dtype).eps), atol=1e-5)


def test_only_aligned_rows_are_read_in_place():
    x = torch.arange(96.0).view(4, 24)
    for each in (x, x[:, 8:], x[:1].expand(3, -1)):
        assert readable(each) is each
    for each in (x[:, 1:9], x[:, :16:2], x.view(8, 12)[:, :8], x.view(8, 12).T):
        found = readable(each)
        assert found.is_contiguous() and not found.data_ptr() % 16 and torch.equal(found, each)
