"""Which CUDA kernel takes a product, and in what launch shape. The numbers were measured on an H100."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

DECODE_ROWS = 16  # the most that the decode kernel takes
GROUPED_PAIRS = 64  # in a tile of the grouped kernel
_STEP = 128  # columns that the fused kernels take at a time
_WARPS = 16  # the most in a block of the decode kernels
_TRELLIS_ROWS = 8  # in a block of the trellis decode kernel
_SPAN, _SPAN_BYTES, _SUMS_BYTES = 256, 528, 4 * _WARPS * 17 * 4  # csrc/cuda/trellis
_WARPGROUP_BYTES = 3 * 64 * 160  # of shared memory, for three steps of 8-bit weights in csrc/cuda/tiled.cuh
# What each kernel asks of memory while the one before it ends. More only delays the loads that it waits for.
_DECODE_PREFETCH, _TILED_PREFETCH = 3 * 2**20, 2**20


@dataclass(frozen=True, eq=False)
class Gpu:
    index: int
    #: Of the code that runs, which is older than the device when it comes from PTX.
    architecture: int
    multiprocessors: int
    #: The most shared memory that a block can have. Every supported GPU has this much.
    shared_limit: int = 2**16

    @cached_property
    def tile_tokens(self) -> int:
        """The most tokens in a tile of the tiled kernel; 0 if that cannot run.

        The launch drops warpgroups until a block fits, so one must fit at 8 bits. Only Hopper repays 128 tokens, and
        its code also runs as PTX on newer GPUs that have less than half of its shared memory.
        """
        if self.architecture < 80:
            return 0
        slots, sizes = (4, (128, 64, 32)) if self.architecture == 90 else (3, (64, 32))
        return next((size for size in sizes if slots * size * 2 * _STEP + _WARPGROUP_BYTES <= self.shared_limit), 0)

    @cached_property
    def tiled_rows(self) -> int:
        """The most rows for the tiled kernel. Above, dequantizing and torch's product are faster."""
        return 768 if self.tile_tokens == 128 else 2 * self.tile_tokens


class DecodeShape(NamedTuple):
    tiles: int  # of 16 outputs, in a block
    splits: int  # warps that share a tile
    prefetch: int  # bytes for each row


class FusedShape(NamedTuple):
    tiles: int  # of 16 outputs, in a team
    splits: int  # warps that share a tile


class TiledShape(NamedTuple):
    tokens: int  # in a tile
    warpgroups: int  # of 64 outputs, in a block
    splits: int  # blocks that share an output
    prefetch: int  # bytes of each row, for each split


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@lru_cache(maxsize=4096)
def decode_shape(gpu: Gpu, n: int, k: int, pairs: int = 0) -> DecodeShape:
    """One block on each multiprocessor where that is enough, so that x is staged as seldom as can be."""
    total, steps = ceil_div(n, 16) * max(1, pairs), ceil_div(k, _STEP)
    tiles = min(8, ceil_div(total, gpu.multiprocessors))
    filling = max(ceil_div(16 * gpu.multiprocessors, total), steps // 16)
    splits = min(16 // tiles, ceil_div(steps, 2), filling)
    return DecodeShape(tiles, splits, 0 if pairs else _DECODE_PREFETCH // n)


def decode_rows(gpu: Gpu, n: int, k: int) -> int:
    """The most rows for the decode kernel. Each of its blocks reads all of x, which long rows do not repay."""
    return DECODE_ROWS if k < n or not gpu.tiled_rows else max(8, min(DECODE_ROWS, 3 * 2**14 // k))


@lru_cache(maxsize=4096)
def tiled_shape(gpu: Gpu, n: int, k: int, m: int) -> TiledShape:
    """Splitting K fills the GPU but adds partial sums, so the less work there is, the fewer warps share it."""
    tokens = min(gpu.tile_tokens, 32 if m <= 32 else 64 if m <= 64 else 128)
    steps, tiles = ceil_div(k, _STEP), ceil_div(m, tokens)
    work = ceil_div(n, 64) * tiles * steps / gpu.multiprocessors
    warpgroups = 1 if work < 10 else 4 if work > 80 and tokens == 128 else 2
    room = gpu.multiprocessors * (2 if work > 30 and tokens < 128 else 1)
    splits = max(1, min(room // (ceil_div(n, 64 * warpgroups) * tiles), steps // 4))
    return TiledShape(tokens, warpgroups, splits, _TILED_PREFETCH // (n * splits))


@lru_cache(maxsize=4096)
def team_shape(gpu: Gpu, sizes: tuple[int, ...], k: int, teams: int, pairs: int) -> FusedShape:
    """A block fills a multiprocessor, so the time is the number of waves times a block's work and fixed cost."""

    def cost(tiles: int) -> float:
        waves = ceil_div(pairs * sum(ceil_div(n, 16 * tiles) for n in sizes), gpu.multiprocessors)
        return waves * (teams * tiles * k + 8192)

    tiles = min(range(1, _WARPS // teams + 1), key=cost)
    return FusedShape(tiles, min(_WARPS // (teams * tiles), ceil_div(k, 256)))


@lru_cache(maxsize=4096)
def trellis_shape(gpu: Gpu, sizes: tuple[int, ...], k: int, m: int, teams: int = 1, pairs: int = 0) -> DecodeShape:
    """For matrices of so many outputs; with two `teams`, for a gate's first half."""
    shape = team_shape(gpu, sizes, k, teams, pairs or ceil_div(m, _TRELLIS_ROWS))
    return DecodeShape(*shape, 0 if pairs else _DECODE_PREFETCH // (teams * sum(sizes)))


def trellis_rows(gpu: Gpu) -> int:
    """The most rows for the trellis decode kernel, which reads the weights again for every eight."""
    return _TRELLIS_ROWS if gpu.tiled_rows else 4 * _TRELLIS_ROWS


def rounded_bytes(k: int, rows: int) -> int:
    return rows * ceil_div(k, _SPAN) * _SPAN_BYTES


def stages_trellis(gpu: Gpu, k: int, m: int, inputs: int = 1) -> bool:
    """Whether each block of the trellis product rounds x for itself, once for each of its `inputs` column scales."""
    return (m == 1 or (m == 2 and k <= 8192)) and _SUMS_BYTES + rounded_bytes(k, m * inputs) <= gpu.shared_limit


def decodes_pairs(pairs: int, experts: int) -> bool:
    """Whether so few pairs share an expert that each may as well read its own weights."""
    return pairs <= max(DECODE_ROWS, experts)


def routed_shape(gpu: Gpu, pairs: int, experts: int) -> TiledShape:
    share = pairs / experts
    tokens = min(gpu.tile_tokens, 32 if share <= 20 else 64 if share < 64 else 128)
    return TiledShape(tokens, 4 if tokens == 128 else 2, 1, 0)
