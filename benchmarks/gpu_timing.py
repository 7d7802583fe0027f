"""What the GPU benchmarks share: their clock and their random weights."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from dynquant_hf.format import Layout, PackedWeight, grid, trellis

#: Distinct weights in one replay: several times the L2 cache, so that they come from memory as in a model.
CYCLE_BYTES = 300 * 10**6


def copies_for(nbytes: int) -> int:
    return max(2, -(-CYCLE_BYTES // nbytes))


def graph_time(calls: Sequence[Callable[[], object]], replays: int = 9) -> float:
    """Microseconds for each call: the median over replays of one CUDA graph of them all."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
        # Events are queued behind a first replay, so that the time to launch a graph stays out of the figures.
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(replays)) * 1000 / len(calls)


def eager_time(call: Callable[[], object], count: int = 200, wait: bool = False) -> float:
    """Microseconds that the host takes to queue a call or, with `wait`, until the GPU has finished it."""
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        if wait:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / count * 1e6)
    return statistics.median(times)


def random_weight(layout: Layout, device: str = "cuda") -> PackedWeight:
    """Random codes under scales that give weights of about 0.02."""
    weight = PackedWeight.empty(layout, device)
    weight.codes.view(torch.uint8).random_(256)
    columns = torch.rand(layout.experts, layout.in_features, device=device)
    if layout.encoding == trellis.NAME:
        scales = torch.full((layout.rows,), 2e-4, device=device), (columns - 0.5).sign() / 2 + columns - 0.5
        return PackedWeight(layout, weight.codes, *(grid.encode_bfloat16(each.flatten()) for each in scales))
    scale, centre = torch.rand(2, layout.rows, layout.groups_per_row, device=device)
    return replace(
        weight,
        groups=grid.encode_groups(scale / 2 + 0.4, centre - 0.5, layout.bits, layout.wide),
        row_scale=grid.encode_bfloat16(torch.full((layout.rows,), 0.1 / 2**layout.bits, device=device)),
        col_scale=grid.encode_bfloat16(columns.flatten() / 2 + 0.5) if layout.has_col_scale else None,
        perm=columns.argsort().int().flatten() if layout.has_perm else None,
    )


def random_weights(layout: Layout) -> list[PackedWeight]:
    tensors = random_weight(layout).tensors().items()
    count = copies_for(layout.nbytes)
    return [PackedWeight(layout, **{name: tensor.clone() for name, tensor in tensors}) for _ in range(count)]


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row("---", *["--:"] * (len(names) - 1))
