"""Whether a merge kept the fine-tune."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

# From this share up, the fine-tune counts as kept. A share whose standard error is above the second is not given.
_KEPT, _UNCERTAIN = 0.8, 0.1


@dataclass(frozen=True)
class MergeReport:
    """The divergences are in nats per position, and None if there was no text to measure them on."""

    #: The float checkpoint that was read; None if the merge worked from the packed weights.
    base: str | None
    #: KL(unmerged ‖ merged), which includes the quantization error of both.
    kl: float | None
    #: KL(unmerged ‖ the model without its adapter): what losing the whole fine-tune would score.
    adapter_kl: float | None
    #: How much of the adapter's effect the merged model shows, where 1 is all; None if the text cannot tell.
    kept: float | None = field(default=None, compare=False)

    @property
    def _is_lost(self) -> bool:
        return self.kept is not None and self.kept < _KEPT

    def __str__(self) -> str:
        start = f"The adapter was merged into {f'the weights of {self.base}' if self.base else 'the packed weights'}."
        if self.kl is None:
            return f"{start} No calibration text was at hand to check that the fine-tune was kept."
        if self.kept is None:
            return (
                f"{start} The calibration text does not show whether the fine-tune was kept. To check that, reload "
                "the model and its adapter, and merge with some of your training texts as calibration=."
            )
        shown = f"the merged model shows about {max(self.kept, 0):.0%} of the adapter's effect on its predictions"
        if not self._is_lost:
            return f"The merge kept the fine-tune: {shown}. {start}"
        lost = (
            f"The merge lost part of the fine-tune: {shown}. {start} To keep more, serve the adapter unmerged, or "
            "fine-tune a model with more bits."
        )
        if self.base:
            return lost
        return (
            f"{lost} Unless an earlier merge or layer_replication changed the model, you can also reload it and try "
            "a merge with base=FLOAT_CHECKPOINT."
        )


def share_kept(bare: Sequence[Tensor], unmerged: Sequence[Tensor], merged: Sequence[Tensor]) -> float | None:
    """The slope of the merge's change of the logits `[..., classes]` on the adapter's, or None if it is uncertain.

    Quantizing afresh adds error that a divergence counts as a loss. In a regression it averages out. Classes are
    weighted by their probability, and each position's mean is removed, since that changes no prediction.
    """
    products, squares = [], []
    for logits in zip(bare, unmerged, merged, strict=True):
        before, wanted, found = (each.float().flatten(0, -2) for each in logits)
        weights = (before.softmax(-1) + wanted.softmax(-1)) / 2
        effect, change = (torch.where(weights > 0, each - before, 0) for each in (wanted, found))
        weighted = weights * (effect - (weights * effect).sum(-1, keepdim=True))
        products.append((weighted * change).sum(-1))
        squares.append((weighted * effect).sum(-1))
    product, square = torch.cat(products), torch.cat(squares)
    slope = product.sum() / square.sum()
    error = (product - slope * square).norm() / square.sum()
    # Neighbouring positions err alike, so a loss is reported only with a wide margin.
    decided = 0 <= error <= _UNCERTAIN and not _KEPT - 3 * error < slope < _KEPT
    return float(slope) if decided and len(square) > 1 else None
