"""Times the Triton backend on the seven projections of a Llama-3-8B layer, as gpu_layer.py times the CUDA one.

python benchmarks/gpu_triton.py
"""

from functools import partial

import torch
import triton
from gpu_layer import SHAPES, Case, Layers, bitsandbytes, dense, layer_time, nf4, nf4_layer, shape_times
from gpu_timing import eager_time, print_header, print_row, random_weight, random_weights

from dynquant_hf.kernels import ops
from dynquant_hf.nn import QuantLinear

CASES = [
    Case(4, 1),
    *(Case(bits, 1, 64, col_scale=True) for bits in (4, 2, 3, 5, 6, 8)),
    *(Case(4, m, 64, col_scale=True) for m in (4, 16, 32, 64, 2048)),
]


def ours(case: Case, n: int, k: int) -> Layers:
    return [partial(ops.matmul, weight=weight, backend="triton") for weight in random_weights(case.layout(n, k))]


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}; microseconds for one layer.")
    print_header("Case", " / ".join(f"{n}×{k}" for n, k in SHAPES), "Triton", "bf16", "NF4", "speed over NF4")
    for case in CASES:
        times = shape_times(case.m, ours, case)
        own, bf16 = layer_time(times), layer_time(shape_times(case.m, dense))
        normal = case.bits == 4 and bitsandbytes and layer_time(shape_times(case.m, nf4))
        peer = (normal, f"{normal / own:.2f}") if normal else ("", "")
        print_row(case, " / ".join(f"{time:.1f}" for time in times), own, bf16, *peer)

    layer = QuantLinear(random_weight(CASES[1].layout(1024, 4096))).eval()
    layer.backend_choice = "triton"
    x = torch.randn(1, 1, 4096, dtype=torch.bfloat16, device="cuda")
    print_header("Eager call, M=1", "host µs")
    print_row("QuantLinear on Triton", eager_time(partial(layer, x)))
    if bitsandbytes:
        print_row("bitsandbytes NF4", eager_time(partial(nf4_layer(1024, 4096), x)))


if __name__ == "__main__":
    main()
