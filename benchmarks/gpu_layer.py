"""Times the seven projections of a Llama-3-8B layer on the GPU: ours, the read floor and the peers.

Inputs are bfloat16. Each shape is timed in a CUDA graph that cycles through distinct weights, and every time is the
median of nine repeats.

    python benchmarks/gpu_layer.py
    python benchmarks/gpu_layer.py --trellis   # only that encoding, and the affine cases nearest to it
"""

import argparse
import copy
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from gpu_timing import copies_for, eager_time, graph_time, print_header, print_row, random_weight, random_weights
from torch import Tensor, nn

from dynquant_hf.format import Layout, trellis
from dynquant_hf.kernels import ops
from dynquant_hf.nn import QuantLinear

try:
    import bitsandbytes
except ImportError:
    bitsandbytes = None

# (outputs, inputs): how often the shape occurs in a layer.
SHAPES = {(4096, 4096): 2, (1024, 4096): 2, (14336, 4096): 2, (4096, 14336): 1}
Layers = list[Callable[[Tensor], Tensor]]


class Case(NamedTuple):
    bits: int
    m: int
    group_size: int = 128
    col_scale: bool = False
    perm: bool = False
    coded: bool = False  # a trellis, which has no options but its width

    def layout(self, n: int, k: int) -> Layout:
        if self.coded:
            return trellis.layout_of(n, k, self.bits)
        return Layout(n, k, self.bits, self.group_size, has_col_scale=self.col_scale, has_perm=self.perm)

    def __str__(self) -> str:
        if self.coded:
            return f"{self.bits}-bit trellis, M={self.m}"
        extras = ", column scale" * self.col_scale + ", act-order" * self.perm
        return f"{self.bits}-bit, group {self.group_size}{extras}, M={self.m}"


# The default config gives nearly every layer a column scale, so those cases come first. Layers without one come from
# `portable=True` and from other tools' checkpoints.
CASES = [
    *(Case(bits, 1, 64, col_scale=True) for bits in (4, 2, 3, 5, 6, 8)),
    *(Case(bits, 1, group_size, col_scale=True) for bits, group_size in ((4, 128), (4, 32), (3, 32))),
    *(Case(4, m, 64, col_scale=True) for m in (4, 8, 16, 32, 64, 128, 256, 512, 2048)),
    *(Case(bits, 1) for bits in (4, 2, 3, 5, 6, 8)),
    *(Case(4, m) for m in (4, 8, 16, 32, 64, 128, 256, 512, 2048)),
    *(Case(4, m, perm=True) for m in (1, 16, 64, 2048)),
]
TRELLIS_CASES = [
    *(Case(bits, 1, coded=True) for bits in (4, 2, 3, 5, 6)),
    *(Case(4, m, coded=True) for m in (2, 4, 8, 16, 32, 64, 128, 512, 2048)),
]


def ours(case: Case, n: int, k: int) -> Layers:
    return [partial(ops.matmul, weight=weight, backend="cuda") for weight in random_weights(case.layout(n, k))]


def dense(n: int, k: int) -> Layers:
    weight = torch.randn(n, k, dtype=torch.bfloat16, device="cuda") / 50
    return [partial(nn.functional.linear, weight=weight.clone()) for _ in range(copies_for(weight.nbytes))]


def tinygemm(group_size: int, n: int, k: int) -> Layers:
    codes = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda"), 8)
    groups = torch.rand(k // group_size, n, 2, dtype=torch.bfloat16, device="cuda") / 100
    return [
        partial(torch._weight_int4pack_mm, mat2=codes.clone(), qGroupSize=group_size, qScaleAndZeros=groups.clone())
        for _ in range(copies_for(codes.nbytes))
    ]


def nf4_layer(n: int, k: int) -> nn.Module:
    layer = bitsandbytes.nn.Linear4bit(k, n, False, torch.bfloat16, False, "nf4", device="meta")
    weight = torch.randn(n, k, dtype=torch.bfloat16, device="cuda") / 50
    layer.weight = bitsandbytes.nn.Params4bit(weight, False, compress_statistics=False, quant_type="nf4")
    return layer.to("cuda")


def nf4(n: int, k: int) -> Layers:
    layer = nf4_layer(n, k)
    return [copy.deepcopy(layer) for _ in range(copies_for(n * k // 2))]


@triton.jit
def read_kernel(words, out, count, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    values = tl.load(words + at, mask=at < count, other=1)
    tl.store(out + at * 0, values, mask=values == 0)  # never true, but it keeps the loads


@cache
def floor_time(nbytes: int) -> float:
    """An ordinary kernel that only reads so many bytes, at the best of three block sizes."""
    count = nbytes // 64 * 16
    buffers = [
        torch.randint(1, 2**31 - 1, (count,), dtype=torch.int32, device="cuda") for _ in range(copies_for(nbytes))
    ]
    return min(
        graph_time([partial(read_kernel[(triton.cdiv(count, size),)], words, words, count, size) for words in buffers])
        for size in (1024, 2048, 4096)
    )


@cache
def shape_times(m: int, make: Callable[..., Layers], *options: object, spaced: bool = False) -> list[float]:
    """With `spaced`, a tiny torch kernel precedes every call, and its own time is taken off."""
    times = []
    for n, k in SHAPES:
        x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
        calls = [partial(layer, x) for layer in make(*options, n, k)]
        if spaced:
            pairs = [step for call in calls for step in (x.neg_, call)]
            times.append(2 * graph_time(pairs) - graph_time([x.neg_] * 100))
        else:
            times.append(graph_time(calls))
    return times


def layer_time(times: list[float]) -> float:
    return sum(time * count for time, count in zip(times, SHAPES.values(), strict=True))


def report(case: Case, spaced: bool = False) -> None:
    times = shape_times(case.m, ours, case, spaced=spaced)
    own, bf16 = layer_time(times), layer_time(shape_times(case.m, dense, spaced=spaced))
    floor = layer_time([floor_time(case.layout(n, k).nbytes) for n, k in SHAPES])
    comparable = case.bits == 4 and not (case.perm or case.coded)
    tiny = comparable and case.m <= 64 and layer_time(shape_times(case.m, tinygemm, case.group_size, spaced=spaced))
    normal = comparable and bitsandbytes and layer_time(shape_times(case.m, nf4, spaced=spaced))
    name = f"{case}{', each behind a torch kernel' * spaced}"
    ratios = (f"{bf16 / own:.2f}", f"{tiny / own:.2f}" if tiny else "")
    print_row(name, " / ".join(f"{time:.1f}" for time in times), own, floor, bf16, tiny or "", normal or "", *ratios)


def report_dtypes() -> None:
    """Before sm_80, bfloat16 is scaled into float16 to reach the tensor cores."""
    print_header("14336×4096, 4-bit, group 64, column scale", "float16", "bfloat16", "ratio")
    layers = ours(Case(4, 1, 64, col_scale=True), 14336, 4096)
    for m in (1, 2, 8, 16, 64, 2048):
        inputs = (torch.randn(m, 4096, dtype=dtype, device="cuda") for dtype in (torch.float16, torch.bfloat16))
        half, brain = (graph_time([partial(layer, x) for layer in layers]) for x in inputs)
        print_row(f"M={m}", half, brain, f"{brain / half:.2f}")


def report_host_time() -> None:
    x = torch.randn(1, 1, 4096, dtype=torch.bfloat16, device="cuda")
    layers = {
        "nn.Linear": nn.Linear(4096, 1024, bias=False, dtype=torch.bfloat16, device="cuda"),
        "QuantLinear": QuantLinear(random_weight(Case(4, 1, 64, col_scale=True).layout(1024, 4096)), None),
    }
    if bitsandbytes:
        layers["bitsandbytes NF4"] = nf4_layer(1024, 4096)
    times = {name: eager_time(partial(layer.eval(), x)) for name, layer in layers.items()}
    print_header("Eager call, M=1", "host µs", "speed over nn.Linear")
    for name, time in times.items():
        print_row(name, time, f"{times['nn.Linear'] / time:.2f}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trellis", action="store_true")
    only_trellis = parser.parse_args().trellis
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds for one layer.")
    shapes = " / ".join(f"{n}×{k}" for n, k in SHAPES)
    print_header("Case", shapes, "ours", "read floor", "bf16", "tinygemm", "NF4", "speed over bf16", "over tinygemm")
    nearest = [Case(case.bits, case.m, 64, col_scale=True) for case in TRELLIS_CASES]
    for case in [*(nearest if only_trellis else CASES), *TRELLIS_CASES]:
        report(case)
    if only_trellis:
        return
    for case in (Case(4, 1, 64, col_scale=True), Case(4, 1)):
        report(case, spaced=True)
    report_dtypes()
    report_host_time()


if __name__ == "__main__":
    main()
