"""Which CUDA kernel takes a product, and in what launch shape. The numbers were measured on an H100."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

DECODE_ROWS = 16  # the most that the decode kernel takes
GROUPED_PAIRS = 64  # in a tile of the grouped kernel
_STEP = 128  # columns that the fused kernels take at a time
# What memory delivers while one kernel ends and the next starts.
_PREFETCH_BYTES = 6 * 2**20


@dataclass(frozen=True, eq=False)
class Gpu:
    index: int
    #: Of the code that runs, which is older than the device when it comes from PTX.
    architecture: int
    multiprocessors: int

    @property
    def tiled_rows(self) -> int:
        """The most rows for the tiled kernel. Above, dequantizing and torch's product are faster."""
        if self.architecture < 80:
            return 0
        return 512 if self.architecture == 90 else 128


class DecodeShape(NamedTuple):
    tiles: int  # of 16 outputs, in a block
    splits: int  # warps that share a tile
    prefetch: int  # bytes of each row


class TiledShape(NamedTuple):
    tokens: int  # in a tile
    warpgroups: int  # of 64 outputs, in a block
    splits: int  # blocks that share an output
    prefetch: int  # bytes of each row, for each split


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@lru_cache(maxsize=4096)
def decode_shape(gpu: Gpu, n: int, k: int, m: int, pairs: int = 0) -> DecodeShape:
    """One block on each multiprocessor where that is enough, so that x is staged as seldom as can be."""
    tiles = min(8, ceil_div(ceil_div(n, 16) * max(1, pairs), gpu.multiprocessors))
    splits = min(16 // tiles, ceil_div(k, _STEP))
    return DecodeShape(tiles, splits, 0 if pairs else _PREFETCH_BYTES // n)


@lru_cache(maxsize=4096)
def tiled_shape(gpu: Gpu, n: int, k: int, m: int) -> TiledShape:
    tokens = 32 if m <= 32 else 64 if m <= 64 or gpu.architecture != 90 else 128
    warpgroups = 4 if n >= 2048 and gpu.architecture == 90 else 2
    blocks = ceil_div(n, 64 * warpgroups) * ceil_div(m, tokens)
    splits = max(1, min(gpu.multiprocessors // blocks, k // (2 * _STEP)))
    return TiledShape(tokens, warpgroups, splits, _PREFETCH_BYTES // (n * splits))


def decodes_pairs(pairs: int, experts: int) -> bool:
    """Whether so few pairs share an expert that each may as well read its own weights."""
    return pairs <= max(DECODE_ROWS, experts)


def routed_shape(gpu: Gpu, pairs: int, experts: int) -> TiledShape:
    share = pairs / experts
    tokens = 32 if share <= 24 else 64 if share <= 48 or gpu.architecture != 90 else 128
    return TiledShape(tokens, 4 if gpu.architecture == 90 else 2, 1, 0)
