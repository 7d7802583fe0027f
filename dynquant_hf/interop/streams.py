"""The packing that other formats share: value i of a row starts at bit `i * bits`, lowest bit first."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def stream_words(count: int, bits: int, word_bits: int = 32) -> int:
    return -(-count * bits // word_bits)


def unpack_stream(words: Tensor, bits: int, count: int) -> Tensor:
    """Integer words `[rows, n]` of any size to uint8 `[rows, count]`."""
    runs = -(-count // 8)  # eight values fill a whole number of bytes
    stored = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    stored = pad(stored, (0, runs * bits - stored.shape[1])).unflatten(1, (runs, bits))
    values = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        value = stored[..., byte] >> shift
        if shift + bits > 8:
            value |= stored[..., byte + 1] << (8 - shift)
        values.append(value & (2**bits - 1))
    return torch.stack(values, dim=2).flatten(1)[:, :count]


def pack_stream(values: Tensor, bits: int) -> Tensor:
    """uint8 `[rows, count]`, each below `2**bits`, to int32 words."""
    rows, count = values.shape
    runs = pad(values, (0, -count % 32)).unflatten(1, (-1, 8))
    stored = values.new_zeros(rows, runs.shape[1], bits)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        stored[..., byte] |= runs[..., index] << shift
        if shift + bits > 8:
            stored[..., byte + 1] |= runs[..., index] >> (8 - shift)
    return stored.flatten(1).view(torch.int32)[:, : stream_words(count, bits)].contiguous()
