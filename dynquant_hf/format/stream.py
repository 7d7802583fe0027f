"""A row of the trellis encoding as a stream of bits, in which a weight's level is a hash of the last twelve."""

import torch
from torch import Tensor

from dynquant_hf.format.layout import BLOCK

WINDOW = 12
#: For each width: the multiplier of the hash, and the window before a row's first. Both were picked among thousands
#: for the least error on Gaussian values. csrc/include/trellis.h has the same numbers.
MULTIPLIERS = {2: 2564791475, 3: 846641851, 4: 4088622001, 5: 2184198333, 6: 3415432947}
FIRST_WINDOWS = {2: 404, 3: 2920, 4: 240, 5: 1632, 6: 512}
#: The mean of a sum of four bytes.
MIDDLE = 510


def levels(bits: int, device: torch.device) -> Tensor:
    """float32 `[2**WINDOW]`: for each window, the sum of the low four bytes of its product, less `MIDDLE`."""
    products = torch.arange(2**WINDOW, device=device) * MULTIPLIERS[bits]
    return torch.stack([(products >> shift) & 255 for shift in range(0, 32, 8)]).sum(0).float() - MIDDLE


def pack_stream(codes: Tensor, bits: int) -> Tensor:
    """Integers `[rows, K]`, each below `2**bits`, to int32 `[rows, ceil(K / 32) * bits]`. Low bits come first."""
    eights = torch.nn.functional.pad(codes.to(torch.uint8), (0, -codes.shape[1] % BLOCK)).unflatten(1, (-1, 8))
    stored = eights.new_zeros(*eights.shape[:2], bits)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        stored[..., byte] |= eights[..., index] << shift
        if shift + bits > 8:
            stored[..., byte + 1] |= eights[..., index] >> 8 - shift
    return stored.flatten(1).view(torch.int32)


def unpack_windows(words: Tensor, bits: int, columns: int) -> Tensor:
    """int32 `[rows, columns]`: for each weight, the `WINDOW` bits that end with its own code."""
    before = FIRST_WINDOWS[bits] << 16 - WINDOW
    lead = words.new_tensor([before & 255, before >> 8]).expand(len(words), 2)
    stream = torch.cat([lead, words.contiguous().view(torch.uint8).int(), torch.zeros_like(lead)], dim=1)
    triples = stream[:, :-2] | stream[:, 1:-1] << 8 | stream[:, 2:] << 16
    starts = torch.arange(1, columns + 1, dtype=torch.int32, device=words.device) * bits + (16 - WINDOW)
    return (triples.index_select(1, starts >> 3) >> (starts & 7)) & (2**WINDOW - 1)
