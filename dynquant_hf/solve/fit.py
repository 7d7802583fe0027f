"""Fits a weight to affine grids, without error feedback."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight, grid
from dynquant_hf.kernels import guard, registry
from dynquant_hf.kernels.search import Search
from dynquant_hf.solve import affine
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


@dataclass(frozen=True)
class Fit:
    weight: PackedWeight
    #: ‖W − Q(W)‖ / ‖W‖, with columns weighed as the fit weighed them.
    error: float


def unfitted(layout: Layout, balance: Balance, device: torch.device) -> PackedWeight:
    """A packed weight in which only the column scales are filled in."""
    if layout.has_perm or layout.has_col_scale != (balance.col_scale is not None):
        raise ValueError(f"{layout} does not match its column balance.")
    packed = PackedWeight.empty(layout, device)
    if balance.col_scale is not None:
        packed.col_scale.copy_(grid.encode_bfloat16(balance.col_scale.flatten()))
    return packed


def fit_weight(
    weight: Tensor, layout: Layout, balance: Balance, search: Search | None = None, backend: str = "auto"
) -> Fit:
    """Quantize a finite `weight [E, N, K]` on its own device, a slab at a time."""
    device, n = weight.device, layout.out_features
    kernels, search = registry.resolve(backend, device, layout), search or full_search(layout.bits)
    packed, importance, step = unfitted(layout, balance, device), balance.importance.to(device), slab_rows(weight)
    col_scale = None if balance.col_scale is None else balance.col_scale.to(device)
    error, energy = importance.new_zeros(2)
    for expert in range(layout.experts):
        mass = guard.contiguous(importance[expert : expert + 1])
        for start in range(0, n, step):
            slab = slice(start, start + step)
            rows = weight[expert, slab].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            if col_scale is not None:
                rows /= col_scale[expert]
            stored, errors = affine.fit_rows(rows, mass, layout, search, kernels)
            for name, tensor in stored.items():
                packed.held[name].view(layout.experts, n, -1)[expert, slab] = tensor
            error, energy = error + errors.sum(), energy + rows.square_().sum(0) @ mass[0]
    return Fit(packed, float((error / energy.clamp(min=1e-38)).sqrt()))


@torch.no_grad()
def fit_alone(weight: Tensor, bits: int, group_size: int, backend: str = "auto") -> Fit:
    """Quantize `weight [E, N, K]` knowing nothing but itself."""
    if not weight.is_floating_point() or weight.is_meta:
        raise ValueError(f"Only loaded float weights can be quantized; this one is {weight.dtype} on {weight.device}.")
    experts, n, k = weight.shape
    scaled = n >= MIN_ROWS_FOR_COL_SCALE
    balance = balance_columns(profile_weight(weight).col_rms, None, scaled)
    sample = weight[:, :: max(1, experts * n // 256)].float()
    if balance.col_scale is not None:
        sample = sample / balance.col_scale[:, None]
    encoding = "wide" if affine.needs_wide(sample.flatten(0, 1)) else "compact"
    return fit_weight(weight, Layout(n, k, bits, group_size, encoding, scaled, experts=experts), balance, None, backend)
