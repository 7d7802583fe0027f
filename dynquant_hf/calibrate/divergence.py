"""How far one model's predictions are from another's."""

from collections.abc import Sequence

import torch
from torch import Tensor


def kl_divergence(reference: Sequence[Tensor], other: Sequence[Tensor]) -> float:
    """KL(reference ‖ other) in nats, averaged over all positions of two lists of logits `[..., classes]`."""
    total = 0.0
    for pair in zip(reference, other, strict=True):
        wanted, found = (logits.float().log_softmax(-1) for logits in pair)
        total += float(torch.where(wanted > -torch.inf, wanted.exp() * (wanted - found), 0).sum())
    return total / sum(logits.shape[:-1].numel() for logits in reference)
