"""One layer's merge: the float weight that it should have, and a packed weight that keeps a small update."""

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.format import PackedWeight, grid, trellis
from dynquant_hf.kernels import ops
from dynquant_hf.kernels.search import Search
from dynquant_hf.solve import trellis as trellis_solver
from dynquant_hf.solve.balance import Balance, balance_columns, profile_weight
from dynquant_hf.solve.feedback import fit_uncorrelated, fit_with_feedback
from dynquant_hf.solve.fit import Fit, full_search

# Above this cosine an adapter is taken to undo quantization error; by chance it is about 1 / sqrt(rank * inputs).
_COMPENSATING = 0.1


def merged_weights(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The float32 weight and bias that PEFT's own merge gives, whatever its method. `layer` is left as it was."""
    base = layer.base_layer
    weight = base.dequantize()
    if isinstance(base, nn.Embedding):
        stand_in: Any = nn.Embedding.from_pretrained(weight)
    else:
        stand_in = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
        stand_in.weight = nn.Parameter(weight, False)
        if base.bias is not None:
            stand_in.bias = nn.Parameter(base.bias.to(torch.float32, copy=True), False)
    layer.base_layer = stand_in
    try:
        layer.merge(safe_merge=True)
    finally:
        layer.base_layer = base
        layer.merged_adapters.clear()
    return stand_in.weight.data, getattr(stand_in, "bias", None)


def without_old_error(layer: Any, merged: Tensor, original: Tensor) -> Tensor:
    """`merged`, with the original weight in the place of the packed one.

    An adapter from `init_lora_from_residual` already undoes the error along its own output directions, and there it
    must not be undone twice. That is told from the adapter itself, so that it survives saving and loading.
    """
    active = [factor for name, factor in getattr(layer, "lora_B", {}).items() if name in layer.active_adapters]
    factors = [getattr(factor, "weight", factor) for factor in active]  # AdaLoRA's are bare parameters
    return corrected(merged, ops.dequantize(layer.base_layer.packed), original, factors)


def corrected(merged: Tensor, packed: Tensor, original: Tensor, factors: list[Tensor]) -> Tensor:
    """The same for weights `[..., N, K]`, whose adapters have the output directions `factors`, each `[..., N, r]`."""
    error = original - packed
    if factors:
        basis, sizes, _ = torch.linalg.svd(torch.cat(factors, dim=-1).to(error), full_matrices=False)
        basis = basis * (sizes > 1e-4 * sizes[..., :1]).unsqueeze(-2)
        covered, update = basis.mT @ error, basis.mT @ (merged - packed)
        if (covered * update).sum() > _COMPENSATING * covered.norm() * update.norm():
            (error.addmm_ if error.dim() == 2 else error.baddbmm_)(basis, covered, alpha=-1)
    return error.add_(merged)


def fit_merged(weight: Tensor, hessian: Tensor | None, old: PackedWeight, near_old_grid: bool, backend: str) -> Fit:
    """Quantize `weight [N, K]` or `[E, N, K]` to the encoding and the size of `old`.

    A weight `near_old_grid` is packed values plus a small update. A search would find the old grid again, on which
    the update rounds away. Where levels fall at random, rounding adds noise but the update survives on average.
    """
    layout, weight, search = replace(old.layout, has_perm=False), weight.reshape(-1, *weight.shape[-2:]), None
    energy = None if hessian is None else hessian.diagonal(dim1=1, dim2=2)
    if layout.encoding == trellis.NAME:
        # Other signs give another rotation. The old scales hold the old signs, so each further merge gets new ones.
        seed = zlib.crc32(old.col_scale.cpu().numpy().tobytes()) if near_old_grid else 0
        balance = trellis_solver.balance(profile_weight(weight).col_rms, energy, layout, seed)
    else:
        weight, balance, search = _affine_start(weight, energy, old, near_old_grid)
    if hessian is None:
        return fit_uncorrelated(weight, layout, balance, search, backend)
    return fit_with_feedback(weight, hessian, layout, balance, search, backend=backend)


def _affine_start(
    weight: Tensor, energy: Tensor | None, old: PackedWeight, near_old_grid: bool
) -> tuple[Tensor, Balance, Search]:
    """What to fit, and how. If `old` had integer zero points, as an export needs, so will the result."""
    layout, generator = old.layout, torch.Generator().manual_seed(0)
    centres = grid.decode_groups(old.groups, layout.bits, layout.wide)[1]
    portable = not layout.has_col_scale and torch.equal(centres, centres.round())
    search = full_search(layout.bits, portable)
    balance = balance_columns(profile_weight(weight).col_rms, energy, layout.has_col_scale)
    if near_old_grid and balance.col_scale is not None:
        draw = torch.rand(balance.col_scale.shape, generator=generator, device="cpu").to(weight)
        draw *= 0.3 if layout.bits > 3 else 0.5  # enough to move a group's ends by more than a step
        scale = (balance.col_scale * (1 - draw)).clamp(*grid.COL_SCALE_RANGE).bfloat16().float()
        balance = Balance(scale, balance.importance * (scale / balance.col_scale).square())
        # One grid, a little inside the group's range, and no choice by which the old levels could be found.
        search = Search(((1 - 0.45 / (2**layout.bits - 1), 0.0),), rounds=1, integer_centre=portable)
    elif near_old_grid:  # with no column scale to move the levels, the values are spread, which costs more noise
        noise = torch.rand(weight.shape, generator=generator, device="cpu").to(weight) - 0.5
        weight = weight + _steps(old).view_as(weight) * noise
    return weight, balance, search


def _steps(weight: PackedWeight) -> Tensor:
    """The distance between neighbouring levels, `[E * N, K]`."""
    ends = (weight.held | {"codes": torch.full_like(weight.codes, word)} for word in (-1, 0))
    highest, lowest = (ops.dequantize(replace(weight, held=held)) for held in ends)
    return (highest - lowest) / (2**weight.layout.bits - 1)
