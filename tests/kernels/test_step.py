"""Each native operation of a decode step against its definition."""

from dataclasses import is_dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dynquant_hf.format import GROUP_SIZES, WIDTHS, Layout, PackedWeight, trellis
from dynquant_hf.kernels.cpu.step import CpuStep
from dynquant_hf.kernels.cuda.step import CudaStep
from dynquant_hf.kernels.step import Add, Attend, LowRank, Matrix, Norm, Product, Route
from tests.weights import random_packed, relative_error

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
DEVICES = [torch.device("cpu")] + [torch.device("cuda", 0)] * torch.cuda.is_available()
#: For products with packed weights. The CPU rounds their inputs to bytes, and a GPU to 16 bits.
TOLERANCES = {"cpu": 0.025, "cuda": 0.006}


@pytest.fixture(scope="session", params=DEVICES, ids=lambda device: f"{device.type}_on_{device.type}")
def device(request):
    return request.param


class Maker:
    def __init__(self, device, dtype=torch.float32, seed=0):
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(seed)

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device)

    def stored(self, *shape, size=1.0):
        return (size * self.noise(*shape)).to(self.dtype)

    def norm(self, size, offset=0.0):
        return Norm(self.stored(size), 1e-5, offset)

    def matrix(self, n, k, scheme, bias=False, rank=0, experts=1):
        if scheme is None:
            weight = self.stored(n, k, size=0.02)
        else:
            weight = random_packed(Layout(n, k, *scheme, experts=experts), seed=n).to(self.device)
        update = LowRank(self.stored(rank, k, size=0.05), self.stored(n, rank, size=0.05), 1.5) if rank else None
        return Matrix(weight, self.stored(n, size=0.1) if bias else None, update)


def copied_to_cpu(value):
    """The definitions run there, so that a sanitizer has only our kernels to watch."""
    if isinstance(value, torch.Tensor):
        return value.to("cpu", copy=True)
    if isinstance(value, PackedWeight):
        return value.to("cpu")
    if is_dataclass(value):
        return replace(value, **{name: copied_to_cpu(each) for name, each in vars(value).items()})
    return tuple(map(copied_to_cpu, value)) if isinstance(value, tuple) else value


def run_both(operation, *written, step=0, steps=1):
    """The kernels' results, and the definition's. The step runs twice, so that state left behind would show."""
    device = getattr(operation, written[0]).device
    twin = copied_to_cpu(operation)
    native = (CudaStep if device.type == "cuda" else CpuStep)([operation], device, steps)
    for _ in range(2):
        twin.run(step)
        native.start(step)
        native.join()
    return [(getattr(operation, name).cpu(), getattr(twin, name)) for name in written]


def worst_row(pair):
    return max(relative_error(found, wanted) for found, wanted in zip(*pair, strict=True))


schemes = st.tuples(
    st.sampled_from(WIDTHS), st.sampled_from(GROUP_SIZES), st.sampled_from(["compact", "wide"]), st.booleans()
)


@settings(max_examples=60)
@given(data=st.data())
def test_a_product(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    make, k, rows = Maker(device, pick(*DTYPES)), pick(40, 128, 576, 1160), pick(1, 1, 2, 2, 3, 8, 19)
    gate, factor = pick((None, None), (None, 0.5), ("silu", None), ("gelu_tanh", None))
    n = pick(72, 128, 301)
    sizes = pick([2 * n], [n, n]) if gate else pick([n], [n, 48], [n, 17, 80])
    kinds = [pick("packed", "packed", "packed", "permuted", "float" if rows <= 8 else "packed") for _ in sizes]
    matrices = tuple(
        make.matrix(
            size,
            k,
            None if kind == "float" else (*data.draw(schemes), kind == "permuted"),
            bias=pick(False, True),
            rank=pick(0, 0, 3, 16),
        )
        for size, kind in zip(sizes, kinds, strict=True)
    )
    norm, out = pick(None, make.norm(k), make.norm(k, 1.0)), 0.1 * make.noise(rows, n if gate else sum(sizes))
    (pair,) = run_both(Product(make.noise(rows, k), matrices, out, norm, gate, factor), "out")
    assert worst_row(pair) < TOLERANCES[device.type] * (2 if gate else 1)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(
    ("n", "k", "rows", "gate"), [(4400, 264, 1, "silu"), (48, 20000, 2, None), (40, 9000, 5, None)]
)
def test_a_large_product(device, bits, n, k, rows, gate):
    make = Maker(device, torch.bfloat16)
    matrices = (make.matrix(n, k, (bits, 64, "compact", True)), make.matrix(n, k, (4, 32, "compact", True)))
    out = make.noise(rows, n if gate else 2 * n)
    (pair,) = run_both(Product(make.noise(rows, k), matrices, out, make.norm(k), gate), "out")
    assert worst_row(pair) < TOLERANCES[device.type] * (2 if gate else 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_float_head(device, dtype, rows):
    make = Maker(device, dtype)
    operation = Product(make.noise(rows, 136), (make.matrix(2003, 136, None),), make.noise(rows, 2003), make.norm(136))
    assert worst_row(*run_both(operation, "out")) < 1e-5


@pytest.mark.parametrize("rows", [2, 4])
@pytest.mark.parametrize("size", [1e-12, 1e-5, 3e4, 1e12])
def test_inputs_keep_the_range_of_float32(device, rows, size):
    make = Maker(device)
    x = make.noise(rows, 256)
    x[1] *= size
    operation = Product(x, (make.matrix(64, 256, (4, 64, "compact", True)),), make.noise(rows, 64))
    assert worst_row(*run_both(operation, "out")) < TOLERANCES[device.type]


@given(schemes, st.sampled_from([1, 2, 5]), st.sampled_from([1, 3]), st.booleans())
@settings(max_examples=15)
def test_experts(device, scheme, tokens, slots, gated):
    make = Maker(device, torch.bfloat16, seed=tokens)
    experts = make.noise(tokens, 8).topk(slots).indices
    x, out = make.noise(tokens if gated else tokens * slots, 136), make.noise(tokens * slots, 72)
    bank = make.matrix(144 if gated else 72, 136, scheme, experts=8)
    operation = Product(x, (bank,), out, *((make.norm(136), "silu") if gated else ()), experts=experts)
    assert worst_row(*run_both(operation, "out")) < TOLERANCES[device.type] * (2 if gated else 1)


def coded(bits):
    return bits, -1, trellis.NAME, True


def check_product(operation):
    tolerance = TOLERANCES[operation.out.device.type] * (2 if operation.gate else 1)
    assert worst_row(*run_both(operation, "out")) < tolerance


@pytest.mark.parametrize("rows", [1, 2, 3, 16, 40])
@pytest.mark.parametrize("k", [40, 512, 576])
def test_trellis_products(device, k, rows):
    """The four products of a block. Each matrix has column scales of its own."""
    make = Maker(device, DTYPES[rows % 3])
    x, norm = make.noise(rows, k), make.norm(k)
    qkv = make.matrix(72, k, coded(3), bias=True), make.matrix(17, k, coded(5), rank=3), make.matrix(48, k, coded(6))
    check_product(Product(x, qkv, make.noise(rows, 137), norm))
    check_product(Product(x, (make.matrix(301, k, coded(4), rank=16),), 0.1 * make.noise(rows, 301), factor=0.5))
    pair = make.matrix(72, k, coded(2), rank=3), make.matrix(72, k, coded(4), bias=True)
    check_product(Product(x, pair, make.noise(rows, 72), norm, "silu"))
    check_product(Product(x, (make.matrix(144, k, coded(3), bias=True),), make.noise(rows, 72), norm, "gelu_tanh"))


@settings(max_examples=40)
@given(data=st.data())
def test_a_product_that_mixes_trellis_with_other_weights(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    make, k, rows = Maker(device, pick(*DTYPES)), pick(8, 96, 256, 264, 1160), pick(1, 1, 2, 3, 8, 16, 40)
    gate, factor = pick((None, None), (None, 0.5), ("silu", None))
    sizes = [72, 72] if gate else pick([128, 48], [72, 17, 80])
    streams = [coded(bits) for bits in trellis.WIDTHS]
    others = [(8, 64, "compact", True), (4, 32, "wide", False, True), None if rows <= 8 else (3, 128, "compact")]
    kinds = data.draw(st.permutations([pick(*streams), pick(*others), pick(*streams, *others)][: len(sizes)]))
    matrices = tuple(
        make.matrix(size, k, kind, bias=pick(False, True), rank=pick(0, 0, 3, 16))
        for size, kind in zip(sizes, kinds, strict=True)
    )
    out = 0.1 * make.noise(rows, 72 if gate else sum(sizes))
    check_product(Product(make.noise(rows, k), matrices, out, pick(None, make.norm(k, 1.0)), gate, factor))


@pytest.mark.parametrize(
    ("n", "k", "rows", "bits", "gate"),
    [(4400, 264, 1, 3, "silu"), (40, 14336, 1, 4, None), (24, 20000, 2, 2, None), (40, 9000, 5, 5, None)],
)
def test_a_large_trellis_product(device, n, k, rows, bits, gate):
    make = Maker(device, torch.bfloat16)
    matrices = make.matrix(n, k, coded(bits)), make.matrix(n, k, coded(bits + 1))
    check_product(Product(make.noise(rows, k), matrices, make.noise(rows, n if gate else 2 * n), make.norm(k), gate))


@pytest.mark.parametrize("rows", [1, 2, 4])
@pytest.mark.parametrize("size", [1e-12, 3e4, 1e12])
def test_trellis_inputs_keep_the_range_of_float32(device, rows, size):
    make = Maker(device)
    x = make.noise(rows, 320)
    x[-1] *= size
    check_product(Product(x, (make.matrix(64, 320, coded(4)),), make.noise(rows, 64)))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("bits", "tokens", "slots", "k"), [(2, 1, 1, 136), (3, 1, 3, 512), (4, 2, 3, 576), (5, 5, 1, 64), (6, 16, 2, 136)]
)
def test_trellis_experts(device, bits, tokens, slots, k, gated):
    make = Maker(device, torch.bfloat16, seed=tokens)
    experts = make.noise(tokens, 8).topk(slots).indices
    x, out = make.noise(tokens if gated else tokens * slots, k), make.noise(tokens * slots, 72)
    bank = make.matrix(144 if gated else 72, k, coded(bits), experts=8)
    check_product(Product(x, (bank,), out, *((make.norm(k), "silu") if gated else ()), experts=experts))


@settings(max_examples=60)
@given(data=st.data())
def test_attention(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    make, size, (heads, key_heads) = (
        Maker(device, pick(*DTYPES)),
        pick(8, 64, 96, 128, 256),
        pick((2, 2), (6, 2), (7, 1)),
    )
    rows, held, step = pick(1, 3, 24), pick(0, 1, 37, 300), pick(0, 2)
    held = pick(held, 1500) if rows < 24 else held
    keys, values = (make.stored(rows, key_heads, held + 3, size) for _ in range(2))
    keys[:, :, held + step :] = values[:, :, held + step :] = 100
    mask = pick(None, torch.arange(held, device=device) >= held * 0.9 * make.noise(rows, 1).sigmoid())
    operation = Attend(
        make.noise(rows, (heads + 2 * key_heads) * size),
        make.noise(rows, heads * size),
        keys,
        values,
        held,
        size**-0.5,
        pick(None, *(make.noise(3, rows, 2, rotated).clamp(-1, 1) for rotated in (size, size // 2))),
        mask,
        *pick((None, None), (make.norm(size), make.norm(size, 1.0))),
        window=pick(0, 1, 20, 1000),
        cap=pick(0.0, 1.5),
    )
    out, *cached = run_both(operation, "out", "keys", "values", step=step, steps=3)
    tolerance = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 8e-3}[make.dtype]
    assert worst_row(out) < tolerance
    for found, wanted in cached:
        assert relative_error(found[:, :, held + step], wanted[:, :, held + step]) < tolerance
        found[:, :, held + step] = wanted[:, :, held + step]
        assert torch.equal(found, wanted)


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(("count", "slots"), [(4, 4), (8, 2), (130, 8), (70, 40)])
def test_routing(device, count, slots, normalised):
    make = Maker(device)
    experts = torch.zeros(3, slots, dtype=torch.int64, device=device)
    operation = Route(make.noise(3, count), experts, make.noise(3, slots), normalised)
    chosen, weights = run_both(operation, "experts", "weights")
    assert torch.equal(*chosen)
    assert worst_row(weights) < 1e-5


@pytest.mark.parametrize("value", [0.0, torch.nan, -torch.inf])
def test_routing_stays_inside_the_bank(device, value):
    experts = torch.full((1, 3), -1, device=device)
    operation = Route(torch.full((1, 5), value, device=device), experts, torch.zeros(1, 3, device=device), True)
    run_both(operation, "experts", "weights")
    assert set(experts[0].tolist()) <= set(range(5))
    assert value != 0 or len(experts.unique()) == 3


@pytest.mark.parametrize(("slots", "normed"), [(1, True), (3, False), (2, True)])
@pytest.mark.parametrize("width", [40, 2056])
def test_adding(device, slots, normed, width):
    make = Maker(device, torch.bfloat16)
    weights, norm = make.noise(3, slots) if slots > 1 else None, make.norm(width, 1.0) if normed else None
    assert (
        worst_row(*run_both(Add(make.noise(3 * slots, width), make.noise(3, width), 0.7, weights, norm), "out")) < 1e-5
    )


def test_tensors_that_do_not_fit_are_refused(device):
    make, kind = Maker(device), CudaStep if device.type == "cuda" else CpuStep
    product = Product(make.noise(2, 64), (make.matrix(32, 64, (4, 32)),), make.noise(2, 32), make.norm(64))
    attend = Attend(make.noise(1, 48), make.noise(1, 16), make.noise(1, 1, 4, 16), make.noise(1, 1, 4, 16), 3, 1.0)
    wrong = [
        replace(product, x=make.noise(2, 56), norm=None),
        replace(product, x=make.noise(64, 2).T),
        replace(product, out=make.noise(2, 31)),
        replace(product, out=make.noise(2, 32).half()),
        replace(product, norm=make.norm(8)),
        replace(attend, held=4),
        replace(attend, values=make.noise(1, 1, 3, 16)),
    ]
    for operation in wrong:
        with pytest.raises(ValueError, match="A decode step"):
            kind([operation], device, 1)
    with pytest.raises(IndexError):
        kind([product, attend], device, 1).start(1)
