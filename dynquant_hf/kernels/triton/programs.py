"""The Triton programs for affine weights. This file is imported only once Triton is known to be there.

Tiles are `[rows, blocks, ...]`, built so that one thread holds a whole block of 32 codes: `tl.split` and `tl.join`
move values between a thread's own registers and cost nothing. docs/format.md gives the names h, u, t and e.
"""

import triton
import triton.language as tl

# The programs are Triton's language, which has its own types and reads annotations itself.
# mypy: ignore-errors

#: Triton's interpreter holds bfloat16 as integers and cannot multiply it.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load_words(codes, index, BITS: tl.constexpr):
    """The words of the blocks `index [rows, blocks]`, as a tuple, in the widest loads that alignment allows."""
    WIDTH: tl.constexpr = 4 if BITS % 4 == 0 else 2 if BITS % 2 == 0 else 1
    # Loading through a flat index gives neighbouring blocks to neighbouring threads.
    first = codes + index.reshape(index.numel) * BITS
    words = ()
    for start in tl.static_range(0, BITS, WIDTH):
        if WIDTH == 1:
            words += (tl.load(first + start).reshape(index.shape),)
        else:
            vector = tl.load(first[:, None] + start + tl.arange(0, WIDTH))
            if WIDTH == 2:
                a, b = tl.split(vector.reshape(index.shape[0], index.shape[1], 2))
                words += (a, b)
            else:
                even, odd = tl.split(vector.reshape(index.shape[0], index.shape[1], 2, 2))
                a, c = tl.split(even)
                b, d = tl.split(odd)
                words += (a, b, c, d)
    return words


@triton.jit
def _quad(words, Q: tl.constexpr, BITS: tl.constexpr):
    """Quad `Q` of each block, with a code in the low `BITS` bits of each byte. The bits above them are not cleared."""
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    HIGH: tl.constexpr = BITS - LOW
    quad = words[Q * LOW // 8] >> (Q * LOW % 8)
    if HIGH > 0:
        upper = words[LOW + Q * HIGH // 8] >> (Q * HIGH % 8) << LOW
        KEEP: tl.constexpr = ((1 << LOW) - 1) * 0x01010101
        quad = (quad & KEEP) | (upper & ~KEEP)
    return quad


@triton.jit
def _quads(words, H: tl.constexpr, BITS: tl.constexpr):
    """The four quads of half `H`, as `[rows, blocks, t]`."""
    even = tl.join(_quad(words, H, BITS), _quad(words, 4 + H, BITS))
    odd = tl.join(_quad(words, 2 + H, BITS), _quad(words, 6 + H, BITS))
    return tl.join(even, odd).reshape(even.shape[0], even.shape[1], 4)


@triton.jit
def _fraction(quads, BYTE: tl.constexpr, one, BITS: tl.constexpr):
    """`1 + code / 2**BITS`, made by writing the code into a mantissa: conversions run at a quarter of the speed.

    `one` is the bits of 1.0. As an argument, it lets the mask and the merge be one instruction.
    """
    code = (quads >> (8 * BYTE)) & ((1 << BITS) - 1)
    return ((code << (23 - BITS)) | one).to(tl.float32, bitcast=True)


@triton.jit
def _load_blocks(codes, groups, K: tl.constexpr, group_shift, rows, blocks, BITS: tl.constexpr, WIDE: tl.constexpr):
    """The words, `step` and `zero` of a tile. Before row and column scales, a weight is `(fraction - zero) * step`.

    A block past the end of the row repeats the last one.
    """
    count = (K + 31) // 32
    blocks = tl.minimum(blocks, count - 1)
    words = load_words(codes, (rows * count)[:, None] + blocks[None, :], BITS)
    group = (rows * (((count - 1) >> group_shift) + 1))[:, None] + (blocks >> group_shift)[None, :]
    if WIDE:
        pair = tl.load(groups.to(tl.pointer_type(tl.int32)) + group.reshape(group.numel)).reshape(group.shape)
        step = pair.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << BITS)
        zero = (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (1 / (1 << BITS)) + 1.5
    else:
        pair = (
            tl.load(groups.to(tl.pointer_type(tl.int16)) + group.reshape(group.numel)).reshape(group.shape).to(tl.int32)
        )
        step = (((pair & 255) << 18) + ((127 - 8 + BITS) << 23)).to(tl.float32, bitcast=True)
        zero = (pair >> 8).to(tl.float32) * (1 / 256) + 1.5
    return words, step, zero


@triton.jit
def load_bfloat16(stored, index, mask):
    return tl.load(stored.to(tl.pointer_type(tl.bfloat16)) + index, mask).to(tl.float32)


@triton.jit
def _decode(codes, groups, K: tl.constexpr, group_shift, one, rows, blocks, BITS: tl.constexpr, WIDE: tl.constexpr):
    """float32 `[rows, 32 * blocks]` in stored order, before row and column scales."""
    words, step, zero = _load_blocks(codes, groups, K, group_shift, rows, blocks, BITS, WIDE)
    quads = tl.join(_quads(words, 0, BITS), _quads(words, 1, BITS))
    first = tl.join(_fraction(quads, 0, one, BITS), _fraction(quads, 1, one, BITS))
    second = tl.join(_fraction(quads, 2, one, BITS), _fraction(quads, 3, one, BITS))
    # From [rows, blocks, t, h, u, e] to [rows, blocks, h, u, t, e].
    fractions = tl.join(first, second).permute(0, 1, 3, 4, 2, 5).reshape(rows.shape[0], blocks.shape[0], 32)
    return ((fractions - zero[:, :, None]) * step[:, :, None]).reshape(rows.shape[0], 32 * blocks.shape[0])


@triton.jit(do_not_specialize=["start", "count", "n", "experts", "group_shift"])
def dequantize(
    out,
    indices,
    start,
    count,
    codes,
    groups,
    row_scale,
    col_scale,
    perm,
    n,
    K: tl.constexpr,
    experts,
    group_shift,
    one,
    BITS: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """`out [count, K]`: the rows in `indices`, or else those from `start`."""
    across = tl.cdiv(K, 32 * BLOCKS)
    targets = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(0) % across * BLOCKS
    rows = start + targets if indices is None else tl.load(indices + targets, targets < count, other=0).to(tl.int32)
    rows = tl.minimum(tl.maximum(rows, 0), experts * n - 1)
    values = _decode(codes, groups, K, group_shift, one, rows.to(tl.int64), first + tl.arange(0, BLOCKS), BITS, WIDE)
    values *= load_bfloat16(row_scale, rows, None)[:, None]
    columns = (32 * first + tl.arange(0, 32 * BLOCKS))[None, :]
    stored = ((rows // n).to(tl.int64) * K)[:, None] + columns
    mask = (targets < count)[:, None] & (columns < K)
    if col_scale is not None:
        values *= load_bfloat16(col_scale, stored, mask)
    if perm is not None:
        columns = tl.load(perm + stored, mask)
    tl.store(out + (targets.to(tl.int64) * K)[:, None] + columns, values, mask)


@triton.jit
def _load_inputs(x, col_scale, perm, columns, K: tl.constexpr, mask):
    """float32: the inputs that meet the stored `columns`, times their scales, and zero past the last."""
    inside = columns < K
    sources = columns if perm is None else tl.load(perm + columns, inside, other=0)
    values = tl.load(x + sources, inside & mask, other=0).to(tl.float32)
    if col_scale is not None:
        values *= tl.load(col_scale.to(tl.pointer_type(tl.bfloat16)) + columns, inside, other=0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["count", "slots", "n", "experts", "group_shift"])
def matvec(
    out,
    x,
    bias,
    routes,
    count,
    slots,
    codes,
    groups,
    row_scale,
    col_scale,
    perm,
    n,
    K: tl.constexpr,
    experts,
    group_shift,
    one,
    BITS: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """`out [count, n]`, one vector at a time. With `routes [count]`, each row of x goes to `slots` experts.

    A weight costs a shift, a mask and a multiply-add: `step` and `zero` are applied to each block's sum.
    """
    vector = tl.program_id(0) % count
    outputs = tl.program_id(0) // count * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(outputs, n - 1).to(tl.int64)
    if routes is None:
        x += vector * K
    else:
        x += (vector // slots).to(tl.int64) * K
        route = tl.load(routes + vector)
        expert = tl.minimum(tl.maximum(route, 0), experts - 1)
        rows += expert * n
        if col_scale is not None:
            col_scale += 2 * expert * K
        if perm is not None:
            perm += expert * K
    scale = load_bfloat16(row_scale, rows, None)
    total = tl.zeros((ROWS, BLOCKS), tl.float32)
    for first in range(0, (K + 31) // 32, BLOCKS):
        blocks = first + tl.arange(0, BLOCKS)
        words, step, zero = _load_blocks(codes, groups, K, group_shift, rows, blocks, BITS, WIDE)
        products = tl.zeros((ROWS, BLOCKS, 4), tl.float32)
        sums = tl.zeros((1, BLOCKS, 4), tl.float32)
        for h in tl.static_range(2):
            quads = _quads(words, h, BITS)
            for u in tl.static_range(2):
                columns = (32 * blocks)[None, :, None] + (16 * h + 8 * u + tl.arange(0, 8))
                even, odd = tl.split(_load_inputs(x, col_scale, perm, columns, K, True).reshape(1, BLOCKS, 4, 2))
                products += _fraction(quads, u, one, BITS) * even
                products += _fraction(quads, 2 + u, one, BITS) * odd
                sums += even + odd
        total += (tl.sum(products, 2) - zero * tl.sum(sums, 2)) * step
    result = tl.sum(total, 1) * scale
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if routes is not None:
        result = tl.where(route == expert, result, 0)
    tl.store(out + vector.to(tl.int64) * n + outputs, result, outputs < n)


@triton.jit(do_not_specialize=["count", "n", "experts", "group_shift"])
def matmul(
    out,
    x,
    bias,
    count,
    codes,
    groups,
    row_scale,
    col_scale,
    perm,
    n,
    K: tl.constexpr,
    experts,
    group_shift,
    one,
    BITS: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """`out [count, n]` for 16-bit x, on the matrix units. Weights are the left operand, so few tokens waste little."""
    across = tl.cdiv(count, TOKENS)
    tokens = tl.program_id(0) % across * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(outputs, n - 1).to(tl.int64)
    dtype: tl.constexpr = tl.float32 if INTERPRETED else x.dtype.element_ty
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for first in range(0, (K + 31) // 32, BLOCKS):
        values = _decode(codes, groups, K, group_shift, one, rows, first + tl.arange(0, BLOCKS), BITS, WIDE)
        columns = (32 * first + tl.arange(0, 32 * BLOCKS))[None, :]
        inputs = _load_inputs(x + (tokens * K)[:, None], col_scale, perm, columns, K, (tokens < count)[:, None])
        total = tl.dot(values.to(dtype), inputs.to(dtype).T, total)
    total *= load_bfloat16(row_scale, rows, None)[:, None]
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[:, None]
    mask = (outputs < n)[:, None] & (tokens < count)[None, :]
    tl.store(out + (tokens.to(tl.int64) * n)[None, :] + outputs[:, None], total, mask)
