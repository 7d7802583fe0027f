"""Fits a grid to every group of a weight."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight, grid
from dynquant_hf.kernels import guard, registry
from dynquant_hf.kernels.search import Search
from dynquant_hf.solve.balance import MIN_ROWS_FOR_COL_SCALE, Balance, balance_columns, profile_weight, slab_rows

# For each width, the narrowest and the widest range to start from. Few levels want their outliers clipped.
_SHRINKS = {2: (0.5, 1.02), 3: (0.78, 1.06), 4: (0.9, 1.08), 5: (0.96, 1.1), 6: (0.99, 1.1), 8: (1.0, 1.08)}
_GOLDEN = (5**0.5 - 1) / 2

QUICK_SEARCH = Search(((1.0, 0.0),), rounds=2)


@cache
def full_search(bits: int, integer_centre: bool = False, count: int = 12) -> Search:
    """`count` starts, spread evenly over the ranges and over shifts of up to half a step."""
    narrowest, widest = _SHRINKS[bits]
    starts = tuple(
        (widest + (narrowest - widest) * index / (count - 1), ((index * _GOLDEN + 0.5) % 1 - 0.5) / (2**bits - 1))
        for index in range(count)
    )
    return Search(starts, rounds=3, integer_centre=integer_centre)


def row_reach(rows: Tensor) -> Tensor:
    """Each row's range, zero included: no group's is wider."""
    return rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)


def row_scale_for(reach: Tensor, bits: int, search: Search) -> Tensor:
    """A bfloat16 value that leaves every group's scale below 1, with room for the search to widen a grid.

    With integer centres it is a power of two, so that its products with compact scales are exact in 16 bits.
    """
    scale = torch.where(reach > 0, (reach * (1.1 / (2**bits - 1))).clamp(min=1e-36), 0)
    return scale.log2().ceil().exp2() if search.integer_centre else scale.bfloat16().float()


def needs_wide(rows: Tensor) -> bool:
    """Whether balanced float32 rows have many groups that are one-signed, or tiny beside their row.

    A compact grid must span zero and be at least 1/256 as wide as the row; such groups would waste its levels.
    """
    groups = rows[:, : rows.shape[1] // 32 * 32 or None].unflatten(1, (-1, min(32, rows.shape[1])))
    low, high = groups.amin(2), groups.amax(2)
    magnitude = torch.maximum(high, -low)
    compact = torch.maximum(high.clamp(min=0) - low.clamp(max=0), row_reach(rows)[:, None] / 256)

    def relative_error(span: Tensor) -> Tensor:
        return torch.where(magnitude > 0, span / magnitude, 0).clamp(max=16).square().sum()

    return bool(relative_error(compact) > 2 * relative_error(high - low))


@dataclass(frozen=True)
class Fit:
    weight: PackedWeight
    #: ‖W − Q(W)‖ / ‖W‖, with columns weighed as the fit weighed them.
    error: float


def fit_weight(weight: Tensor, layout: Layout, balance: Balance, search: Search | None = None) -> Fit:
    """Quantize a finite `weight [E, N, K]` on its own device, a slab at a time."""
    device, n = weight.device, layout.out_features
    backend, search = registry.resolve("auto", device), search or full_search(layout.bits)
    packed = PackedWeight.empty(layout, device)
    col_scale = None if balance.col_scale is None else balance.col_scale.to(device)
    if packed.col_scale is not None and col_scale is not None:
        packed.col_scale.copy_(grid.encode_bfloat16(col_scale.flatten()))
    elif layout.has_perm or packed.col_scale is not col_scale:
        raise ValueError(f"{layout} does not match its column balance.")
    importance, step = balance.importance.to(device), slab_rows(weight)
    error, energy = importance.new_zeros(2)
    for expert in range(layout.experts):
        mass = guard.contiguous(importance[expert : expert + 1])
        for start in range(0, n, step):
            rows = weight[expert, start : start + step].to(
                torch.float32, copy=True, memory_format=torch.contiguous_format
            )
            if col_scale is not None:
                rows /= col_scale[expert]
            row_scale = row_scale_for(row_reach(rows), layout.bits, search)
            codes, groups, errors = backend.fit(rows, mass, row_scale, layout, search)
            stored = slice(expert * n + start, expert * n + start + len(rows))
            packed.codes[stored], packed.groups[stored] = codes, groups
            packed.row_scale[stored] = grid.encode_bfloat16(row_scale)
            error, energy = error + errors.sum(), energy + rows.square_().sum(0) @ mass[0]
    return Fit(packed, float((error / energy.clamp(min=1e-38)).sqrt()))


@torch.no_grad()
def fit_alone(weight: Tensor, bits: int, group_size: int) -> Fit:
    """Quantize `weight [E, N, K]` knowing nothing but itself."""
    if not weight.is_floating_point() or weight.is_meta:
        raise ValueError(f"Only loaded float weights can be quantized; this one is {weight.dtype} on {weight.device}.")
    experts, n, k = weight.shape
    scaled = n >= MIN_ROWS_FOR_COL_SCALE
    balance = balance_columns(profile_weight(weight).col_rms, None, scaled)
    sample = weight[:, :: max(1, experts * n // 256)].float()
    if balance.col_scale is not None:
        sample = sample / balance.col_scale[:, None]
    encoding = "wide" if needs_wide(sample.flatten(0, 1)) else "compact"
    return fit_weight(weight, Layout(n, k, bits, group_size, encoding, scaled, experts=experts), balance)
