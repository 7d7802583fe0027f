"""Integer codes to 32-bit words and back.

Within a block, column `16h + 8u + 2t + e` is byte `2e + u` of quad `2t + h`. That is the order in which
a tensor core takes its operands, and it keeps every field inside one byte for the CPU.
"""

import torch
from torch import Tensor

from dynquant_hf.format.layout import BLOCK

# Widths of the bit planes that make up a code, least significant first.
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[rows, K]`, each below `2**bits`, to int32 `[rows, ceil(K / 32) * bits]`."""
    rows, columns = codes.shape
    blocks = -(-columns // BLOCK)
    padded = torch.nn.functional.pad(codes, (0, blocks * BLOCK - columns))
    quads = padded.reshape(rows * blocks, 2, 2, 4, 2).permute(0, 3, 1, 4, 2).reshape(rows * blocks, 8, 4)
    planes = []
    for width in PLANES[bits]:
        fields = (quads & (2**width - 1)).view(rows * blocks, width, 8 // width, 4)
        plane = fields[:, :, 0]
        for field in range(1, 8 // width):
            plane = plane | (fields[:, :, field] << (field * width))
        planes.append(plane)
        quads = quads >> (width % 8)
    return torch.cat(planes, dim=1).view(rows, blocks * bits * 4).view(torch.int32)


def unpack_codes(words: Tensor, bits: int, columns: int) -> Tensor:
    """The inverse of `pack_codes`."""
    rows, blocks = words.shape[0], words.shape[1] // bits
    stored = words.contiguous().view(torch.uint8).view(rows * blocks, bits, 4)
    quads = stored.new_zeros(rows * blocks, 8, 4)
    done = 0
    for width in PLANES[bits]:
        plane = stored[:, done : done + width]
        fields = [(plane >> shift) & (2**width - 1) for shift in range(0, 8, width)]
        quads |= torch.stack(fields, dim=2).view_as(quads) << done
        done += width
    ordered = quads.view(rows * blocks, 4, 2, 2, 2).permute(0, 2, 4, 1, 3)
    return ordered.reshape(rows, blocks * BLOCK)[:, :columns]
