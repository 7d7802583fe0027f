"""Starts the programs for trellis weights. The products rotate their inputs first, and `dequantize` its rows."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight, rotation, stream
from dynquant_hf.kernels.triton import launch
from dynquant_hf.kernels.triton.launch import Launch, Repeated

#: The most bytes that a search keeps for its way back. They hold enough rows to fill a GPU.
SEARCH_BYTES = 2**27


def dequantize(weight: PackedWeight, out: Tensor, rows: Tensor | None, start: int) -> None:
    layout, tile = weight.layout, launch.unrotate_tile(weight.layout)
    sizes = (layout.out_features, layout.in_features, layout.experts)
    fixed = (start, len(out), *weight.held.values(), *sizes, *_transforms(layout), *_coding(weight), tile.rows)
    Launch(_programs().dequantize, -(-len(out) // tile.rows) * _runs(layout), fixed, tile.warps)(out, rows)


def matvec(weight: PackedWeight, out: Tensor, x: Tensor, bias: Tensor | None, routes: Tensor | None) -> None:
    slots = 1 if routes is None else routes.shape[1]
    rotated = _room(x, len(x) * slots, torch.float32)
    _rotate(weight, len(rotated), slots, by_fours=True)(rotated, x, routes)
    _matvec(weight, len(rotated))(out, rotated, bias, routes)


def matmul(weight: PackedWeight, out: Tensor, x: Tensor, bias: Tensor | None) -> None:
    """A rotated input can pass the range of float16. It stays float32, of which the matrix units read as many bits."""
    layout, tile = weight.layout, launch.matmul_tile(weight.layout)
    narrow = x.dtype == torch.bfloat16 and not x.is_cpu  # the interpreter truncates to bfloat16 where a GPU rounds
    rotated = _room(x, len(x), x.dtype if narrow else torch.float32)
    _rotate(weight, len(x), 1, by_fours=False)(rotated, x, None)
    shape = (tile.rows, tile.blocks * 2 // rotated.itemsize, 16 if len(x) <= 16 else 32)
    fixed = (len(x), weight.codes, weight.row_scale, layout.out_features, layout.in_features, *_coding(weight), *shape)
    Launch(_programs().matmul, -(-layout.out_features // tile.rows), fixed, tile.warps, tile.stages)(out, rotated, bias)


def one_token(weight: PackedWeight) -> Callable[[Tensor, Tensor, Tensor | None], None]:
    """`matvec` of `(out, x, bias)`, with the least work for the host."""
    rotate = Repeated(_rotate(weight, 1, 1, by_fours=True), weight.device)
    multiply = Repeated(_matvec(weight, 1), weight.device)

    def run(out: Tensor, x: Tensor, bias: Tensor | None) -> None:
        rotated = _room(x, 1, torch.float32)
        rotate(x.dtype, rotated, x, None)
        multiply((x.dtype, bias is None), out, rotated, bias, None)

    return run


def search(aim: Tensor, previous: Tensor, bits: int, keep: int) -> Tensor:
    (rows, columns), states = aim.shape, 2 ** (stream.WINDOW - bits)
    step = min(rows, SEARCH_BYTES // (columns * states))
    out, choices = previous.new_empty(rows, keep), aim.new_empty(step, columns, states, dtype=torch.uint8)
    for first in range(0, rows, step):
        fixed = (first, columns, keep, bits, stream.MULTIPLIERS[bits])
        Launch(_programs().search, min(step, rows - first), fixed, warps=2)(out, choices, aim, previous)
    return out


def _programs() -> ModuleType:
    return launch.programs("trellis_programs")


def _room(x: Tensor, vectors: int, dtype: torch.dtype) -> Tensor:
    """For rotated inputs, in whole blocks. Zeros meet the meaningless levels past a row's end."""
    padding = -x.shape[-1] % 32
    return (x.new_zeros if padding else x.new_empty)((vectors, x.shape[-1] + padding), dtype=dtype)


def _runs(layout: Layout) -> int:
    return layout.in_features // rotation.span(layout.in_features)


def _transforms(layout: Layout) -> tuple[int, bool]:
    span = rotation.span(layout.in_features)
    return span, layout.in_features % span > 0


def _coding(weight: PackedWeight) -> tuple[int, int, int, bool]:
    bits = weight.layout.bits
    return bits, stream.MULTIPLIERS[bits], stream.FIRST_WINDOWS[bits] << 32 - stream.WINDOW, _has_dp4a(weight.device)


def _has_dp4a(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def _rotate(weight: PackedWeight, vectors: int, slots: int, by_fours: bool) -> Launch:
    layout = weight.layout
    fixed = (slots, weight.col_scale, layout.in_features, layout.experts, *_transforms(layout), by_fours)
    return Launch(_programs().rotate, vectors * _runs(layout), fixed, warps=1)


def _matvec(weight: PackedWeight, vectors: int) -> Launch:
    layout, tile = weight.layout, launch.matvec_tile(weight.layout)
    sizes = (layout.out_features, layout.in_features, layout.experts)
    fixed = (vectors, weight.codes, weight.row_scale, *sizes, *_coding(weight), tile.rows, tile.blocks)
    return Launch(_programs().matvec, -(-layout.out_features // tile.rows) * vectors, fixed, tile.warps)
