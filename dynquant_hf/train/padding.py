"""Which positions of a batch the blocks compute."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

IGNORED = -100


@dataclass(frozen=True, eq=False)
class Tokens:
    """The real tokens of a padded batch, as indices into its flattened positions."""

    shape: torch.Size
    real: Tensor
    #: By the id of each attention mask that was asked about: that mask, and whether it only hides the future.
    _masks: dict[int, tuple[Tensor, bool]] = field(default_factory=dict)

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
        indices = (real | (read & ~real).any()).flatten().nonzero().squeeze(1)
        return cls(shape, indices) if 0 < len(indices) < real.numel() else None

    def is_causal_without(self, mask: Any, attention: Any, options: dict[str, Any], dtype: torch.dtype) -> bool:
        """Whether real tokens see the same without `mask`, as with padding on the right. SDPA is then much faster."""
        batch, length = self.shape
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (batch, 1, length, length):
            return False
        is_causal = getattr(attention, "is_causal", False) and options.get("is_causal") in (None, True)
        if not is_causal or attention.config._attn_implementation != "sdpa":
            return False
        # Without a mask, heads share their keys. On a GPU only flash attention then avoids building all the scores.
        shares_keys = getattr(attention, "num_key_value_groups", 1) > 1
        if mask.is_cuda and shares_keys and not _has_flash_attention(mask.device, dtype):
            return False
        if id(mask) not in self._masks:
            past = torch.arange(length, device=mask.device) <= (self.real % length)[:, None]
            self._masks[id(mask)] = mask, torch.equal(self.pick(mask[:, 0]), past)
        return self._masks[id(mask)][1]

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


def _has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    backends = torch.backends.cuda
    is_on = backends.is_flash_attention_available() and backends.flash_sdp_enabled()
    return is_on and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)
