"""The solver of the affine encoding.

With error feedback, each group's grid is fitted to the values that the group should ideally hold. Feedback between the
columns of one group gains nothing more, because it spoils the match of grid and values that the search found.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dynquant_hf.format import Layout, grid
from dynquant_hf.format.codes import pack_codes
from dynquant_hf.kernels import guard
from dynquant_hf.kernels.backend import Backend
from dynquant_hf.kernels.search import Search
from dynquant_hf.solve.balance import Balance, Rounded, balance_columns

# A group that is a whole row gets its grid first, and is rounded this many columns at a time.
_ROW_STEP = 16
# Feedback widens a row a little, and its scale is fixed beforehand.
_HEADROOM = 1.25


def balance(col_rms: Tensor, energy: Tensor | None, layout: Layout) -> Balance:
    return balance_columns(col_rms, energy, layout.has_col_scale)


def row_reach(rows: Tensor) -> Tensor:
    """Each row's range, zero included: no group's is wider."""
    return rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)


def row_scale_for(reach: Tensor, bits: int, search: Search) -> Tensor:
    """A bfloat16 value that leaves every group's scale below 1, with room for the search to widen a grid.

    With integer centres it is a power of two, so that its products with compact scales are exact in 16 bits.
    """
    scale = torch.where(reach > 0, (reach * (1.1 / (2**bits - 1))).clamp(min=1e-36), 0)
    return scale.log2().ceil().exp2() if search.integer_centre else scale.bfloat16().float()


def needs_wide(rows: Tensor) -> bool:
    """Whether balanced float32 rows have many groups that are one-signed, or tiny beside their row.

    A compact grid must span zero and be at least 1/256 as wide as the row; such groups would waste its levels.
    """
    groups = rows[:, : rows.shape[1] // 32 * 32 or None].unflatten(1, (-1, min(32, rows.shape[1])))
    low, high = groups.amin(2), groups.amax(2)
    magnitude = torch.maximum(high, -low)
    compact = torch.maximum(high.clamp(min=0) - low.clamp(max=0), row_reach(rows)[:, None] / 256)

    def relative_error(span: Tensor) -> Tensor:
        return torch.where(magnitude > 0, span / magnitude, 0).clamp(max=16).square().sum()

    return bool(relative_error(compact) > 2 * relative_error(high - low))


def fit_rows(rows: Tensor, mass: Tensor, layout: Layout, search: Search, backend: Backend) -> Rounded:
    """The stored tensors for float32 `rows [R, K]`, and their squared errors weighed by `mass [1, K]`."""
    row_scale = row_scale_for(row_reach(rows), layout.bits, search)
    codes, groups, errors = backend.fit(rows, mass, row_scale, layout, search)
    return {"codes": codes, "groups": groups, "row_scale": grid.encode_bfloat16(row_scale)}, errors


class Frame:
    """The columns in the order in which they are rounded, which is never stored."""

    def __init__(self, mass: Tensor, layout: Layout) -> None:
        self.layout, self._order = layout, _visiting_order(mass, layout)
        self._bank = torch.arange(len(mass), device=mass.device)[:, None]
        self.mass = mass.gather(1, self._order)[:, :, None]

    def backwards(self, correlations: Tensor) -> Tensor:
        """Factoring correlations keeps float32 accurate, however unequal the inputs are."""
        order = self._order.flip(1)
        # Indexing by both at once would make a GPU write out three indices for each entry: 5 GB for 14,336 columns.
        rows = correlations.gather(1, order[:, :, None].expand_as(correlations))
        return torch.gather(rows, 2, order[:, None].expand_as(rows), out=correlations)

    def weighed(self, upper: Tensor) -> Tensor:
        return upper.mul_(self.mass.sqrt())

    def enter(self, rows: Tensor) -> Tensor:
        return rows.mT[self._bank, self._order]

    def round(self, columns: Tensor, upper: Tensor, search: Search, backend: Backend) -> Rounded:
        return _round_columns(columns, upper, self._order.argsort(dim=1), self.layout, search, backend)


def _visiting_order(energy: Tensor, layout: Layout) -> Tensor:
    """Columns `[E, K]`, group by group and within a group by falling energy. A short group comes last."""
    k, length = energy.shape[1], layout.group_length
    group = torch.arange(k, device=energy.device) // length
    totals = torch.nn.functional.pad(energy, (0, -k % length)).unflatten(1, (-1, length)).sum(2)
    totals[:, k // length :] = -1
    rank = totals.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    by_energy = energy.argsort(dim=1, descending=True, stable=True)
    return by_energy.gather(1, rank[:, group].gather(1, by_energy).argsort(dim=1, stable=True))


def _round_columns(
    columns: Tensor, upper: Tensor, place: Tensor, layout: Layout, search: Search, backend: Backend
) -> Rounded:
    """The stored tensors and the errors of `columns [E, K, N]`, among which column c was put at `place[:, c]`."""
    (experts, k, n), half = columns.shape, 2 ** (layout.bits - 1)
    row_scale = row_scale_for(row_reach(columns.mT.flatten(0, 1)) * _HEADROOM, layout.bits, search)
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
            rows = guard.contiguous(values.mT.flatten(0, 1))
            mass = guard.contiguous(mass.repeat_interleave(n, dim=0) if experts > 1 else mass)
            _, stored, _ = backend.fit(rows, mass, row_scale, replace(layout, in_features=rows.shape[1]), search)
            groups.append(stored.view(experts, n, -1))
            scale, centre = grid.decode_groups(stored, layout.bits, layout.wide)
            scale, centre = scale.reshape(experts, 1, n) * row_scale.view(experts, 1, n), centre.reshape(experts, 1, n)
            inverse = torch.where(scale > 0, 1 / scale, 0)
        level = torch.addcmul(centre, aim, inverse).round_().clamp_(-half, half - 1)
        codes[:, part] = level + half
        errors[:, part] = columns[:, part] - (level - centre) * scale
    bank, visited = torch.arange(experts, device=columns.device)[:, None], place[:, :: layout.group_length]
    return {
        "codes": pack_codes(codes[bank, place].mT.reshape(-1, k), layout.bits),
        "groups": torch.stack(groups, dim=1)[bank, visited // layout.group_length].transpose(1, 2),
        "row_scale": grid.encode_bfloat16(row_scale),
    }, errors
