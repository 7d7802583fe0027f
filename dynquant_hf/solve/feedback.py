"""Error feedback: columns are rounded in turn, and each makes up for the errors of those before it.

With the Hessian written as `U·D·Uᵀ`, `U` unit upper triangular, errors `e` cost `Σ D[j]·(e[j] + Σ e[i]·U[i, j])²`
over `i < j`. So column j aims at its weight plus that inner sum. Groups are visited whole, the most active first,
which lets each grid be fitted to the values that it will really have to hold. The order is never stored.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight, grid
from dynquant_hf.format.codes import pack_codes
from dynquant_hf.kernels import guard, registry
from dynquant_hf.kernels.search import Search
from dynquant_hf.solve.balance import Balance, balance_columns, profile_weight
from dynquant_hf.solve.fit import Fit, full_search, row_reach, row_scale_for

DEFAULT_SHRINK = 0.2
# Columns rounded between two large products, where a group is a whole row.
_CHUNK = 128
# Feedback widens a row a little, and its scale is fixed beforehand.
_HEADROOM = 1.25


def regularised(hessian: Tensor, shrink: float) -> Tensor:
    """A positive definite copy of `hessian [E, K, K]`, with its correlations reduced by the share `shrink`."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    if not diagonal.isfinite().all():
        raise ValueError("its inputs are not finite; try dtype=torch.bfloat16 or torch.float32.")
    median = diagonal.sort(dim=1).values[:, diagonal.shape[1] // 2, None]
    floor = 0.01 * torch.maximum(median, diagonal.mean(1, keepdim=True) * 1e-4)
    result = hessian.float() * (1 - shrink)
    result.diagonal(dim1=1, dim2=2).copy_(diagonal + torch.where(floor > 1e-30, floor, 1.0))
    return result


def cholesky(matrix: Tensor) -> Tensor:
    """Of matrices with positive diagonals, whose correlations are halved in place while rounding makes it fail."""
    for _ in range(32):
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed.any():
            return factor
        matrix.mul_(0.5).diagonal(dim1=1, dim2=2).mul_(2)
    raise ValueError("its input Hessian is not finite; try dtype=torch.bfloat16 or torch.float32.")


@torch.no_grad()
def fit_with_feedback(
    weight: Tensor,
    hessian: Tensor,
    layout: Layout,
    balance: Balance | None = None,
    search: Search | None = None,
    shrink: float = DEFAULT_SHRINK,
) -> Fit:
    """Quantize `weight [E, N, K]` on its own device, for the least output error.

    `hessian [E, K, K]` is `Σ x·xᵀ` over sample inputs, at any scale. It may be singular, and it is not changed.
    The fewer the samples, the larger `shrink` should be. By default columns are balanced by the Hessian's diagonal.
    """
    experts, n, k = shape = (layout.experts, layout.out_features, layout.in_features)
    if weight.shape != shape or hessian.shape != (experts, k, k) or layout.has_perm:
        raise ValueError(f"a weight {list(weight.shape)} and a Hessian {list(hessian.shape)} do not fit {layout}.")
    device, search = weight.device, search or full_search(layout.bits)
    hessian = regularised(hessian.to(device), shrink)
    energy = hessian.diagonal(dim1=1, dim2=2).clone()
    balance = balance or balance_columns(profile_weight(weight).col_rms, energy, layout.has_col_scale)
    if layout.has_col_scale != (balance.col_scale is not None):
        raise ValueError(f"{layout} does not match its column balance.")
    col_scale = torch.ones_like(energy) if balance.col_scale is None else balance.col_scale.to(device)
    energy = energy / energy.mean(1, keepdim=True) * col_scale.square()
    order = _visiting_order(energy, layout.group_length)

    # Factoring correlations keeps float32 accurate, however unequal the inputs are.
    unit = hessian.diagonal(dim1=1, dim2=2).rsqrt()
    backwards, bank = order.flip(1), torch.arange(experts, device=device)[:, None]
    hessian = hessian.mul_(unit[:, None]).mul_(unit[:, :, None])[bank, backwards]
    hessian = hessian.gather(2, backwards[:, None].expand(-1, k, -1))
    upper = cholesky(hessian)
    del hessian
    upper = upper.flip(1, 2).mul_(energy.gather(1, order).sqrt()[:, :, None])
    pivots = upper.diagonal(dim1=1, dim2=2).clone()
    upper /= pivots[:, None]

    columns = weight.mT[bank, order].float() / col_scale.gather(1, order)[:, :, None]
    row_scale = row_scale_for(row_reach(columns.mT.flatten(0, 1)) * _HEADROOM, layout.bits, search)
    codes, groups, errors = _round_columns(columns, upper, pivots.square(), row_scale, layout, search)

    place = order.argsort(dim=1)
    groups = groups[bank, place[:, :: layout.group_length] // layout.group_length]
    packed = PackedWeight(
        layout,
        pack_codes(codes[bank, place].mT.reshape(experts * n, k), layout.bits),
        groups.transpose(1, 2).reshape(experts * n, -1),
        grid.encode_bfloat16(row_scale),
        grid.encode_bfloat16(col_scale.flatten()) if layout.has_col_scale else None,
    )
    mass = energy.gather(1, order)
    error, total = ((values.square_().sum(2) * mass).sum() for values in (errors, columns))
    return Fit(packed, float((error / total.clamp(min=1e-38)).sqrt()))


def _visiting_order(energy: Tensor, length: int) -> Tensor:
    """Columns `[E, K]`, group by group and within a group by falling energy. A short group comes last."""
    k = energy.shape[1]
    group = torch.arange(k, device=energy.device) // length
    totals = torch.nn.functional.pad(energy, (0, -k % length)).unflatten(1, (-1, length)).sum(2)
    totals[:, k // length :] = -1
    rank = totals.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    by_energy = energy.argsort(dim=1, descending=True, stable=True)
    return by_energy.gather(1, rank[:, group].gather(1, by_energy).argsort(dim=1, stable=True))


def _round_columns(
    columns: Tensor, upper: Tensor, cost: Tensor, row_scale: Tensor, layout: Layout, search: Search
) -> tuple[Tensor, Tensor, Tensor]:
    """For `columns [E, K, N]` in visiting order: codes and errors of that shape, and stored groups `[E, G, N, *]`."""
    experts, k, n = columns.shape
    backend, half = registry.resolve("auto", columns.device), 2 ** (layout.bits - 1)
    codes, errors, groups = torch.empty_like(columns, dtype=torch.uint8), torch.empty_like(columns), []
    length = min(layout.group_length, _CHUNK)
    for start in range(0, k, length):
        part = slice(start, min(k, start + length))
        inner = upper[:, part, part].mT.contiguous()
        owed = upper[:, :start, part].mT @ errors[:, :start]
        if start % layout.group_length == 0:
            if layout.group_length > _CHUNK:
                aim, mass = columns, cost
            else:
                aim = columns[:, part] + torch.linalg.solve_triangular(inner, owed, upper=False, unitriangular=True)
                mass = cost[:, part]
            mass = mass / mass.mean(1, keepdim=True)
            stored = backend.fit(
                guard.dense(aim.mT.flatten(0, 1)),
                guard.dense(mass.repeat_interleave(n, dim=0) if experts > 1 else mass),
                row_scale,
                replace(layout, in_features=aim.shape[1]),
                search,
            )[1]
            groups.append(stored.view(experts, n, -1))
            scale, centre = (
                each.reshape(experts, 1, n) for each in grid.decode_groups(stored, layout.bits, layout.wide)
            )
            scale = scale * row_scale.view(experts, 1, n)
            inverse = torch.where(scale > 0, 1 / scale, 0)
        exact = columns[:, part] * inverse + centre
        level = _round_in_turn(exact, exact + owed * inverse, inner, half)
        codes[:, part] = level + half
        errors[:, part] = columns[:, part] - (level - centre) * scale
    return codes, torch.stack(groups, dim=1), errors


def _round_in_turn(exact: Tensor, level: Tensor, lower: Tensor, half: int) -> Tensor:
    """Round `level [E, C, N]` in place, in units of grid steps. This loop is what a fit's time goes to."""
    missed = torch.zeros_like(exact)
    for aim, value, error, weights in zip(
        *(each.split(1, dim=1) for each in (level, exact, missed, lower)), strict=True
    ):
        aim.baddbmm_(weights, missed).round_().clamp_(-half, half - 1)
        torch.sub(value, aim, out=error)
    return level
