"""Times one 14336 x 4096 layer on the CPU: ours in each encoding and width, the read bandwidth and the peers.

Calls cycle through distinct weights, so that they come from memory as in a model. Each figure is a median.
DYNQUANT_CPU_ISA caps our instruction set, and OMP_NUM_THREADS sets everyone's threads.

    python benchmarks/cpu_layer.py
"""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor, nn

from dynquant_hf import QuantLinear
from dynquant_hf.format import WIDTHS, Layout, PackedWeight, grid, trellis
from dynquant_hf.kernels import registry
from dynquant_hf.kernels.backend import has_fast_bfloat16

try:
    import bitsandbytes
except ImportError:
    bitsandbytes = None

N, K, GROUP = 14336, 4096, 64
TOKENS = (1, 16, 256)
CYCLE_BYTES = 400 * 10**6
SECONDS_PER_FIGURE = 0.6
Layer = Callable[[Tensor], Tensor]


def median_seconds(calls: Sequence[Callable[[], object]]) -> float:
    calls[-1]()
    times: list[float] = []
    for call in cycle(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        if len(times) >= 3 and sum(times) > SECONDS_PER_FIGURE:
            break
    return statistics.median(times)


def ours(bits: int, perm: bool = False) -> tuple[Layer, int]:
    layout = Layout(N, K, bits, GROUP, has_col_scale=True, has_perm=perm)
    weight = PackedWeight(
        layout,
        torch.randint(-(2**31), 2**31, (N, layout.blocks * bits), dtype=torch.int32),
        torch.randint(256, (N, 2 * layout.groups_per_row), dtype=torch.uint8),
        grid.encode_bfloat16(torch.full((N,), 0.01)),
        grid.encode_bfloat16(torch.rand(K) / 2 + 0.5),
        torch.randperm(K).int() if perm else None,
    )
    return QuantLinear(weight).eval(), layout.nbytes


def ours_in_trellis(bits: int) -> tuple[Layer, int]:
    layout = trellis.layout_of(N, K, bits)
    weight = PackedWeight(
        layout,
        codes=torch.randint(-(2**31), 2**31, (N, layout.blocks * bits), dtype=torch.int32),
        row_scale=grid.encode_bfloat16(torch.full((N,), 0.0001)),
        col_scale=grid.encode_bfloat16(torch.rand(K) / 2 + 0.5),
    )
    return QuantLinear(weight).eval(), layout.nbytes


def dense(dtype: torch.dtype) -> tuple[Layer, int]:
    layer = nn.Linear(K, N, bias=False, dtype=dtype)
    return layer, layer.weight.nbytes


class TorchInt4:
    def __init__(self) -> None:
        self.codes = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (N, K), dtype=torch.int32), 1)
        self.groups = torch.rand(K // GROUP, N, 2, dtype=torch.bfloat16)

    def __call__(self, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(x, self.codes, GROUP, self.groups)


def nf4(dtype: torch.dtype) -> nn.Module:
    layer = bitsandbytes.nn.Linear4bit(K, N, False, dtype, compress_statistics=False, quant_type="nf4")
    return layer.to(dtype).to("cpu")


def contestants() -> Iterator[tuple[str, torch.dtype, Layer, int]]:
    for bits in WIDTHS:
        yield f"ours, {bits}-bit", torch.bfloat16, *ours(bits)
    yield "ours, 4-bit", torch.float32, *ours(4)
    yield "ours, 4-bit, act-order", torch.bfloat16, *ours(4, perm=True)
    for bits in trellis.WIDTHS:
        yield f"ours, {bits}-bit trellis", torch.bfloat16, *ours_in_trellis(bits)
    four_and_a_half_bits = N * K * 9 // 16
    yield "torch int4", torch.bfloat16, TorchInt4(), four_and_a_half_bits
    yield "nn.Linear", torch.bfloat16, *dense(torch.bfloat16)
    yield "nn.Linear", torch.float32, *dense(torch.float32)
    for dtype in (torch.bfloat16, torch.float32) if bitsandbytes else ():
        yield "bitsandbytes NF4", dtype, nf4(dtype).eval(), four_and_a_half_bits


def print_row(*cells: object) -> None:
    print("|", " | ".join(str(cell).removeprefix("torch.") for cell in cells), "|", flush=True)


@torch.no_grad()
def inference() -> None:
    memory = torch.ones(CYCLE_BYTES // 2)
    bandwidth = memory.nbytes / median_seconds([memory.sum])
    del memory
    print(f"Reading memory: {bandwidth / 1e9:.1f} GB/s\n")
    print_row("Layer", "Input", *(f"M={m}, ms" for m in TOKENS), "Share of bandwidth at M=1")
    print("|---|---|" + "--:|" * (len(TOKENS) + 1))
    for name, dtype, layer, nbytes in contestants():
        layer(torch.randn(1, K, dtype=dtype))  # a peer may repack its weight at the first call
        layers = [layer, *(copy.deepcopy(layer) for _ in range(CYCLE_BYTES // nbytes))]
        inputs = [torch.randn(m, K, dtype=dtype) for m in TOKENS]
        seconds = [median_seconds([partial(each, x) for each in layers]) for x in inputs]
        print_row(name, dtype, *(f"{s * 1000:.2f}" for s in seconds), f"{nbytes / seconds[0] / bandwidth:.0%}")


def step_milliseconds(layer: Layer, dtype: torch.dtype) -> str:
    x, grad = torch.randn(TOKENS[-1], K, dtype=dtype, requires_grad=True), torch.randn(TOKENS[-1], N, dtype=dtype)
    return f"{median_seconds([lambda: layer(x).backward(grad)]) * 1000:.0f}"


def training() -> None:
    print_row(
        f"Forward and input gradient, M={TOKENS[-1]}", "ours, 4-bit, ms", "4-bit trellis, ms", "bitsandbytes NF4, ms"
    )
    print("|---|--:|--:|--:|")
    for dtype in (torch.bfloat16, torch.float32):
        if dtype == torch.bfloat16 and not has_fast_bfloat16(torch.device("cpu")):
            continue  # the peer would take minutes for each step
        peer = step_milliseconds(nf4(dtype), dtype) if bitsandbytes else "not installed"
        print_row(dtype, *(step_milliseconds(make(4)[0], dtype) for make in (ours, ours_in_trellis)), peer)


def search() -> None:
    backend = registry.resolve("cpu", torch.device("cpu"))
    aim, previous = 130 * torch.randn(2048, 96), torch.zeros(2048, dtype=torch.int32)
    print_row("Trellis search", "ns for each aim")
    print("|---|--:|")
    for bits in trellis.WIDTHS:
        seconds = median_seconds([partial(backend.search_trellis, aim, previous, bits, 64)])
        print_row(f"{bits}-bit", f"{seconds / aim.numel() * 1e9:.0f}")


if __name__ == "__main__":
    isa = registry.resolve("cpu", torch.device("cpu")).isa
    print(f"{N} x {K}, groups of {GROUP}, {isa}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    inference()
    print()
    training()
    print()
    search()
