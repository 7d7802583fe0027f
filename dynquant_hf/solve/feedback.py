"""Error feedback: groups are fitted in turn, and each makes up for the errors of those before it.

With the Hessian written as `U·Uᵀ`, `U` upper triangular, a row's errors `e` cost `‖e·U‖²`. Given the errors of earlier
columns, that names the values which a group should ideally hold, and the ordinary search fits its grid to those. The
most active groups go first; the order is never stored. Feedback between the columns of one group gains nothing more,
because it spoils the match of grid and values that the search found.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight, grid
from dynquant_hf.format.codes import pack_codes
from dynquant_hf.kernels import guard, registry
from dynquant_hf.kernels.search import Search
from dynquant_hf.solve.balance import Balance, balance_columns, profile_weight
from dynquant_hf.solve.coupling import RUN, Coupling
from dynquant_hf.solve.fit import Fit, full_search, row_reach, row_scale_for

DEFAULT_SHRINK = 0.3
#: Starts of the search. Beside collecting a Hessian, a long one costs little.
STARTS = 48
# A group that is a whole row gets its grid first, and is rounded this many columns at a time.
_ROW_STEP = 16
# Feedback widens a row a little, and its scale is fixed beforehand.
_HEADROOM = 1.25
# The most weights held in float32 at a time.
_SLAB = 2**25


def _regularised(hessian: Tensor, shrink: float) -> Tensor:
    """A positive definite copy of `hessian [E, K, K]`, with its correlations reduced by the share `shrink`."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    if not diagonal.isfinite().all():
        raise ValueError("its inputs are not finite; try dtype=torch.bfloat16 or torch.float32.")
    median = diagonal.sort(dim=1).values[:, diagonal.shape[1] // 2, None]
    floor = 0.01 * torch.maximum(median, diagonal.mean(1, keepdim=True) * 1e-4)
    result = hessian.float() * (1 - shrink)
    result.diagonal(dim1=1, dim2=2).copy_(diagonal + torch.where(floor > 1e-30, floor, 1.0))
    return result


def _cholesky(matrix: Tensor) -> Tensor:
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
    pull: Tensor | None = None,
    coupling: Coupling | None = None,
) -> Fit:
    """Quantize `weight [E, N, K]` on its own device, for the least output error.

    `hessian [E, K, K]` is `Σ x·xᵀ` over sample inputs, at any scale. It may be singular, and it is not changed.
    The fewer the samples, the larger `shrink` should be. By default columns are balanced by the Hessian's diagonal.
    If the outputs wanted are `W·x + r`, `pull [E, N, K]` is `Σ r·xᵀ`. A `coupling` is for a single matrix.
    """
    experts, n, k = shape = (layout.experts, layout.out_features, layout.in_features)
    if weight.shape != shape or hessian.shape != (experts, k, k) or layout.has_perm:
        raise ValueError(f"a weight {list(weight.shape)} and a Hessian {list(hessian.shape)} do not fit {layout}.")
    device, search = weight.device, search or full_search(layout.bits, count=STARTS)
    hessian = _regularised(hessian.to(device), shrink)
    energy = hessian.diagonal(dim1=1, dim2=2).clone()
    balance = balance or balance_columns(profile_weight(weight).col_rms, energy, layout.has_col_scale)
    if layout.has_col_scale != (balance.col_scale is not None):
        raise ValueError(f"{layout} does not match its column balance.")
    col_scale = torch.ones_like(energy) if balance.col_scale is None else balance.col_scale.to(device)
    unit = energy.mean(1, keepdim=True)
    mass = energy / unit * col_scale.square()
    order, bank = _visiting_order(mass, layout.group_length), torch.arange(experts, device=device)[:, None]
    place = order.argsort(dim=1)

    # Factoring correlations keeps float32 accurate, however unequal the inputs are.
    hessian = hessian.mul_(energy.rsqrt()[:, None]).mul_(energy.rsqrt()[:, :, None])[bank, order.flip(1)]
    hessian = hessian.gather(2, order.flip(1)[:, None].expand(-1, k, -1))
    upper = _cholesky(hessian)
    del hessian
    mass, scales = mass.gather(1, order)[:, :, None], col_scale.gather(1, order)[:, :, None]
    upper = upper.flip(1, 2).mul_(mass.sqrt())

    packed = PackedWeight.empty(layout, device)
    if packed.col_scale is not None:
        packed.col_scale.copy_(grid.encode_bfloat16(col_scale.flatten()))
    error, total = energy.new_zeros(2)
    turns = coupling.turns if coupling else [torch.arange(n, device=device)]
    missed = energy.new_zeros(k, -(-n // RUN) * RUN if coupling else 0)
    for rows in (part for turn in turns for part in turn.to(device).split(max(1, _SLAB // (experts * k)))):
        aim = columns = weight[:, rows].mT[bank, order].float() / scales
        if pull is not None:
            force = pull[:, rows].mT[bank, order] * (scales * (1 - shrink) / unit[:, :, None])
            force = torch.linalg.solve_triangular(upper, force, upper=True)
            aim = columns + torch.linalg.solve_triangular(upper.mT, force, upper=False)
        if coupling:
            aim = aim + coupling.owed(missed, rows)
        row_scale = row_scale_for(row_reach(aim.mT.flatten(0, 1)) * _HEADROOM, layout.bits, search)
        codes, groups, errors = _round_columns(aim, upper, row_scale, layout, search)
        if coupling:
            missed[:, rows] = errors[0]
        stored = {
            "codes": pack_codes(codes[bank, place].mT.reshape(-1, k), layout.bits),
            "groups": groups[bank, place[:, :: layout.group_length] // layout.group_length].transpose(1, 2),
            "row_scale": grid.encode_bfloat16(row_scale),
        }
        for name, tensor in stored.items():
            getattr(packed, name).view(experts, n, -1)[:, rows] = tensor.reshape(experts, aim.shape[2], -1)
        error = error + errors.add_(columns).sub_(aim).square_().mul_(mass).sum()
        total = total + columns.square_().mul_(mass).sum()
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
    columns: Tensor, upper: Tensor, row_scale: Tensor, layout: Layout, search: Search
) -> tuple[Tensor, Tensor, Tensor]:
    """For `columns [E, K, N]` in visiting order: codes and errors of that shape, and stored groups `[E, G, N, *]`."""
    experts, k, n = columns.shape
    backend, half = registry.resolve("auto", columns.device), 2 ** (layout.bits - 1)
    codes, errors, groups = torch.empty_like(columns, dtype=torch.uint8), torch.empty_like(columns), []
    whole_row = layout.group_size == -1
    length = _ROW_STEP if whole_row else layout.group_length
    for start in range(0, k, length):
        part = slice(start, start + length)
        owed = upper[:, :start, part].mT @ errors[:, :start]
        aim = columns[:, part] + torch.linalg.solve_triangular(upper[:, part, part].mT, owed, upper=False)
        if not (whole_row and start):
            values, mass = (columns, upper) if whole_row else (aim, upper[:, part, part])
            mass = torch.linalg.vector_norm(mass, dim=2).square()
            mass = mass / mass.mean(1, keepdim=True)
            _, stored, _ = backend.fit(
                guard.contiguous(values.mT.flatten(0, 1)),
                guard.contiguous(mass.repeat_interleave(n, dim=0) if experts > 1 else mass),
                row_scale,
                replace(layout, in_features=values.shape[1]),
                search,
            )
            groups.append(stored.view(experts, n, -1))
            scale, centre = (
                each.reshape(experts, 1, n) for each in grid.decode_groups(stored, layout.bits, layout.wide)
            )
            scale = scale * row_scale.view(experts, 1, n)
            inverse = torch.where(scale > 0, 1 / scale, 0)
        level = torch.addcmul(centre, aim, inverse).round_().clamp_(-half, half - 1)
        codes[:, part] = level + half
        errors[:, part] = columns[:, part] - (level - centre) * scale
    return codes, torch.stack(groups, dim=1), errors
