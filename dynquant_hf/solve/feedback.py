"""Error feedback: columns are rounded in turn, and each makes up for the errors of those before it.

With the Hessian written as `U·Uᵀ`, `U` upper triangular, a row's errors `e` cost `‖e·U‖²`. Given the errors of earlier
columns, that names the values which later ones should ideally hold. The encoding's solver chooses the order, which is
never stored, and does the rounding.
"""

import torch
from torch import Tensor

from dynquant_hf.format import Layout
from dynquant_hf.kernels import registry
from dynquant_hf.kernels.search import Search
from dynquant_hf.solve.balance import Balance, balance_columns, profile_weight
from dynquant_hf.solve.coupling import RUN, Coupling
from dynquant_hf.solve.fit import SOLVERS, Fit, full_search, unfitted

DEFAULT_SHRINK = 0.3
#: Starts of the search. Beside collecting a Hessian, a long one costs little.
STARTS = 48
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
    backend: str = "auto",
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
    packed, solver = unfitted(layout, balance, device), SOLVERS[layout.encoding]
    col_scale = torch.ones_like(energy) if balance.col_scale is None else balance.col_scale.to(device)
    unit = energy.mean(1, keepdim=True)
    mass = energy / unit * col_scale.square()
    order, bank = solver.visiting_order(mass, layout), torch.arange(experts, device=device)[:, None]
    place, kernels = order.argsort(dim=1), registry.resolve(backend, device, layout)

    # Factoring correlations keeps float32 accurate, however unequal the inputs are.
    hessian = hessian.mul_(energy.rsqrt()[:, None]).mul_(energy.rsqrt()[:, :, None])[bank, order.flip(1)]
    hessian = hessian.gather(2, order.flip(1)[:, None].expand(-1, k, -1))
    upper = _cholesky(hessian)
    del hessian
    mass, scales = mass.gather(1, order)[:, :, None], col_scale.gather(1, order)[:, :, None]
    upper = upper.flip(1, 2).mul_(mass.sqrt())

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
        stored, errors = solver.round_columns(aim, upper, place, layout, search, kernels)
        if coupling:
            missed[:, rows] = errors[0]
        for name, tensor in stored.items():
            packed.held[name].view(experts, n, -1)[:, rows] = tensor.reshape(experts, aim.shape[2], -1)
        error = error + errors.add_(columns).sub_(aim).square_().mul_(mass).sum()
        total = total + columns.square_().mul_(mass).sum()
    return Fit(packed, float((error / total.clamp(min=1e-38)).sqrt()))
