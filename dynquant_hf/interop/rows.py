"""Finds where transformers' converters, which join and split float weights, would move each row.

They are run on a stand-in of two columns that holds row numbers. Packed rows can then be moved likewise.
"""

import torch
from torch import Tensor


def stand_in(rows: range) -> Tensor:
    return torch.arange(2 * rows.start, 2 * rows.stop, device="cpu").view(-1, 2)


def moved_rows(converted: Tensor) -> Tensor | None:
    """The row numbers in a converted stand-in, flattened; None unless rows were moved whole."""
    if converted.shape[-1] != 2 or (converted[..., 0] % 2).any() or (converted.diff() != 1).any():
        return None
    return converted[..., 0].flatten() // 2
