"""Times the Triton backend on the seven projections of a Llama-3-8B layer, as gpu_layer.py times the CUDA one.

python benchmarks/gpu_triton.py [--encoding affine|trellis]
"""

import argparse
from functools import partial

import torch
import triton
from gpu_layer import SHAPES, Case, Layers, bitsandbytes, dense, layer_time, nf4, nf4_layer, shape_times
from gpu_timing import copies_for, eager_time, print_header, print_row, random_weight, random_weights

from dynquant_hf.format import PackedWeight, grid, trellis
from dynquant_hf.kernels import ops, registry
from dynquant_hf.nn import QuantLinear

CASES = [
    Case(4, 1),
    *(Case(bits, 1, 64, col_scale=True) for bits in (4, 2, 3, 5, 6, 8)),
    *(Case(4, m, 64, col_scale=True) for m in (4, 16, 32, 64, 2048)),
]
# Widths and token counts.
TRELLIS_CASES = [*((bits, 1) for bits in trellis.WIDTHS), *((4, m) for m in (4, 16, 32, 64, 2048))]


def ours(case: Case, n: int, k: int) -> Layers:
    return [partial(ops.matmul, weight=weight, backend="triton") for weight in random_weights(case.layout(n, k))]


def random_streams(bits: int, n: int, k: int) -> PackedWeight:
    layout = trellis.layout_of(n, k, bits)
    codes = PackedWeight.empty(layout, "cuda").codes.random_(-(2**31), 2**31)
    scales = torch.full((n,), 1.5e-4, device="cuda"), torch.randn(k, device="cuda").sign()
    return PackedWeight(layout, codes, *map(grid.encode_bfloat16, scales))


def our_trellis(bits: int, n: int, k: int) -> Layers:
    count = copies_for(trellis.layout_of(n, k, bits).nbytes)
    return [partial(ops.matmul, weight=random_streams(bits, n, k), backend="triton") for _ in range(count)]


def call_time(weight: PackedWeight) -> float:
    layer = QuantLinear(weight).eval()
    layer.backend_choice = "triton"
    return eager_time(partial(layer, torch.randn(1, 1, 4096, dtype=torch.bfloat16, device="cuda")))


def time_trellis() -> None:
    print_header("Trellis", " / ".join(f"{n}×{k}" for n, k in SHAPES), "Triton")
    for bits, m in TRELLIS_CASES:
        times = shape_times(m, our_trellis, bits)
        print_row(f"{bits}-bit, M={m}", " / ".join(f"{time:.1f}" for time in times), layer_time(times))
    print_header("Eager call, M=1", "host µs")
    print_row("Trellis QuantLinear on Triton", call_time(random_streams(4, 1024, 4096)))

    aim, previous = 130 * torch.randn(4096, 96, device="cuda"), torch.zeros(4096, dtype=torch.int32, device="cuda")
    print_header("Search of 4096 rows, keeping 64 of 96 columns", "µs", "seconds for 10⁹ weights")
    for bits in trellis.WIDTHS:
        time = eager_time(partial(registry.backends()["triton"].search_trellis, aim, previous, bits, 64), 5, wait=True)
        print_row(f"{bits}-bit", time, time * 1000 / (4096 * 64))


def time_affine() -> None:
    print_header("Case", " / ".join(f"{n}×{k}" for n, k in SHAPES), "Triton", "bf16", "NF4", "speed over NF4")
    for case in CASES:
        times = shape_times(case.m, ours, case)
        own, bf16 = layer_time(times), layer_time(shape_times(case.m, dense))
        normal = case.bits == 4 and bitsandbytes and layer_time(shape_times(case.m, nf4))
        peer = (normal, f"{normal / own:.2f}") if normal else ("", "")
        print_row(case, " / ".join(f"{time:.1f}" for time in times), own, bf16, *peer)

    print_header("Eager call, M=1", "host µs")
    print_row("QuantLinear on Triton", call_time(random_weight(CASES[1].layout(1024, 4096))))
    if bitsandbytes:
        x = torch.randn(1, 1, 4096, dtype=torch.bfloat16, device="cuda")
        print_row("bitsandbytes NF4", eager_time(partial(nf4_layer(1024, 4096), x)))


@torch.no_grad()
def main() -> None:
    tables = {"affine": time_affine, "trellis": time_trellis}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoding", choices=tables, help="time only this one")
    chosen = parser.parse_args().encoding
    torch.manual_seed(0)
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}; microseconds for one layer.")
    for name in [chosen] if chosen else tables:
        tables[name]()


if __name__ == "__main__":
    main()
