"""The launch shapes of a decode step's kernels. The numbers were measured on an H100."""

from functools import lru_cache
from typing import NamedTuple

import torch

from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels.cuda.shapes import DECODE_ROWS, Gpu, ceil_div
from dynquant_hf.kernels.step import Attend, Product

#: The most sequences for a float layer, whose weight is read again for each.
FLOAT_ROWS = 8
#: The most sequences without the tiled kernel, when all weights are read again for every 16.
ROWS_IN_TURNS = 64
_FUSED_ROWS, _WARPS = 2, 16


class FusedShape(NamedTuple):
    tiles: int  # of 16 outputs, in a team
    splits: int  # warps that share a tile


class AttendShape(NamedTuple):
    group: int  # heads of queries in a block of the tiled kernel; 0 for the scalar one
    splits: int  # blocks that share the cache


def fused_shape(gpu: Gpu, product: Product) -> FusedShape | None:
    """None if one launch cannot do the whole product."""
    weights = [matrix.weight for matrix in product.matrices]
    layouts = [each.layout for each in weights if isinstance(each, PackedWeight) and not each.layout.has_perm]
    (rows, width), k, teams = product.out.shape, product.x.shape[1], 2 if product.gate else 1
    if len(layouts) < len(weights):
        return None
    pairs, rows = (1, rows) if product.experts is None else (rows, 1)
    # Each pair reads its expert by itself, which is wasteful once many share one.
    if rows > _FUSED_ROWS or pairs > max(DECODE_ROWS, 2 * layouts[0].experts):
        return None
    if 4096 + teams * (k + 128) * (2 * rows + 0.5) > gpu.shared_limit:  # x in float16, and a table
        return None
    sizes = (width,) if product.gate else tuple(layout.out_features for layout in layouts)
    return _fused_shape(gpu, sizes, k, teams, pairs)


@lru_cache(maxsize=4096)
def _fused_shape(gpu: Gpu, sizes: tuple[int, ...], k: int, teams: int, pairs: int) -> FusedShape:
    """A block fills a multiprocessor, so the time is the number of waves times a block's work and fixed cost."""

    def cost(tiles: int) -> float:
        waves = ceil_div(pairs * sum(ceil_div(n, 16 * tiles) for n in sizes), gpu.multiprocessors)
        return waves * (teams * tiles * k + 8192)

    tiles = min(range(1, _WARPS // teams + 1), key=cost)
    return FusedShape(tiles, min(_WARPS // (teams * tiles), ceil_div(k, 256)))


def attend_shape(gpu: Gpu, attend: Attend, steps: int) -> AttendShape:
    """Splitting the cache costs a meeting of blocks, so a short one gets a block for each head."""
    (rows, key_heads, _, size), dtype = attend.keys.shape, attend.keys.dtype
    heads, length = attend.out.shape[1] // size, attend.held + steps
    length = min(length, attend.window or length)
    if length <= 512 and rows * heads <= gpu.multiprocessors:
        return AttendShape(0, 1)
    tiled = size in (64, 128, 256) and (dtype == torch.float16 or (dtype == torch.bfloat16 and gpu.architecture >= 80))
    group = min(heads // key_heads, 8 if gpu.shared_limit > 80 * 1024 else 4) if tiled else 0
    blocks = rows * key_heads * ceil_div(heads // key_heads, group or 1)
    return AttendShape(group, max(1, min(gpu.multiprocessors // blocks, 16, ceil_div(length, 128))))
