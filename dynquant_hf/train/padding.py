"""Which positions of a batch the blocks compute."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

IGNORED = -100


@dataclass(frozen=True, eq=False)
class Tokens:
    """The real tokens of a padded batch, as indices into its flattened positions."""

    shape: torch.Size
    real: Tensor

    @classmethod
    def find(cls, mask: Tensor, labels: Iterable[Any]) -> "Tokens | None":
        """None if every position is to be computed, as when a label stands at padding or just behind it."""
        real, shape = mask != 0, mask.shape
        read = torch.zeros_like(real)
        for each in labels:
            if isinstance(each, Tensor) and each.shape == shape:
                counted = each.to(real.device) != IGNORED
                read |= counted
                read[:, :-1] |= counted[:, 1:]
        # This is the only wait for the device.
        indices = (real | (read & ~real).any()).flatten().nonzero().squeeze(1)
        return cls(shape, indices) if 0 < len(indices) < real.numel() else None

    def pick(self, padded: Tensor) -> Tensor:
        """From `[batch, length, features]` to `[tokens, features]`."""
        return padded.flatten(0, 1).index_select(0, self.real)

    def pad(self, picked: Tensor) -> Tensor:
        """The reverse of `pick`, with zeros at padding."""
        padded = picked.new_zeros(self.shape.numel(), picked.shape[1])
        return padded.index_copy_(0, self.real, picked).unflatten(0, self.shape)

    def update(self, padded: Tensor, picked: Tensor) -> Tensor:
        """The reverse of `pick`, with the values of `padded` at padding."""
        return padded.flatten(0, 1).to(picked.dtype).index_copy(0, self.real, picked).unflatten(0, self.shape)

    def reached_by(self, grad: Tensor) -> list[bool]:
        """Whether it reaches any position, and any padding. NaN does not count: an overflow puts it everywhere."""
        reached = (grad.abs() > 0).any(-1).flatten()
        return torch.stack([reached.any(), reached.index_fill(0, self.real, False).any()]).tolist()
