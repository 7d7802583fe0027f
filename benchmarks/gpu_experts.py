"""Times an expert block of Qwen3-30B-A3B's shape on the GPU, packed and in transformers' bfloat16 implementations.

Every call has routing of its own, so that weights come from memory. An implementation that waits for the device
cannot be captured in a graph and has only an eager time.

    python benchmarks/gpu_experts.py [--trellis]
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
from gpu_timing import eager_time, graph_time, print_header, print_row, random_weight
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from dynquant_hf.format import Layout, trellis
from dynquant_hf.nn.experts import IMPLEMENTATION, QuantExperts

EXPERTS, TOP, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
TOKENS = (1, 4, 16, 64, 512, 4096)
# The most tokens for each: batched_mm copies the weights of every pair.
PEERS = {"eager": 1, "batched_mm": 4, "grouped_mm": TOKENS[-1]}


def make_block(implementation: str, coded: bool) -> nn.Module:
    config = Qwen3MoeConfig(num_experts=EXPERTS, hidden_size=HIDDEN, moe_intermediate_size=INTERMEDIATE)
    config._experts_implementation = implementation
    with torch.device("meta"):
        block = Qwen3MoeExperts(config)
    for name, bank in list(block.named_parameters()):
        delattr(block, name)
        if implementation == IMPLEMENTATION:
            layout = Layout(*bank.shape[1:], 4, 64, has_col_scale=True, experts=EXPERTS)
            layout = trellis.layout_of(*bank.shape[1:], 4, EXPERTS) if coded else layout
            setattr(block, name, QuantExperts(random_weight(layout), torch.bfloat16))
        else:
            setattr(block, name, nn.Parameter(torch.randn_like(bank, dtype=torch.bfloat16, device="cuda") / 50, False))
    return block.eval()


def make_calls(run: Callable[..., object], tokens: int) -> list[Callable[[], object]]:
    x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
    routes = [torch.rand(tokens, EXPERTS, device="cuda").topk(TOP) for _ in range(max(2, 32 // tokens))]
    return [partial(run, x, route.indices, route.values.bfloat16()) for route in routes]


def forward_and_backward(block: nn.Module, x: Tensor, *routing: Tensor) -> None:
    with torch.enable_grad():
        out = block(x.requires_grad_(), *routing)
    torch.autograd.grad(out, x, out)


def wall_time(calls: list[Callable[[], object]]) -> float:
    turns = cycle(calls)
    return eager_time(lambda: next(turns)(), len(calls), wait=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trellis", action="store_true")
    coded = parser.parse_args().trellis
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds for one block.")
    scheme = "a 4-bit trellis" if coded else "4-bit in groups of 64 with a column scale"
    print(f"Ours is {scheme}. Each cell is: in a CUDA graph / eager.")
    blocks = {name: make_block(name, coded) for name in (IMPLEMENTATION, *PEERS)}
    print_header("Tokens", "ours", *PEERS, "speed over the fastest")
    for tokens in TOKENS:
        times = {}
        for name, block in blocks.items():
            if tokens <= PEERS.get(name, tokens):
                calls = make_calls(block, tokens)
                times[name] = (torch.inf if name == "eager" else graph_time(calls), wall_time(calls))
        cells = [" / ".join(f"{time:.1f}" for time in times.get(name, ())).replace("inf", "-") for name in blocks]
        own = times.pop(IMPLEMENTATION)
        ratios = [min(peer[mode] for peer in times.values()) / own[mode] for mode in (0, 1)]
        print_row(tokens, *cells, " / ".join(f"{ratio:.2f}" for ratio in ratios))
    print_header("Forward and input gradient, eager", "ours", "grouped_mm")
    steps = [partial(forward_and_backward, blocks[name]) for name in (IMPLEMENTATION, "grouped_mm")]
    print_row("2048 tokens", *(wall_time(make_calls(step, 2048)) for step in steps))


if __name__ == "__main__":
    main()
