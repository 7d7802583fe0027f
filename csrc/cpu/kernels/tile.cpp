// Multiplies a tile of packed rows by rounded activations, with one row in each lane.
//
// Words are transposed as they load. After that every width unpacks by shifts and masks alone, a group's
// scale is a plain vector, and no sum crosses lanes.
#include "grid.h"
#include "matmul.h"
#include "prefetch.h"
#include "trellis.h"
#include "trellis/product.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

constexpr size_t kAhead = 7 * kCacheLine, kLongRow = 12 * kCacheLine;
// Blocks loaded at a time, as measured. With more, first the multipliers and then the memory stand idle.
constexpr int kStep = kLanes == 8 ? 8 : 4;
static_assert(kMarkedBlocks % kStep == 0);
// A square of words has this many compact groups, or half as many wide ones.
constexpr int kHeldGroups = 2 * kLanes;

// A weight is `(code + offset) * scale`, before its row scale.
struct Affine {
  F scale, offset;
};

// `unpack_quad` of format.h, on vectors.
template <int kBits>
DYNQUANT_OP U unpack(const U* words, int quad) {
  constexpr int kLow = low_plane(kBits), kHigh = high_plane(kBits);
  U codes = words[quad / (8 / kLow)] >> kLow * (quad % (8 / kLow)) & 0x01010101u * ((1u << kLow) - 1);
  if constexpr (kHigh > 0) {
    const U word = words[kLow + quad / (8 / kHigh)];
    const int shift = kHigh * (quad % (8 / kHigh)) - kLow;
    codes |= (shift < 0 ? word << -shift : word >> shift) & 0x01010101u * (((1u << kHigh) - 1) << kLow);
  }
  return kBits == 8 && kSignedCodes ? codes ^ 0x80808080 : codes;
}

template <int kBits, int kVectors>
DYNQUANT_OP void unpack_block(const U (&words)[kVectors][kLanes * kBits], unsigned block,
                              U (&quads)[kVectors][8]) {
  DYNQUANT_UNROLL for (int v = 0; v < kVectors; ++v) {
    DYNQUANT_UNROLL for (int quad = 0; quad < 8; ++quad) {
      quads[v][quad] = unpack<kBits>(words[v] + block % kLanes * kBits, quad);
    }
  }
}

// Decodes a square of groups from `first` into `out`, `stride` apart, and returns how many it had.
__attribute__((noinline)) int decode_groups(const Weight& w, int64_t row, int first, Affine* out,
                                            int stride) {
  const size_t size = w.wide ? 4 : 2, row_bytes = w.groups_per_row * size;
  const Rows groups = {reinterpret_cast<const char*>(w.groups), row_bytes, row_bytes * w.experts * w.n};
  const int count = lesser(sizeof(U) / size, w.groups_per_row - first), bits = w.bits;
  const float zero_code = bits == 8 && kSignedCodes ? 0 : 1 << (bits - 1);
  const auto keep = [&](int group, const Grid& grid) {
    out[group * stride] = {grid.scale, -zero_code - grid.centre};
  };
  U words[kLanes];
  groups.load_square(row * row_bytes + first * size, words);
  if (w.wide) {
    for (int group = 0; group < count; ++group) keep(group, decode_wide(words[group]));
  } else {
    for (int group = 0; group < count; group += 2) {
      keep(group, decode_compact(words[group / 2], bits));
      keep(group + 1, decode_compact(words[group / 2] >> 16, bits));
    }
  }
  return count;
}

template <int kBits, int kTokens, int kVectors>
DYNQUANT_OP void accumulate(const U (&quads)[kVectors][8], const Affine* group, const RoundedBlock* x,
                            F* sums) {
  I dots[kTokens][kVectors];
  dot_block<kBits>(quads, x, dots);
  DYNQUANT_UNROLL for (int t = 0; t < kTokens; ++t) {
    const F scale = splat(x[t].scale), sum = splat(x[t].sum);
    DYNQUANT_UNROLL for (int v = 0; v < kVectors; ++v, ++sums) {
      *sums = fma(fma(to_float(dots[t][v]), scale, group[v].offset * sum), group[v].scale, *sums);
    }
  }
}

// Adds the remainders of the blocks from `first` to `last`, whose words and groups are still held. It unpacks
// them again, since any part of this rare case in the main loop would slow that down.
template <int kBits, int kVectors>
__attribute__((noinline)) void add_remainders(const Batch& batch, unsigned first, unsigned last,
                                              int group_shift, const U (&words)[kVectors][kLanes * kBits],
                                              const Affine (&groups)[kHeldGroups][kVectors], F* sums) {
  for (unsigned block = first; block < last; ++block) {
    for (int part = 0; part * kRoundingTokens < batch.tokens; ++part) {
      unsigned marked = batch.marks[block / kMarkedBlocks].tokens[part][block % kMarkedBlocks];
      if (!marked) continue;
      U quads[kVectors][8];
      unpack_block<kBits>(words, block, quads);
      for (; marked; marked &= marked - 1) {
        const int t = part * kRoundingTokens + __builtin_ctz(marked);
        const RoundedBlock* const x = batch.remainders + size_t(block) * batch.tokens + t;
        accumulate<kBits, 1>(quads, groups[(block >> group_shift) % kHeldGroups], x, sums + t * kVectors);
      }
    }
  }
}

// Processors do not foresee reads that go down a tile's columns, so usually the next tile is prefetched as
// one run. Where memory is the limit, it pays to stay `kAhead` bytes ahead in each row, so that lines are
// still near when used.
DYNQUANT_OP bool prefetches_along_rows(int tokens, size_t stride) {
  return sizeof(U) == kCacheLine && tokens == 1 && stride >= kLongRow;
}

// What no earlier tile has prefetched.
void prefetch_first_tile(const Weight& w, int tokens, int64_t row, int rows) {
  const size_t stride = size_t(w.blocks) * w.bits * 4, group_stride = w.groups_per_row * (w.wide ? 4 : 2);
  const uintptr_t codes = uintptr_t(w.codes) + row * stride;
  if (trellis::is_trellis(w)) return prefetch_run(codes, rows * stride);
  prefetch_run(uintptr_t(w.groups) + row * group_stride, rows * group_stride);
  if (!prefetches_along_rows(tokens, stride)) return prefetch_run(codes, rows * stride);
  for (size_t offset = 0; offset < kAhead; offset += kCacheLine) prefetch(codes + offset, stride, rows);
}

// Sums the tile at `row` of the bank into `sums`, [tokens, vectors], and prefetches the next, which its
// caller often asks for even after the end of a range. `kSingle` is for a batch of one token.
template <int kBits, bool kSingle>
void multiply_tile(const Weight& w, const Batch& batch, int64_t row, F* __restrict sums) {
  constexpr int kVectors = kSingle ? 1 : kBatchVectors, kRows = kVectors * kLanes;
  constexpr unsigned kHeldWords = kLanes * kBits, kBlockBytes = kRows * kBits * 4;
  const int blocks = w.blocks, tokens = kSingle ? 1 : batch.tokens, group_shift = w.group_shift;
  const size_t stride = size_t(blocks) * kBits * 4, group_bytes = w.wide ? 4 : 2;
  const Rows codes = {reinterpret_cast<const char*>(w.codes), stride, stride * w.experts * w.n};
  const int64_t next = row + kRows;
  const bool along_rows = kSingle && prefetches_along_rows(1, stride);
  const uintptr_t these_codes = uintptr_t(w.codes) + row * stride,
                  next_codes = uintptr_t(w.codes) + next * stride;
  uintptr_t next_groups = uintptr_t(w.groups) + next * w.groups_per_row * group_bytes;
  const size_t step_group_bytes = kStep * kRows * group_bytes >> group_shift;

  U words[kVectors][kHeldWords];
  Affine groups[kHeldGroups][kVectors];
  F single[kVectors] = {};
  if constexpr (!kSingle) memset(sums, 0, tokens * sizeof single);
  const RoundedBlock* x = batch.x;
  for (int first = 0, loaded = 0, decoded = 0; first < blocks; first += kStep) {
    const int last = lesser(blocks, first + kStep);
    for (; loaded < last * kBits; loaded += kLanes) {
      const size_t offset = size_t(loaded) * 4, ahead = offset + kAhead;
      if (along_rows)
        prefetch(ahead < stride ? these_codes + ahead : next_codes + ahead - stride, stride, kRows);
      for (int v = 0; v < kVectors; ++v) {
        codes.load_square((row + v * kLanes) * stride + offset, words[v] + loaded % kHeldWords);
      }
    }
    if (decoded <= first >> group_shift) {
      Affine* const to = groups[0] + decoded % kHeldGroups * kVectors;
      int count = 0;
      for (int v = 0; v < kVectors; ++v)
        count = decode_groups(w, row + v * kLanes, decoded, to + v, kVectors);
      decoded += count;
    }
    prefetch_run(next_groups, step_group_bytes);
    next_groups += step_group_bytes;
    for (unsigned block = first; block < unsigned(last); ++block, x += tokens) {
      if (!along_rows) prefetch_run(next_codes + block * kBlockBytes, kBlockBytes);
      // The block stays in registers while the tokens pass.
      U quads[kVectors][8];
      Affine group[kVectors];
      DYNQUANT_UNROLL for (int v = 0; v < kVectors; ++v) {
        group[v] = groups[(block >> group_shift) % kHeldGroups][v];
      }
      unpack_block<kBits>(words, block, quads);
      if constexpr (kSingle) {
        accumulate<kBits, 1>(quads, group, x, single);
      } else {
        int t = 0;
        for (; t + kTokensAtOnce <= tokens; t += kTokensAtOnce) {
          accumulate<kBits, kTokensAtOnce>(quads, group, x + t, sums + t * kVectors);
        }
        for (; t < tokens; ++t) accumulate<kBits, 1>(quads, group, x + t, sums + t * kVectors);
      }
    }
    const uint16_t* const marks = batch.marks[first / kMarkedBlocks].tokens[0];
    if (kSingle && !(load<uint64_t>(marks) | load<uint64_t>(marks + 4))) continue;
    if constexpr (kSingle) sums[0] = single[0];
    add_remainders<kBits>(batch, first, last, group_shift, words, groups, sums);
    if constexpr (kSingle) single[0] = sums[0];
  }
  if constexpr (kSingle) sums[0] = single[0];
}

MultiplyTile affine_tile(int bits, int tokens) {
  return with_width(bits, [&](auto width) {
    constexpr int kBits = decltype(width)::value;
    return tokens == 1 ? multiply_tile<kBits, true> : multiply_tile<kBits, false>;
  });
}

}  // namespace

void multiply_tiles(const Weight& w, const Product& product, const Batch& batch, int64_t begin, int64_t end) {
  const bool is_trellis = trellis::is_trellis(w);
  const MultiplyTile multiply = (is_trellis ? trellis_tile : affine_tile)(w.bits, batch.tokens);
  const int vectors = batch.tokens == 1 ? 1 : is_trellis ? kTrellisVectors : kBatchVectors;
  const int64_t n = w.n;
  const Dtype dtype = product.dtype;
  static_assert(kTrellisVectors >= kBatchVectors);
  F sums[kBatchTokens * kTrellisVectors];
  const int64_t base = batch.expert * n, rows = vectors * kLanes;
  prefetch_first_tile(w, batch.tokens, base + begin, rows);
  for (int64_t tile = begin; tile < end; tile += rows) {
    __builtin_prefetch(w.row_scale + base + tile);
    multiply(w, batch, base + tile, sums);
    for (int v = 0; v < vectors; ++v) {
      const int64_t output = tile + v * kLanes;
      const F scale = load_floats(w.row_scale + base, output, n, Dtype::kBFloat16);
      const F bias = product.bias ? load_floats(product.bias, output, n, dtype) : F{};
      for (int t = 0; t < batch.tokens; ++t) {
        char* const out = static_cast<char*>(product.out) + batch.rows[t] * n * size_of(dtype);
        store_floats(out, output, end, fma(sums[t * vectors + v], scale, bias), dtype);
      }
    }
  }
}

}  // namespace dynquant::DYNQUANT_ISA
