"""Error feedback between rows, where the loss depends on only a few mixtures of a layer's outputs.

That holds within an attention head's queries and keys. The rows that matter most are fitted first, and later rows
make up for their errors, just as later columns do in `feedback`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

#: Outputs are related within runs of this many, which hold whole heads of the usual sizes.
RUN = 128
_TURNS = 8
_SHRINK = 0.25
# Smaller gains than this on the probe's text do not carry over to other text.
_WORTHWHILE = 0.55


@dataclass(frozen=True)
class Coupling:
    """Row j of a run aims at its weight less `Σ transfer[i, j]·miss[i]`, over the rows i of earlier turns."""

    turns: tuple[Tensor, ...]  # row indices
    transfer: Tensor  # [runs, RUN, RUN]
    #: The share of the loss that is expected to remain.
    remaining: float

    def owed(self, missed: Tensor, rows: Tensor) -> Tensor:
        """What to add to `rows`, given `missed [K, runs * RUN]`, which is zero for rows not yet fitted."""
        runs = missed.unflatten(1, (-1, RUN)).transpose(0, 1)
        return -(runs @ self.transfer.to(missed.device)).transpose(0, 1).flatten(1)[:, rows]


def gradient_products(grad: Tensor) -> Tensor:
    """`Σ δ·δᵀ` within each run, `[runs, RUN, RUN]`, for grad `[T, N]`. Large tokens are damped, so that more count."""
    grad = grad.float()
    grad = grad * grad.norm(dim=1, keepdim=True).clamp(min=1e-30).rsqrt()
    runs = torch.nn.functional.pad(grad, (0, -grad.shape[1] % RUN)).unflatten(1, (-1, RUN)).transpose(0, 1)
    return runs.mT @ runs


def couple_rows(products: Tensor, outputs: int) -> Coupling | None:
    """From summed `gradient_products` of a layer with that many outputs. None if there is little to gain."""
    products = products.cpu().double()
    energy = products.diagonal(dim1=1, dim2=2)
    floor = 0.01 * energy.flatten()[:outputs].median()
    if not (floor > 0 and energy.isfinite().all()):
        return None
    order = energy.argsort(dim=1, descending=True, stable=True)
    place, runs = order.argsort(dim=1), torch.arange(len(order), device="cpu")[:, None, None]
    ordered = products[runs, order[:, :, None], order[:, None]]
    damped = (1 - _SHRINK) * ordered + torch.diag_embed(_SHRINK * energy.gather(1, order) + floor)
    upper = torch.linalg.cholesky(damped.flip(1, 2)).flip(1, 2)
    turn = torch.arange(RUN, device="cpu") // (RUN // _TURNS)
    together = turn[:, None] == turn
    transfer = torch.linalg.solve_triangular(upper, upper * together, upper=True, left=False)
    remaining = float((transfer @ ordered * transfer).sum() / energy.sum())
    if remaining > _WORTHWHILE:
        return None
    turn_of = turn[place].flatten()[:outputs]
    turns = tuple(rows for index in range(_TURNS) if len(rows := (turn_of == index).nonzero()[:, 0]))
    return Coupling(turns, (transfer * ~together)[runs, place[:, :, None], place[:, None]].float(), remaining)
