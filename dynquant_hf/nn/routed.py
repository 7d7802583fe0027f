"""Low-rank updates of a bank of experts, applied to routed tokens as `(x·Aₑᵀ)·Bₑᵀ`.

Pairs of a token and an expert are sorted into equal tiles of one expert each, so that one batched product serves all
experts. Shapes depend only on the number of pairs, so the host never waits for the device. torch's grouped product
would wait on most devices and dtypes, and takes only ranks that fill 16 bytes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The cost of copying a tile's factors, in rows. Taller tiles copy fewer factors, and waste more rows on padding.
_FACTOR_ROWS = 16
_HEIGHTS = (256, 128, 64, 32, 16, 8, 4, 2)


class Update(NamedTuple):
    """Expert `e` gains the weight `scale * up[e] @ down[e]`."""

    down: Tensor  # [E, r, K]
    up: Tensor  # [E, N, r]
    scale: float

    def add_to(self, weights: Tensor, some: slice = slice(None)) -> Tensor:
        """Changes `weights [experts, N, K]`, which are those of `some` experts, in place."""
        up, down = (factor[some].detach().to(weights) for factor in (self.up, self.down))
        return weights.baddbmm_(up, down, alpha=self.scale)


class Tiles(NamedTuple):
    owners: Tensor  # [tiles]: the expert of each
    pairs: Tensor  # [tiles, height]: the pair in each row, or any pair in a row of padding
    is_real: Tensor  # [tiles, height, 1]: false for padding, and for an index outside the bank
    rows: Tensor  # [pairs]: the row of each


def tile(experts: Tensor, count: int) -> Tiles:
    """For the pairs in `experts [T, S]`, in a bank of `count`."""
    wanted, total = experts.flatten(), experts.numel()
    known, places = wanted.clamp(0, count - 1).long(), torch.arange(total, device=experts.device)
    height = next((each for each in _HEIGHTS if count * each * max(each, _FACTOR_ROWS) <= _FACTOR_ROWS * total), 1)
    if height == 1:
        return Tiles(known, places[:, None], (known == wanted)[:, None, None], places)
    ordered, order = known.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count + 1, device=experts.device))
    needed = (starts.diff() + height - 1) // height
    ends, most = needed.cumsum(0), (total + count * (height - 1)) // height
    owners = torch.searchsorted(ends, torch.arange(most, device=experts.device), right=True).clamp(max=count - 1)
    rows = places.scatter(0, order, places + ((ends - needed) * height - starts[:-1])[ordered])
    pairs = places.new_zeros(most * height).scatter(0, rows, places)
    is_real = torch.zeros_like(pairs, dtype=torch.bool).scatter(0, rows, known == wanted)
    return Tiles(owners, pairs.view(most, height), is_real.view(most, height, 1), rows)


def routed_update(x: Tensor, tiles: Tiles, update: Update) -> Tensor:
    """What `update` adds for each pair, `[pairs, N]`. x `[T, K]` has a row for each token, or for each pair."""
    down, up = update.down.to(x.device), update.up.to(x.device)
    product: Callable[..., Tensor] = _Product.apply
    return product(x, down, up, update.scale, *tiles)


def _gather(x: Tensor, down: Tensor, up: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor, Tensor]:
    """Each tile's inputs `[tiles, height, K]` and factors, in the dtype of `x`."""
    inputs = x.index_select(0, tiles.pairs.flatten() // (len(tiles.rows) // len(x))).unflatten(0, tiles.pairs.shape)
    if len(tiles.owners) > len(up):  # PEFT interleaves the experts of `up`, which makes each copy slow
        down, up = down.to(x.dtype), up.to(x.dtype).contiguous()
    return inputs, down.index_select(0, tiles.owners).to(x.dtype), up.index_select(0, tiles.owners).to(x.dtype)


class _Product(torch.autograd.Function):
    """The tiles' copies are made again for the backward pass, because they are several times larger than `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, scale: float, *indices: Tensor) -> Tensor:
        ctx.save_for_backward(x, down, up, *indices)
        ctx.scale, tiles = scale, Tiles(*indices)
        inputs, downs, ups = _gather(x, down, up, tiles)
        low = torch.where(tiles.is_real, inputs @ downs.mT * scale, 0)
        return (low @ ups.mT).flatten(0, 1).index_select(0, tiles.rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up, *indices = ctx.saved_tensors
        tiles = Tiles(*indices)
        inputs, downs, ups = _gather(x, down, up, tiles)
        grads = grad.index_select(0, tiles.pairs.flatten()).unflatten(0, tiles.pairs.shape)
        grad_low = torch.where(tiles.is_real, grads @ ups * ctx.scale, 0)
        grad_x = grad_down = grad_up = None
        if ctx.needs_input_grad[0]:
            grad_x = (grad_low @ downs).flatten(0, 1).index_select(0, tiles.rows).unflatten(0, (len(x), -1)).sum(1)
        if ctx.needs_input_grad[1]:
            grad_down = _sum_by_expert(grad_low.mT @ inputs, tiles, down)
        if ctx.needs_input_grad[2]:
            low = torch.where(tiles.is_real, inputs @ downs.mT * ctx.scale, 0)
            grad_up = _sum_by_expert(grads.mT @ low, tiles, up)
        return grad_x, grad_down, grad_up, None, None, None, None, None


def _sum_by_expert(parts: Tensor, tiles: Tiles, factor: Tensor) -> Tensor:
    """A running sum in 16 bits would be rounded once for each tile."""
    parts = parts.to(torch.promote_types(factor.dtype, torch.float32))
    return parts.new_zeros(factor.shape).index_add_(0, tiles.owners, parts).to(factor.dtype)
