"""The solver of the trellis encoding.

Rotation makes a row Gaussian, but also mixes its important columns with the others. Error feedback wins that back, so
this encoding is never fitted without it.
"""

import torch
from torch import Tensor

from dynquant_hf.format import Layout, grid, stream
from dynquant_hf.format.rotation import rotate_, span
from dynquant_hf.kernels.backend import Backend
from dynquant_hf.kernels.search import Search
from dynquant_hf.kernels.viterbi import MAX_COLUMNS
from dynquant_hf.solve.balance import Balance, Rounded, input_energy, relative_rms, relative_to_median

# For each width, the mean squared error on unit Gaussians.
_GAUSSIAN_ERRORS = {2: 0.0735, 3: 0.0191, 4: 0.00497, 5: 0.00131, 6: 0.000351}
# The size of one level, for such values. Finer codes can afford to reach further.
_STEPS = {2: 0.0071, 3: 0.00744, 4: 0.0078, 5: 0.00792, 6: 0.00846}
# The exponents of a column's size and of its input's energy in its scale. With perfect feedback they would be 1 and 0.
_BY_SIZE, _BY_ENERGY = 0.8, 0.1
# Nothing makes up for the last columns of a transform, so a share of a huge input's weight on the error remains. Such a
# column's scale keeps that weight within this many times its square root, both relative to the median.
_ROOTS = 4
_UNDONE = 0.15  # about that share
# A rotated Hessian can be factored in float32 while no column counts this much more, or less, than the median.
_HEAVIEST, _LIGHTEST = 2e4, 1e-2
_LARGEST_AIM = 4096
_ROTATED_ROWS = 1024


def balance(col_rms: Tensor, energy: Tensor | None, layout: Layout, seed: int = 0) -> Balance:
    """The scales carry the rotation's random signs, so another `seed` gives other, independent errors."""
    rms = relative_rms(col_rms)
    energy = input_energy(rms, energy)
    scale = rms**_BY_SIZE / relative_to_median(energy) ** _BY_ENERGY
    allowed = (_ROOTS * relative_to_median(energy * rms.square()).sqrt()).clamp(1, _HEAVIEST)
    scale = scale * (allowed / relative_to_median(energy * scale.square())).clamp(max=1).sqrt()
    scale = (scale / scale.amax(1, keepdim=True)).clamp(*grid.COL_SCALE_RANGE).bfloat16().float()
    signs = torch.randint(2, (layout.in_features,), generator=torch.Generator().manual_seed(seed), device="cpu")
    return Balance(scale * (2 * signs.to(scale) - 1), energy * scale.square())


def _row_size(rotated: Tensor, bits: int) -> Tensor:
    """The standard deviation to code rows `[..., K]` for, as `[...]`.

    Each transform of a row may have a size of its own, and values beyond the levels' reach cost far more than unused
    levels do. So the larger ones count more.
    """
    k, size = rotated.shape[-1], span(rotated.shape[-1])
    runs = [rotated[..., : k - k % size].unflatten(-1, (-1, size)), *[rotated[..., None, -size:]] * bool(k % size)]
    sizes = torch.cat([torch.linalg.vector_norm(each, dim=-1) for each in runs], dim=-1) * size**-0.5
    largest = sizes.amax(-1)
    return largest * (sizes / largest.clamp(min=1e-38)[..., None]).pow(bits + 2).mean(-1).pow(1 / (bits + 2))


def expected_error(rotated: Tensor, importance: Tensor, bits: int) -> Tensor:
    """Each of the rows' weighted squared error, once coded. Perfect feedback would leave the geometric mean."""
    mass = torch.lerp(importance.log().mean(-1).exp(), importance.mean(-1), _UNDONE) * rotated.shape[-1]
    return _GAUSSIAN_ERRORS[bits] * _row_size(rotated, bits).square() * mass


class Frame:
    """The rotated columns, from first to last."""

    def __init__(self, mass: Tensor, layout: Layout) -> None:
        self.layout, self.mass = layout, torch.ones_like(mass)[:, :, None]
        self._root = torch.maximum(mass, _LIGHTEST * mass.sort(dim=1).values[:, mass.shape[1] // 2, None]).sqrt()

    def backwards(self, correlations: Tensor) -> Tensor:
        hessian = correlations.mul_(self._root[:, None]).mul_(self._root[:, :, None])
        for rows in (*hessian.split(_ROTATED_ROWS, 1), *hessian.mT.split(_ROTATED_ROWS, 1)):
            rotate_(rows)
        return hessian.flip(1, 2)

    def weighed(self, upper: Tensor) -> Tensor:
        return upper

    def enter(self, rows: Tensor) -> Tensor:
        return rotate_(rows).mT

    def round(self, columns: Tensor, upper: Tensor, search: Search, backend: Backend) -> Rounded:
        """Paths through the trellis part for dozens of columns, so each search looks well past what it settles."""
        (experts, k, n), bits, device = columns.shape, self.layout.bits, columns.device
        size = _row_size(columns.mT, bits)[..., None]
        scale = torch.where(size > 0, (size * _STEPS[bits]).clamp(min=1e-36), 0).bfloat16().float()
        errors = columns.mT / torch.where(scale > 0, scale, 1)  # each value turns into its error as it is settled
        codes, book = torch.empty(experts * n, k, dtype=torch.uint8, device=device), stream.levels(bits, device)
        windows = torch.full((experts * n, 1), stream.FIRST_WINDOWS[bits], dtype=torch.int32, device=device)
        start = 0
        while start < k:
            seen = slice(start, start + MAX_COLUMNS)
            stop = k if seen.stop >= k else start + search.settled
            owed = errors[..., :start] @ upper[:, :start, seen]
            aim = errors[..., seen] + torch.linalg.solve_triangular(upper[:, seen, seen], owed, upper=True, left=False)
            aim = aim.clamp_(-_LARGEST_AIM, _LARGEST_AIM).flatten(0, 1).contiguous()
            windows = backend.search_trellis(aim, windows[:, -1].contiguous(), bits, stop - start)
            codes[:, start:stop] = windows >> stream.WINDOW - bits
            errors[..., start:stop] -= book[windows].view(experts, n, -1)
            start = stop
        stored = {"codes": stream.pack_stream(codes, bits), "row_scale": grid.encode_bfloat16(scale.flatten())}
        return stored, errors.mul_(scale).mT
