"""Fits affine grids whose zero point is the middle code, which is all that some engines run."""

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight, grid
from dynquant_hf.format.codes import pack_codes
from dynquant_hf.solve.balance import slab_rows

# A group's scale is sought among these multiples of the one that just spans it.
_SHRINKS = (1.06, 1.0, 0.95, 0.9, 0.85, 0.8, 0.72, 0.64, 0.55)


def fit_symmetric(weight: Tensor, layout: Layout, importance: Tensor | None = None) -> PackedWeight:
    """Quantize `weight [E, N, K]`, whose groups are all full. Squared errors are weighed by `importance [E, K]`."""
    packed, step = PackedWeight.empty(layout, weight.device), slab_rows(weight)
    mass = torch.ones(len(weight), layout.in_features) if importance is None else importance
    for expert, matrix in enumerate(weight):
        for start in range(0, len(matrix), step):
            stored = _fit_rows(matrix[start : start + step].float(), mass[expert].to(weight.device), layout)
            for name, tensor in stored.items():
                packed.held[name].view(len(weight), len(matrix), -1)[expert, start : start + step] = tensor
    return packed


def _fit_rows(rows: Tensor, mass: Tensor, layout: Layout) -> dict[str, Tensor]:
    half, length = 2 ** (layout.bits - 1), min(layout.group_length, layout.in_features)
    groups, mass = rows.unflatten(1, (-1, length)), mass.view(-1, length)
    spanning = torch.maximum(groups.amax(2) / (half - 0.75), groups.amin(2) / -half)
    # A power of two, so that its products with the groups' scales are exact in 16 bits.
    row_scale = (spanning.amax(1, keepdim=True) * 1.1).clamp(min=1e-36).log2().ceil().exp2()

    def levels(scale: Tensor) -> tuple[Tensor, Tensor]:
        step = (scale * row_scale)[..., None]
        level = (groups / step).round_().clamp_(-half, half - 1)
        return level, (level * step).sub_(groups).square_().mul_(mass).sum(2)

    tried = torch.stack([grid.snap_scale(spanning * shrink / row_scale, layout.wide) for shrink in _SHRINKS])
    best = tried.gather(0, torch.stack([levels(scale)[1] for scale in tried]).argmin(0)[None])[0]
    return {
        "codes": pack_codes((levels(best)[0] + half).to(torch.uint8).flatten(1), layout.bits),
        "groups": grid.encode_groups(best, torch.zeros_like(best), layout.bits, layout.wide),
        "row_scale": grid.encode_bfloat16(row_scale[:, 0]),
    }
