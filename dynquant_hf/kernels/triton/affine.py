"""Starts the programs for affine weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels import guard
from dynquant_hf.kernels.triton import launch
from dynquant_hf.kernels.triton.launch import Launch, Repeated, Tile

_ONE = 0x3F800000


def dequantize(weight: PackedWeight, out: Tensor, rows: Tensor | None, start: int) -> None:
    tile = launch.dequantize_tile(weight.layout)
    count = -(-len(out) // tile.rows) * -(-weight.layout.blocks // tile.blocks)
    _launch("dequantize", count, (start, len(out)), weight, tile)(out, rows)


def matvec(weight: PackedWeight, out: Tensor, x: Tensor, bias: Tensor | None, routes: Tensor | None) -> None:
    slots = 1 if routes is None else routes.shape[1]
    _matvec(weight, len(x) * slots, slots)(out, x, bias, routes)


def matmul(weight: PackedWeight, out: Tensor, x: Tensor, bias: Tensor | None) -> None:
    tile, tokens = launch.matmul_tile(weight.layout), 16 if len(x) <= 16 else 32
    count = -(-weight.layout.out_features // tile.rows) * -(-len(x) // tokens)
    _launch("matmul", count, (len(x),), weight, tile, tokens)(out, x, bias)


def one_token(weight: PackedWeight) -> Callable[[Tensor, Tensor, Tensor | None], None]:
    """`matvec` of `(out, x, bias)`, with the least work for the host."""
    multiply = Repeated(_matvec(weight, 1, 1), weight.device)
    return lambda out, x, bias: multiply((x.dtype, bias is None), out, x, bias, None)


def _matvec(weight: PackedWeight, vectors: int, slots: int) -> Launch:
    tile = launch.matvec_tile(weight.layout)
    return _launch("matvec", -(-weight.layout.out_features // tile.rows) * vectors, (vectors, slots), weight, tile)


def _launch(name: str, count: int, own: tuple[Any, ...], weight: PackedWeight, tile: Tile, *last: int) -> Launch:
    """Every program describes the weight and the tile after its `own` numbers."""
    layout = weight.layout
    sizes = (layout.out_features, layout.in_features, layout.experts, guard.GROUP_SHIFTS[layout.group_size])
    fixed = (*own, *weight.held.values(), *sizes, _ONE, layout.bits, layout.wide, tile.rows, tile.blocks, *last)
    return Launch(getattr(launch.programs("programs"), name), count, fixed, tile.warps, tile.stages)
