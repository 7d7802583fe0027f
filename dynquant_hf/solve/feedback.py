"""Error feedback: columns are rounded in turn, and each makes up for the errors of those before it.

With the Hessian written as `U·Uᵀ`, `U` upper triangular, a row's errors `e` cost `‖e·U‖²`. Given the errors of earlier
columns, that names the values which later ones should ideally hold. The encoding's solver orders or rotates the
columns, and does the rounding.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight
from dynquant_hf.kernels import registry
from dynquant_hf.kernels.backend import Backend
from dynquant_hf.kernels.search import Search
from dynquant_hf.solve import affine, trellis
from dynquant_hf.solve.balance import Balance, Rounded, profile_weight
from dynquant_hf.solve.coupling import RUN, Coupling
from dynquant_hf.solve.fit import Fit, fit_weight, full_search, unfitted

DEFAULT_SHRINK = 0.3
#: Starts of the search. Beside collecting a Hessian, a long one costs little.
STARTS = 48
# The most weights held in float32 at a time.
_SLAB = 2**25
# The most entries of Hessians, or of their weights, in one fit of several experts.
_ENTRIES = 2**25


class Frame(Protocol):
    """The orthogonal basis in which an encoding rounds the balanced columns, given how much each counts."""

    mass: Tensor  # [E, K, 1]: the same, within the frame

    def backwards(self, correlations: Tensor) -> Tensor:
        """The matrix to factor, with its last column first, from the inputs' `[E, K, K]`, which it may overwrite."""

    def weighed(self, upper: Tensor) -> Tensor:
        """The Hessian's factor, from that matrix's."""

    def enter(self, rows: Tensor) -> Tensor:
        """Columns `[E, K, N]` from `rows [E, N, K]`, which it may overwrite."""

    def round(self, columns: Tensor, upper: Tensor, search: Search, backend: Backend) -> Rounded: ...


class Solver(Protocol):
    """What the module that fits an encoding defines."""

    Frame: Any  # the class, which takes `mass [E, K]` and the layout

    def balance(self, col_rms: Tensor, energy: Tensor | None, layout: Layout) -> Balance: ...


SOLVERS: dict[str, Solver] = {"compact": affine, "wide": affine, "trellis": trellis}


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
    solver, kernels = SOLVERS[layout.encoding], registry.resolve(backend, device, layout)
    balance = balance or solver.balance(profile_weight(weight).col_rms, energy, layout)
    packed, unit = unfitted(layout, balance, device), energy.mean(1, keepdim=True)
    col_scale = torch.ones_like(energy) if balance.col_scale is None else balance.col_scale.to(device)
    frame: Frame = solver.Frame(energy / unit * col_scale.square(), layout)
    inverse = energy.rsqrt() * col_scale.sign()
    hessian = frame.backwards(hessian.mul_(inverse[:, None]).mul_(inverse[:, :, None]))
    upper = _cholesky(hessian)
    del hessian
    upper, scales = frame.weighed(upper.flip(1, 2)), col_scale[:, None]

    error, total = energy.new_zeros(2)
    turns = coupling.turns if coupling else [torch.arange(n, device=device)]
    missed = energy.new_zeros(k, -(-n // RUN) * RUN if coupling else 0)
    for rows in (part for turn in turns for part in turn.to(device).split(max(1, _SLAB // (experts * k)))):
        aim = columns = frame.enter(weight[:, rows].float() / scales)
        if pull is not None:
            force = frame.enter(pull[:, rows] * (scales * (1 - shrink) / unit[:, :, None]))
            force = torch.linalg.solve_triangular(upper, force, upper=True)
            aim = columns + torch.linalg.solve_triangular(upper.mT, force, upper=False)
        if coupling:
            aim = aim + coupling.owed(missed, rows)
        stored, errors = frame.round(aim, upper, search, kernels)
        if coupling:
            missed[:, rows] = errors[0]
        for name, tensor in stored.items():
            packed.held[name].view(experts, n, -1)[:, rows] = tensor.reshape(experts, aim.shape[2], -1)
        error = error + errors.add_(columns).sub_(aim).square_().mul_(frame.mass).sum()
        total = total + columns.square_().mul_(frame.mass).sum()
    return Fit(packed, float((error / total.clamp(min=1e-38)).sqrt()))


def fit_in_turns(layout: Layout, fit: Callable[[slice, Layout], Fit]) -> Fit:
    """A bank's Hessians may not fit in memory together, so `fit` gets a few experts at a time, and their layout."""
    k = layout.in_features
    step = max(1, _ENTRIES // (k * max(layout.out_features, k)))
    turns = [slice(start, min(start + step, layout.experts)) for start in range(0, layout.experts, step)]
    fits = [fit(some, replace(layout, experts=some.stop - some.start)) for some in turns]
    tensors = {name: torch.cat([each.weight.held[name] for each in fits]) for name in layout.tensor_specs()}
    return Fit(PackedWeight(layout, **tensors), (sum(each.error**2 for each in fits) / len(fits)) ** 0.5)


def fit_uncorrelated(
    weight: Tensor, layout: Layout, balance: Balance, search: Search | None = None, backend: str = "auto"
) -> Fit:
    """Quantize `weight [E, N, K]` where only the inputs' sizes are known. Only rotated columns then need feedback."""
    if SOLVERS[layout.encoding] is affine or (scales := balance.col_scale) is None:
        return fit_weight(weight, layout, balance, search, backend)

    def fit(some: slice, part: Layout) -> Fit:
        own = Balance(scales[some], balance.importance[some])
        hessian = torch.diag_embed((own.importance / scales[some].square()).to(weight.device))
        return fit_with_feedback(weight[some], hessian, part, own, search, backend=backend)

    return fit_in_turns(layout, fit)
