// Multiplies gradients by an affine weight in 16-bit integers, with one column in each lane.
//
// A lane holds the levels of two neighbouring rows. Each row's levels are relative to the largest value that
// its grids allow, and that size goes into the gradients before they are rounded. One task makes the whole
// sum for an output, so its bits depend neither on the threads nor on the other tokens.
#include "columns.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

// A chunk of rows shares one scale for each token. Its dot product is exact in 32 bits.
constexpr int kChunkRows = 128, kChunkPairs = kChunkRows / 2;
constexpr int kLargestLevel = 2047, kLargestGradient = 8191;
static_assert(int64_t(kChunkRows) * kLargestLevel * kLargestGradient < int64_t(1) << 31);
// A task's sums stay in the second-level cache.
constexpr int kTaskTokens = 64, kTaskBlocks = 32;
constexpr int kBlockVectors = kBlock / kLanes, kVectorsAtOnce = 2;

// One token's gradients for a chunk.
struct RoundedChunk {
  int16_t values[kChunkRows];
  float scale;
};

// The grids of a chunk's rows, [kChunkRows, stride], on which a level is `(code - centre) * scale`.
struct Grids {
  int64_t stride;
  float *scales, *centres;
};

using Levels = Shorts[kBlockVectors / kVectorsAtOnce][kChunkPairs][kVectorsAtOnce];

// Compared as integers, NaN and infinity win, and reach the outputs through a scale.
DYNQUANT_OP I larger_size(I sizes, F values) {
  const I size = I(abs(values));
  return size > sizes ? size : sizes;
}

DYNQUANT_OP float largest_of(I sizes) {
  int32_t bits = I(splat(0x1p-111f))[0];  // a smaller one would have no finite inverse
  for (int lane = 0; lane < kLanes; ++lane) bits = greater(bits, sizes[lane]);
  return float_from_bits(bits);
}

// Fills in one row's grids, and returns the weight that a level of 1 stands for.
float read_grids(const Weight& w, int64_t row, float* scales, float* centres) {
  decode_row_groups(w, row, scales, centres);
  I sizes{};
  for (int group = 0; group < w.groups_per_row; group += kLanes) {
    const F scale = load_floats(scales, group, w.groups_per_row, Dtype::kFloat32);
    const F centre = load_floats(centres, group, w.groups_per_row, Dtype::kFloat32);
    sizes = larger_size(sizes, (abs(centre) + float(1 << (w.bits - 1))) * scale);
  }
  const float largest = largest_of(sizes), inverse = kLargestLevel / largest;
  for (int group = 0; group < w.groups_per_row; group += kLanes)
    store(scales + group, load<F>(scales + group) * inverse);
  return largest / kLargestLevel;
}

void round_chunk(const void* grad, int rows, Dtype dtype, const float* units, RoundedChunk& out) {
  F values[kChunkRows / kLanes];
  I sizes{};
  for (int row = 0; row < kChunkRows; row += kLanes) {
    values[row / kLanes] = load_floats(grad, row, rows, dtype) * load<F>(units + row);
    sizes = larger_size(sizes, values[row / kLanes]);
  }
  const float largest = largest_of(sizes), inverse = kLargestGradient / largest;
  // Whatever a chunk with NaN rounds to, it must not overflow a sum.
  const uint32_t kept = largest < __builtin_inff() ? 0xffff : 0;
  for (int row = 0; row < kChunkRows; row += kLanes)
    store_shorts(out.values + row, U(round_to_int(values[row / kLanes] * inverse)) & kept);
  out.scale = largest / kLargestGradient;
}

// An odd last row is paired with itself, and its partner's gradients are zero.
template <int kBits>
void decode_levels(const Weight& w, int64_t first, int rows, int block, const Grids& grids, Levels& out) {
  const int64_t words = int64_t(w.blocks) * kBits, group = block >> w.group_shift;
  const uint32_t* const codes = w.codes + first * words + block * kBits;
  for (int row = 0; row < rows; row += 2) {
    const auto levels = [&](int which, int column) {
      const int64_t at = which * grids.stride + group;
      const F code = signed_codes<kBits>(codes + which * words, column) - grids.centres[at];
      return U(fma(code, splat(grids.scales[at]), splat(kRounder)));
    };
    DYNQUANT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      const U pair = (levels(row, v * kLanes) & 0xffff) | levels(lesser(row + 1, rows - 1), v * kLanes) << 16;
      store(&out[v / kVectorsAtOnce][row / 2][v % kVectorsAtOnce], pair);
    }
  }
}

// Adds to `sums`, [tokens, kBlockVectors], `kTokens` tokens at a time and then fewer.
template <int kTokens>
void multiply_levels(const Shorts (*levels)[kVectorsAtOnce], int pairs, const RoundedChunk* grad, int tokens,
                     F* sums) {
  for (; tokens >= kTokens; tokens -= kTokens, grad += kTokens, sums += kTokens * kBlockVectors) {
    PairSums dots[kTokens][kVectorsAtOnce] = {};
    _Pragma("GCC unroll 2") for (int64_t pair = 0; pair < pairs; ++pair) {
      DYNQUANT_UNROLL for (int t = 0; t < kTokens; ++t) {
        const uint32_t both = load<uint32_t>(grad[t].values + 2 * pair);
        DYNQUANT_UNROLL for (int v = 0; v < kVectorsAtOnce; ++v)
            add_pair_products(dots[t][v], levels[pair][v], both);
      }
    }
    DYNQUANT_UNROLL for (int i = 0; i < kTokens * kVectorsAtOnce; ++i) {
      const int t = i / kVectorsAtOnce, v = i % kVectorsAtOnce;
      F& sum = sums[t * kBlockVectors + v];
      sum = fma(to_float(I(total(dots[t][v]))), splat(grad[t].scale), sum);
    }
  }
  if constexpr (kTokens > 1) {
    if (tokens) multiply_levels<kTokens / 2>(levels, pairs, grad, tokens, sums);
  }
}

// Makes `sums`, [blocks, tokens, kBlockVectors], for the columns from block `begin`.
void sum_chunks(const Weight& w, const char* grad, int tokens, Dtype dtype, int begin, int blocks,
                const Grids& grids, F* sums) {
  const auto decode = with_width(w.bits, [](auto width) { return decode_levels<decltype(width)::value>; });
  RoundedChunk rounded[kTaskTokens];
  Levels levels;
  memset(sums, 0, sizeof(F) * blocks * tokens * kBlockVectors);
  for (int64_t first = 0; first < w.n; first += kChunkRows) {
    const int rows = lesser(kChunkRows, w.n - first);
    float units[kChunkRows] = {};
    for (int row = 0; row < rows; ++row)
      units[row] =
          read_grids(w, first + row, grids.scales + row * grids.stride, grids.centres + row * grids.stride);
    for (int64_t t = 0; t < tokens; ++t)
      round_chunk(grad + (t * w.n + first) * size_of(dtype), rows, dtype, units, rounded[t]);
    for (int block = 0; block < blocks; ++block) {
      decode(w, first, rows, begin + block, grids, levels);
      for (int v = 0; v < kBlockVectors; v += kVectorsAtOnce) {
        multiply_levels<kPairTokens>(levels[v / kVectorsAtOnce], ceil_div(rows, 2), rounded, tokens,
                                     sums + block * tokens * kBlockVectors + v);
      }
    }
  }
}

}  // namespace

void matmul_transposed(int threads, const Weight& w, const void* grad, int64_t tokens, void* out,
                       Dtype dtype) {
  const int64_t batches = ceil_div(tokens, kTaskTokens), sharing = ceil_div(threads, batches);
  const int64_t span = ceil_div(w.blocks, sharing * ceil_div(w.blocks, sharing * kTaskBlocks));
  const int64_t spans = ceil_div(w.blocks, span), stride = ceil_div(w.groups_per_row, kLanes) * kLanes;
  const Scratch sums(sizeof(F) * span * kTaskTokens * kBlockVectors, threads);
  const Scratch grids(2 * sizeof(float) * kChunkRows * stride, threads);
  parallel_for(threads, batches * spans, [&](int64_t task, int worker) {
    const int64_t token = task / spans * kTaskTokens, begin = task % spans * span;
    const int count = lesser(kTaskTokens, tokens - token), blocks = lesser(span, w.blocks - begin);
    float* const scales = static_cast<float*>(grids.part(worker));
    F* const found = static_cast<F*>(sums.part(worker));
    sum_chunks(w, static_cast<const char*>(grad) + token * w.n * size_of(dtype), count, dtype, begin, blocks,
               {stride, scales, scales + kChunkRows * stride}, found);
    for (int t = 0; t < count; ++t) {
      char* const row = static_cast<char*>(out) + (token + t) * w.k * size_of(dtype);
      for (int v = 0; v < blocks * kBlockVectors; ++v) {
        const int64_t column = begin * kBlock + v * kLanes;
        const F scale = w.col_scale ? load_floats(w.col_scale, column, w.k, Dtype::kBFloat16) : splat(1);
        const F sum = found[(v / kBlockVectors * count + t) * kBlockVectors + v % kBlockVectors];
        store_floats(row, column, w.k, sum * scale, dtype);
      }
    }
  });
}

}  // namespace dynquant::DYNQUANT_ISA
