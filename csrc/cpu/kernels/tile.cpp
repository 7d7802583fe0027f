// Multiplies a tile of packed rows by rounded activations, with one row in each lane.
//
// Words are transposed as they load. After that every width unpacks by shifts and masks alone, a group's
// scale is a plain vector, and no sum crosses lanes.
#include "grid.h"
#include "matmul.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

constexpr int kCacheLine = 64;

using Sums = F[kRowVectors];

// One block of a tile, which stays in registers while the tokens pass. A weight is `(code + offset) * scale`.
struct Block {
  U quads[kRowVectors][8];
  F scale[kRowVectors], offset[kRowVectors];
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

template <int kBits, int kTokens>
DYNQUANT_OP void accumulate(const Block& block, const RoundedBlock* x, Sums* sums) {
  I dots[kTokens][kRowVectors];
  dot_block<kBits, kTokens>(block.quads, x, dots);
  DYNQUANT_UNROLL for (int t = 0; t < kTokens; ++t) {
    const F scale = splat(x[t].scale), sum = splat(x[t].sum);
    DYNQUANT_UNROLL for (int r = 0; r < kRowVectors; ++r) {
      sums[t][r] = fma(fma(to_float(dots[t][r]), scale, block.offset[r] * sum), block.scale[r], sums[t][r]);
    }
  }
}

// Processors do not foresee reads that go down a tile's columns, but the next tile is one run of bytes.
DYNQUANT_OP void prefetch(uintptr_t address, int bytes) {
  DYNQUANT_UNROLL for (int offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
  }
}

// Adds the tile at `row` of the bank to `sums`. `kSingle` is for a batch of one token.
template <int kBits, bool kSingle>
void multiply_tile(const Weight& w, const Batch& batch, int64_t row, Sums* __restrict sums) {
  constexpr float kZeroCode = kBits == 8 && kSignedCodes ? 0 : 1 << (kBits - 1);
  const int blocks = w.blocks, tokens = kSingle ? 1 : batch.tokens, group_shift = w.group_shift;
  const bool wide = w.wide;
  const size_t rows = size_t(w.experts) * w.n, group_bytes = wide ? 4 : 2;
  const size_t code_stride = size_t(blocks) * kBits * 4, group_stride = w.groups_per_row * group_bytes;
  const Rows codes = {reinterpret_cast<const char*>(w.codes), code_stride, rows * code_stride};
  const Rows groups = {reinterpret_cast<const char*>(w.groups), group_stride, rows * group_stride};
  uintptr_t next_codes = uintptr_t(codes.data) + (row + kTileRows) * code_stride;
  uintptr_t next_groups = uintptr_t(groups.data) + (row + kTileRows) * group_stride;

  const RoundedBlock* x = batch.x;
  U code_words[kRowVectors][kLanes * kBits], group_words[kRowVectors][kLanes];
  Block block = {};
  Sums single = {};
  for (int first = 0; first < blocks; first += kLanes) {
    const int count = lesser(kLanes, blocks - first);
    for (int r = 0; r < kRowVectors; ++r) {
      const size_t start = (row + r * kLanes) * code_stride + size_t(first) * kBits * 4;
      for (int word = 0; word < count * kBits; word += kLanes)
        codes.load_square(start + word * 4, code_words[r] + word);
    }
    const size_t first_byte = (first >> group_shift) * group_bytes;
    if (first >> group_shift << group_shift == first && first_byte % sizeof(U) == 0) {
      for (int r = 0; r < kRowVectors; ++r)
        groups.load_square((row + r * kLanes) * group_stride + first_byte, group_words[r]);
    }
    for (int i = 0; i < count; ++i, x += tokens) {
      prefetch(next_codes, kTileRows * kBits * 4);
      next_codes += kTileRows * kBits * 4;
      const int group = (first + i) >> group_shift;
      if (group << group_shift == first + i) {
        prefetch(next_groups, kTileRows * 4);
        next_groups += kTileRows * group_bytes;
        const size_t byte = group * group_bytes % sizeof(U);
        DYNQUANT_UNROLL for (int r = 0; r < kRowVectors; ++r) {
          const U word = group_words[r][byte / 4];
          const Grid grid = wide ? decode_wide(word) : decode_compact(byte % 4 ? word >> 16 : word, kBits);
          block.scale[r] = grid.scale;
          block.offset[r] = -kZeroCode - grid.centre;
        }
      }
      DYNQUANT_UNROLL for (int r = 0; r < kRowVectors; ++r) {
        DYNQUANT_UNROLL for (int quad = 0; quad < 8; ++quad) block.quads[r][quad] =
            unpack<kBits>(code_words[r] + i * kBits, quad);
      }
      if constexpr (kSingle) {
        accumulate<kBits, 1>(block, x, &single);
      } else {
        int t = 0;
        for (; t + kTokensAtOnce <= tokens; t += kTokensAtOnce)
          accumulate<kBits, kTokensAtOnce>(block, x + t, sums + t);
        for (; t < tokens; ++t) accumulate<kBits, 1>(block, x + t, sums + t);
      }
    }
  }
  for (int r = 0; kSingle && r < kRowVectors; ++r) sums[0][r] = single[r];
}

}  // namespace

void multiply_tiles(const Weight& w, const Product& product, const Batch& batch, int64_t begin, int64_t end) {
  const auto multiply = with_width(w.bits, [&](auto width) {
    constexpr int kBits = decltype(width)::value;
    return batch.tokens == 1 ? multiply_tile<kBits, true> : multiply_tile<kBits, false>;
  });
  const int64_t n = w.n;
  const Dtype dtype = product.dtype;
  Sums sums[kBatchTokens];
  for (int64_t tile = begin; tile < end; tile += kTileRows) {
    memset(sums, 0, batch.tokens * sizeof(Sums));
    multiply(w, batch, batch.expert * n + tile, sums);
    for (int r = 0; r < kRowVectors; ++r) {
      const int64_t output = tile + r * kLanes;
      const F scale = load_floats(w.row_scale + batch.expert * n, output, n, Dtype::kBFloat16);
      const F bias = product.bias ? load_floats(product.bias, output, n, dtype) : F{};
      for (int t = 0; t < batch.tokens; ++t) {
        char* const out = static_cast<char*>(product.out) + batch.rows[t] * n * size_of(dtype);
        store_floats(out, output, n, fma(sums[t][r], scale, bias), dtype);
      }
    }
  }
}

}  // namespace dynquant::DYNQUANT_ISA
