"""The Triton programs for trellis weights. As in `programs.py`, one thread holds a whole block of 32 weights.

The row length is no constant here, so a model's layers share their compiled programs. `MULTIPLIER` is the width's
hash, `LEAD` stands in for the word before a row, and `DP4A` says that NVIDIA's instruction may add a word's bytes.
"""

import triton
import triton.language as tl

from dynquant_hf.format import stream
from dynquant_hf.kernels.triton.programs import INTERPRETED, load_bfloat16, load_words

# The programs are Triton's language, which has its own types and reads annotations itself.
# mypy: ignore-errors

_WINDOW = tl.constexpr(stream.WINDOW)
_WINDOWS = tl.constexpr(2**stream.WINDOW)
_OFFSET = tl.constexpr(2.0**23 + stream.MIDDLE)


@triton.jit
def _level(window, MULTIPLIER: tl.constexpr, DP4A: tl.constexpr):
    """float32, for uint32 windows. The bytes are added into the mantissa of 2**23, which saves a slow conversion."""
    hashed = window * MULTIPLIER
    if DP4A:
        total = tl.inline_asm_elementwise(
            "dp4a.u32.u32 $0, $1, 0x01010101, 0x4B000000;", "=r,r", [hashed], dtype=tl.uint32, is_pure=True, pack=1
        )
    else:
        halves = (hashed & 0x00FF00FF) + ((hashed >> 8) & 0x00FF00FF)
        total = ((halves + (halves >> 16)) & 0xFFFF) | 0x4B000000
    return total.to(tl.float32, bitcast=True) - _OFFSET


@triton.jit
def _load_stream(codes, k, rows, blocks, BITS: tl.constexpr, LEAD: tl.constexpr):
    """The word before each block of a tile, and then its own. A block past the end of the row repeats the last one."""
    count = (k + 31) // 32
    blocks = tl.minimum(blocks, count - 1)[None, :]
    index = (rows * count)[:, None] + blocks
    before = tl.load(codes + tl.maximum(index.reshape(index.numel) * BITS - 1, 0)).reshape(index.shape)
    words = (tl.where(blocks > 0, before.to(tl.uint32), LEAD),)
    own = load_words(codes, index, BITS)
    for word in tl.static_range(BITS):
        words += (own[word].to(tl.uint32),)
    return words


@triton.jit
def _window(words, J: tl.constexpr, BITS: tl.constexpr):
    START: tl.constexpr = 32 + (J + 1) * BITS - _WINDOW
    window = words[START // 32] >> (START % 32)
    if START % 32 + _WINDOW > 32:
        window |= words[START // 32 + 1] << (32 - START % 32)
    return window & (_WINDOWS - 1)


@triton.jit
def _four_windows(words, J: tl.constexpr, BITS: tl.constexpr):
    """Those of weights `J` to `J + 3` in each block, as `[rows, blocks, 4]`."""
    even = tl.join(_window(words, J, BITS), _window(words, J + 2, BITS))
    odd = tl.join(_window(words, J + 1, BITS), _window(words, J + 3, BITS))
    return tl.join(even, odd).reshape(even.shape[0], even.shape[1], 4)


@triton.jit
def _decode(
    codes, k, rows, blocks, BITS: tl.constexpr, MULTIPLIER: tl.constexpr, LEAD: tl.constexpr, DP4A: tl.constexpr
):
    """The levels of a tile, float32 `[rows, 32 * blocks]`."""
    words = _load_stream(codes, k, rows, blocks, BITS, LEAD)
    pairs = ()
    for j in tl.static_range(0, 16, 4):
        pairs += (tl.join(_four_windows(words, j, BITS), _four_windows(words, j + 16, BITS)),)
    # The last dimensions stand for 1 to 3, 16, 8 and 4 columns.
    windows = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3])).permute(0, 1, 3, 4, 5, 2)
    return _level(windows.reshape(rows.shape[0], 32 * blocks.shape[0]), MULTIPLIER, DP4A)


@triton.jit
def _butterflies(values, STRIDE: tl.constexpr):
    """Triton has no shuffle, but the sum of two values' bits, less a value's own, is its partner's."""
    pairs = values.reshape(values.numel // (2 * STRIDE), 2, STRIDE)
    own = pairs.to(tl.uint32, bitcast=True)
    partners = (tl.sum(own, 1, keep_dims=True) - own).to(tl.float32, bitcast=True)
    return (partners + pairs * tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None]).reshape(values.shape)


@triton.jit
def _hadamard(values):
    """The orthonormal transform of each row of float32 `[rows, span]`."""
    for stage in tl.static_range(8):
        if (1 << stage) < values.shape[1]:
            values = _butterflies(values, 1 << stage)
    return values * values.shape[1] ** -0.5


@triton.jit
def _overlap(run, rest, tail, INVERSE: tl.constexpr):
    """The last transform of a row, on the end of its last full `run` and the first `tail` columns of the `rest`."""
    SPAN: tl.constexpr = run.shape[1]
    place = tl.arange(0, SPAN)[None, :].broadcast_to(run.shape)
    odd = place & (place >> 1)
    odd ^= odd >> 4
    odd ^= odd >> 2
    signs = tl.where((odd ^ (odd >> 1)) & 1 == 0, 1.0, -1.0)
    values = tl.gather(tl.where(place < tail, rest, run), (place + tail) & (SPAN - 1), 1)
    values = _hadamard(values) * signs if INVERSE else _hadamard(values * signs)
    values = tl.gather(values, (place - tail) & (SPAN - 1), 1)
    return tl.where(place < tail, run, values), values


@triton.jit
def _decode_run(
    codes,
    k,
    rows,
    run,
    SPAN: tl.constexpr,
    BITS: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    LEAD: tl.constexpr,
    DP4A: tl.constexpr,
):
    """The levels `[rows, SPAN]` of one transform."""
    blocks = run * SPAN // 32 + tl.arange(0, (SPAN + 31) // 32)
    levels = _decode(codes, k, rows, blocks, BITS, MULTIPLIER, LEAD, DP4A)
    if SPAN < 32:
        levels = tl.gather(levels, (run * SPAN + tl.arange(0, SPAN))[None, :].broadcast_to(rows.shape[0], SPAN), 1)
    return levels


@triton.jit(do_not_specialize=["start", "count", "n", "experts"])
def dequantize(
    out,
    indices,
    start,
    count,
    codes,
    row_scale,
    col_scale,
    n,
    k,
    experts,
    SPAN: tl.constexpr,
    OVERLAPS: tl.constexpr,
    BITS: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    LEAD: tl.constexpr,
    DP4A: tl.constexpr,
    ROWS: tl.constexpr,
):
    """`out [count, k]`: the rows in `indices`, or else those from `start`. A program has one full run of columns."""
    runs = k // SPAN
    run = tl.program_id(0) % runs
    targets = tl.program_id(0) // runs * ROWS + tl.arange(0, ROWS)
    rows = start + targets if indices is None else tl.load(indices + targets, targets < count, other=0).to(tl.int32)
    rows = tl.minimum(tl.maximum(rows, 0), experts * n - 1)
    scale, wanted = load_bfloat16(row_scale, rows, None)[:, None], (targets < count)[:, None]
    columns = (run * SPAN + tl.arange(0, SPAN))[None, :]
    stored = ((rows // n).to(tl.int64) * k)[:, None] + columns
    out += (targets.to(tl.int64) * k)[:, None] + columns
    values = _decode_run(codes, k, rows.to(tl.int64), run, SPAN, BITS, MULTIPLIER, LEAD, DP4A)
    if OVERLAPS and run == runs - 1:
        rest = _decode_run(codes, k, rows.to(tl.int64), run + 1, SPAN, BITS, MULTIPLIER, LEAD, DP4A)
        values, rest = _overlap(values, rest, k % SPAN, True)
        inside = wanted & (columns + SPAN < k)
        tl.store(out + SPAN, rest * scale * load_bfloat16(col_scale, stored + SPAN, inside), inside)
    tl.store(out, _hadamard(values) * scale * load_bfloat16(col_scale, stored, None), wanted)


@triton.jit
def _store_rotated(out, columns, values, k, BY_FOURS: tl.constexpr):
    places = columns % 32 // 4 * ((k + 31) // 32 * 4) + columns // 32 * 4 + columns % 4 if BY_FOURS else columns
    tl.store(out + places, values, columns < k)


@triton.jit(do_not_specialize=["slots", "k", "experts"])
def rotate(
    out, x, routes, slots, col_scale, k, experts, SPAN: tl.constexpr, OVERLAPS: tl.constexpr, BY_FOURS: tl.constexpr
):
    """`(x * col_scale) @ R` into `out [count, 32 * blocks]`. With `routes [count]`, a row of x gives `slots` of those.

    `BY_FOURS` stores a row as `[8, blocks, 4]`, so that the threads of `matvec` read neighbouring addresses.
    """
    runs = k // SPAN
    vector, run = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs
    x += vector // slots * k
    out += vector * ((k + 31) // 32 * 32)
    if routes is not None:
        col_scale += 2 * tl.minimum(tl.maximum(tl.load(routes + vector), 0), experts - 1) * k
    columns = (run * SPAN + tl.arange(0, SPAN))[None, :]
    values = _hadamard(tl.load(x + columns).to(tl.float32) * load_bfloat16(col_scale, columns, None))
    if OVERLAPS and run == runs - 1:
        later = tl.minimum(columns + SPAN, k - 1)
        rest = tl.load(x + later).to(tl.float32) * load_bfloat16(col_scale, later, None)
        values, rest = _overlap(values, rest, k % SPAN, False)
        _store_rotated(out, columns + SPAN, rest, k, BY_FOURS)
    _store_rotated(out, columns, values, k, BY_FOURS)


@triton.jit(do_not_specialize=["count", "n", "k", "experts"])
def matvec(
    out,
    rotated,
    bias,
    routes,
    count,
    codes,
    row_scale,
    n,
    k,
    experts,
    BITS: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    LEAD: tl.constexpr,
    DP4A: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """`out [count, n]`, one vector at a time, from float32 inputs that are stored by fours and end in zeros."""
    vector = (tl.program_id(0) % count).to(tl.int64)
    outputs = tl.program_id(0) // count * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(outputs, n - 1).to(tl.int64)
    if routes is not None:
        route = tl.load(routes + vector)
        expert = tl.minimum(tl.maximum(route, 0), experts - 1)
        rows += expert * n
    length = (k + 31) // 32
    rotated += vector * length * 32
    total = tl.zeros((ROWS, BLOCKS), tl.float32)
    for first in range(0, length, BLOCKS):
        blocks = first + tl.arange(0, BLOCKS)
        words = _load_stream(codes, k, rows, blocks, BITS, LEAD)
        products = tl.zeros((ROWS, BLOCKS, 4), tl.float32)
        for four in tl.static_range(8):
            places = (4 * (four * length + blocks))[None, :, None] + tl.arange(0, 4)
            inputs = tl.load(rotated + places, (blocks < length)[None, :, None], other=0)
            products += _level(_four_windows(words, 4 * four, BITS), MULTIPLIER, DP4A) * inputs
        total += tl.sum(products, 2)
    result = tl.sum(total, 1) * load_bfloat16(row_scale, rows, None)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if routes is not None:
        result = tl.where(route == expert, result, 0)
    tl.store(out + vector * n + outputs, result, outputs < n)


@triton.jit(do_not_specialize=["count", "n", "k"])
def matmul(
    out,
    rotated,
    bias,
    count,
    codes,
    row_scale,
    n,
    k,
    BITS: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    LEAD: tl.constexpr,
    DP4A: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """`out [count, n]` for at most `TOKENS` inputs that end in zeros, on the matrix units."""
    tokens = tl.arange(0, TOKENS)
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(outputs, n - 1).to(tl.int64)
    length = (k + 31) // 32
    dtype: tl.constexpr = tl.float32 if INTERPRETED else rotated.dtype.element_ty
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for first in range(0, length, BLOCKS):
        levels = _decode(codes, k, rows, first + tl.arange(0, BLOCKS), BITS, MULTIPLIER, LEAD, DP4A)
        columns = (32 * first + tl.arange(0, 32 * BLOCKS))[None, :]
        inside = (tokens < count)[:, None] & (columns < 32 * length)
        inputs = tl.load(rotated + (tokens * (32 * length))[:, None] + columns, inside, other=0)
        total = tl.dot(levels.to(dtype), inputs.to(dtype).T, total)
    total *= load_bfloat16(row_scale, rows, None)[:, None]
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[:, None]
    mask = (outputs < n)[:, None] & (tokens < count)[None, :]
    tl.store(out + (tokens.to(tl.int64) * n)[None, :] + outputs[:, None], total, mask)


@triton.jit(do_not_specialize=["first", "columns", "keep"])
def search(out, choices, aim, previous, first, columns, keep, BITS: tl.constexpr, MULTIPLIER: tl.constexpr):
    """kernels/viterbi.py for one row, counted from `first`. `choices` is room for uint8 `[rows, columns, states]`."""
    BRANCHES: tl.constexpr = 1 << BITS
    STATES: tl.constexpr = _WINDOWS // BRANCHES
    row = (first + tl.program_id(0)).to(tl.int64)
    choices += tl.program_id(0).to(tl.int64) * columns * STATES
    # With the branches first, a thread holds all those into a state, and compares them in its own registers.
    states, branches = tl.arange(0, STATES), tl.arange(0, BRANCHES)[:, None]
    windows = (states[None, :] << BITS) | branches
    levels = _level(windows.to(tl.uint32), MULTIPLIER, False)
    costs = tl.where(states == (tl.load(previous + row) >> BITS) & (STATES - 1), 0.0, 1e30)
    for column in range(columns):
        errors = levels - tl.load(aim + row * columns + column)
        before = costs.reshape(STATES // BRANCHES, BRANCHES).T[:, None, :]
        before = before.broadcast_to(BRANCHES, BRANCHES, STATES // BRANCHES).reshape(BRANCHES, STATES)
        # Costs order as their bits do, so the lowest bits can carry the branch through the minimum.
        best = tl.min(((before + errors * errors).to(tl.int32, bitcast=True) & -BRANCHES) | branches, 0)
        tl.store(choices + column * STATES + states, (best & (BRANCHES - 1)).to(tl.uint8))
        costs = (best & -BRANCHES).to(tl.float32, bitcast=True)
    state = tl.argmin(costs, 0)
    tl.debug_barrier()  # the way back reads what other threads stored
    for back in range(columns):
        last = columns - 1 - back
        window = (state << BITS) | tl.load(choices + last * STATES + state).to(tl.int32)
        tl.store(out + row * keep + last, window, last < keep)
        state = window & (STATES - 1)
