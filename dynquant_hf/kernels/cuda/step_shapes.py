"""The launch shapes of a decode step's kernels. The numbers were measured on an H100."""

from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from dynquant_hf.format import PackedWeight, trellis
from dynquant_hf.kernels.cuda import shapes
from dynquant_hf.kernels.cuda.shapes import DECODE_ROWS, DecodeShape, FusedShape, Gpu, ceil_div
from dynquant_hf.kernels.step import Attend, Product

#: The most sequences for a float layer, whose weight is read again for each.
FLOAT_ROWS = 8
#: The most sequences without the tiled kernel, when all weights are read again for every 16.
ROWS_IN_TURNS = 64
_FUSED_ROWS = 2
_MOST_PAIRS = 2**16 - 1  # the second dimension of a grid


class TrellisShape(NamedTuple):
    whole: bool  # all the matrices are trellises, so their kernel finishes the product
    rounded: int  # bytes for the rounded x; 0 if each block rounds it for itself
    launch: DecodeShape


class AttendShape(NamedTuple):
    group: int  # heads of queries in a block of the tiled kernel; 0 for the scalar one
    splits: int  # blocks that share the cache


def fused_shape(gpu: Gpu, product: Product) -> FusedShape | None:
    """None if one launch of the affine kernel cannot do the whole product."""
    weights = [matrix.weight for matrix in product.matrices]
    layouts = [each.layout for each in weights if isinstance(each, PackedWeight) and not each.layout.has_perm]
    (rows, width), k, teams = product.out.shape, product.x.shape[1], 2 if product.gate else 1
    if len(layouts) < len(weights) or any(map(is_trellis, weights)):
        return None
    pairs, rows = (1, rows) if product.experts is None else (rows, 1)
    # Each pair reads its expert by itself, which is wasteful once many share one.
    if rows > _FUSED_ROWS or pairs > max(DECODE_ROWS, 2 * layouts[0].experts):
        return None
    if 4096 + teams * (k + 128) * (2 * rows + 0.5) > gpu.shared_limit:  # x in float16, and a table
        return None
    sizes = (width,) if product.gate else tuple(layout.out_features for layout in layouts)
    return shapes.team_shape(gpu, sizes, k, teams, pairs)


def trellis_shape(gpu: Gpu, product: Product) -> TrellisShape | None:
    """For the trellis matrices of a product. None if it has none, or if their decode kernel does not take it."""
    layouts = [matrix.weight.layout for matrix in product.matrices if is_trellis(matrix.weight)]
    if not layouts:
        return None
    (rows, width), k, whole = product.out.shape, product.x.shape[1], len(layouts) == len(product.matrices)
    pairs, rows = (0, rows) if product.experts is None else (rows, 1)
    teams = 2 if whole and product.gate else 1
    staged = shapes.stages_trellis(gpu, k, rows, min(teams, len(layouts)))
    if rows > (shapes.trellis_rows(gpu) if gpu.tiled_rows else ROWS_IN_TURNS):
        return None
    if pairs and (not staged or pairs > max(DECODE_ROWS, min(4 * layouts[0].experts, _MOST_PAIRS))):
        return None
    sizes = (width,) if teams == 2 else tuple(layout.out_features for layout in layouts)
    rounded = 0 if staged else shapes.rounded_bytes(k, rows * len(layouts))
    return TrellisShape(whole, rounded, shapes.trellis_shape(gpu, sizes, k, rows, teams, pairs)._replace(prefetch=0))


def is_trellis(weight: PackedWeight | Tensor) -> TypeGuard[PackedWeight]:
    return isinstance(weight, PackedWeight) and weight.layout.encoding == trellis.NAME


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
