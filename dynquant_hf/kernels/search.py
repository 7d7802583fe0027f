"""The search for each group's grid, in plain torch: the specification of the native fits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dynquant_hf.format import Layout, grid
from dynquant_hf.format.codes import pack_codes


@dataclass(frozen=True)
class Search:
    """Where a group's search starts and how long it runs.

    Each start is a `(shrink, shift)`: the grid first covers `shrink` times the group's range, moved from its
    middle by `shift` times that range. A round measures one grid and proposes the next by least squares.
    """

    starts: tuple[tuple[float, float], ...]
    rounds: int
    integer_centre: bool = False
    #: For the trellis encoding, which ignores the fields above: how many columns each Viterbi search settles.
    settled: int = 64


def search_grids(
    weight: Tensor, importance: Tensor, row_scale: Tensor, layout: Layout, search: Search
) -> tuple[Tensor, Tensor, Tensor]:
    """See `Backend.fit`. Every grid tried is storable, so the error compared is the error kept."""
    rows, columns = weight.shape
    bits, wide, half = layout.bits, layout.wide, 2 ** (layout.bits - 1)
    padding = layout.groups_per_row * layout.group_length - columns
    values = weight * torch.where(row_scale > 0, 1 / row_scale, 0)[:, None]
    # Repeating the last column leaves the last group's range as it is.
    values = torch.cat([values, values[:, -1:].expand(rows, padding)], dim=1).view(rows, -1, layout.group_length)
    mass = torch.nn.functional.pad(importance, (0, padding)).view(-1, *values.shape[1:])
    total = mass.sum(-1)
    low, high = values.amin(-1), values.amax(-1)
    if not wide:
        low, high = low.clamp(max=0), high.clamp(min=0)
    # A float16 centre resolves single steps only up to 2048.
    finest = (low + high).abs() / 4096

    def position(scale: Tensor, centre: Tensor) -> Tensor:
        return values * (1 / scale)[..., None] + centre[..., None]

    best_error = torch.full_like(low, torch.inf)
    best_scale, best_centre = torch.ones_like(low), torch.zeros_like(low)
    for shrink, shift in search.starts:
        scale = grid.snap_scale(torch.maximum((high - low) * (shrink / (2 * half - 1)), finest), wide)
        middle = (low + high) / 2 + shift * (high - low)
        centre = grid.snap_centre(-0.5 - middle / scale, bits, wide, search.integer_centre)
        for _ in range(search.rounds):
            exact = position(scale, centre)
            code = exact.round().clamp(-half, half - 1)
            residual = exact - code
            error = (mass * residual * residual).sum(-1) * scale * scale
            better = error < best_error
            best_error = torch.where(better, error, best_error)
            best_scale, best_centre = torch.where(better, scale, best_scale), torch.where(better, centre, best_centre)

            mean_code, mean_residual = (mass * code).sum(-1) / total, (mass * residual).sum(-1) / total
            variance = (mass * code * code).sum(-1) / total - mean_code * mean_code
            covariance = (mass * code * residual).sum(-1) / total - mean_code * mean_residual
            slope = torch.where(variance > 0.01, covariance / variance, 0)
            mean_value = scale * (mean_code + mean_residual - centre)
            scale = grid.snap_scale(scale * (1 + slope), wide)
            centre = grid.snap_centre(mean_code - mean_value / scale, bits, wide, search.integer_centre)

    codes = (position(best_scale, best_centre).round().clamp(-half, half - 1) + half).to(torch.uint8)
    return (
        pack_codes(codes.flatten(1)[:, :columns], bits),
        grid.encode_groups(best_scale, best_centre, bits, wide),
        best_error * (row_scale * row_scale)[:, None],
    )
