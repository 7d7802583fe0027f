"""Moves foreign matrices into our format. Codes are repacked, never refitted."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dynquant_hf.format import GROUP_SIZES, WIDTHS, Layout, PackedWeight, grid
from dynquant_hf.format.codes import pack_codes
from dynquant_hf.format.layout import BLOCK
from dynquant_hf.interop.reader import ForeignMatrix

_SLAB = 2**23  # weights converted at a time


@dataclass(frozen=True)
class Share:
    """Row `taken[i]` of a foreign matrix is row `placed[i]` of the weight; `taken` ascends."""

    taken: Tensor
    placed: Tensor


Parts = Iterable[tuple[ForeignMatrix, Share]]


def joint_layout(parts: Parts, shape: tuple[int, int, int]) -> Layout | None:
    """The smallest layout that holds every part. None if parts of one expert order their columns differently."""
    experts, n, k = shape
    bits, sizes = 0, set()
    orders: dict[int, Tensor | None] = {}
    for matrix, share in parts:
        bits = max(bits, matrix.bits)
        sizes.add(matrix.group_size)
        for expert in (share.placed // n).unique().tolist():
            known, order = orders.setdefault(expert, matrix.order), matrix.order
            if known is not order and (known is None or order is None or not torch.equal(known, order)):
                return None
    group_size = -1 if sizes == {-1} else math.gcd(max(GROUP_SIZES), *sizes - {-1})
    ordered = any(order is not None for order in orders.values())
    return Layout(n, k, min(w for w in WIDTHS if w >= bits), group_size, "wide", has_perm=ordered, experts=experts)


def repack(parts: Parts, layout: Layout, device: torch.device) -> PackedWeight:
    """Works on `device`, and returns the weight on the CPU."""
    weight = PackedWeight.empty(layout, "cpu")
    starts = torch.arange(layout.groups_per_row, device=device) * layout.group_length
    for matrix, share in parts:
        if weight.perm is not None:
            order = torch.arange(layout.in_features) if matrix.order is None else matrix.order
            weight.perm.view(layout.experts, -1)[(share.placed // layout.out_features).unique()] = order.int()
        for placed, codes, scale, zero, offset in _slabs(matrix, share, starts, layout.in_features):
            codes, groups, row_scale = _encode(codes, scale, zero, offset, layout)
            weight.codes[placed], weight.groups[placed] = codes.cpu(), groups.cpu()
            weight.row_scale[placed] = row_scale.cpu()
    return weight


def decode(parts: Parts, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """The parts as floats `[rows, columns]`, for a weight that cannot be packed."""
    weight = torch.empty(rows, columns, dtype=dtype, device="cpu")
    for matrix, share in parts:
        own_order = slice(None) if matrix.order is None else matrix.order.argsort()
        for placed, codes, scale, zero, offset in _slabs(matrix, share, torch.arange(columns, device="cpu"), columns):
            weight[placed] = ((codes - zero) * scale + offset)[:, own_order].to(dtype)
    return weight


def _slabs(matrix: ForeignMatrix, share: Share, at: Tensor, columns: int) -> Iterator[tuple[Tensor, ...]]:
    """Rows' places, their codes in group order, and their scale, zero and offset at the columns `at`."""
    device, step = at.device, max(1, _SLAB // columns // BLOCK) * BLOCK
    group = at // (columns if matrix.group_size == -1 else matrix.group_size)
    for start in range(0, len(matrix.scale), step):
        run = slice(start, start + step)
        inside = (share.taken >= start) & (share.taken < run.stop)
        if not inside.any():
            continue
        taken = (share.taken[inside] - start).to(device)
        codes = matrix.codes(run, device).index_select(0, taken)
        if matrix.order is not None:
            codes = codes.gather(1, matrix.order.to(device).expand_as(codes))
        terms = (
            torch.zeros((), dtype=torch.float32, device=device)
            if term is None
            else term[run].to(device, torch.float32)[taken][:, group]
            for term in (matrix.scale, matrix.zero, matrix.offset)
        )
        yield share.placed[inside], codes, *terms


def _encode(
    codes: Tensor, scale: Tensor, zero: Tensor, offset: Tensor, layout: Layout
) -> tuple[Tensor, Tensor, Tensor]:
    half = 2 ** (layout.bits - 1)
    centre = zero - half - torch.where(offset == 0, 0, offset / scale)
    far = centre.abs() > grid.MAX_WIDE_CENTRE
    if far.any():
        # A constant group, or nearly so, has its centre out of range. A coarser step brings it back, and is still
        # finer than a 16-bit float of the group's size.
        middle, reach = (half - zero) * scale + offset, torch.where(scale == 0, 1, grid.MAX_WIDE_CENTRE / 2)
        coarse = torch.where(far, middle / reach, scale)
        shrink = torch.where(far, scale / coarse, 1).repeat_interleave(layout.group_length, 1)[:, : codes.shape[1]]
        codes = ((codes.float() - half) * shrink + half).round().clamp(0, 2 * half - 1).to(torch.uint8)
        scale, centre = coarse, torch.where(far, -reach, centre)
    # Dividing by a power of two keeps a 16-bit scale exact.
    exponent = torch.frexp(scale.abs().amax(1)).exponent.clamp(-126, 127)
    row_scale = ((exponent + 127) << 23).view(torch.float32)
    groups = grid.encode_groups(scale / row_scale[:, None], centre.expand_as(scale), layout.bits, wide=True)
    return pack_codes(codes, layout.bits), groups, grid.encode_bfloat16(row_scale)
