// Multiplies a tile of trellis rows by rotated activations, with one row in each lane.
//
// Everything is 16 bits wide, and a lane holds a pair: column c of a block and column c + 16. Their windows
// lie a whole number of 16-bit halves apart at every width, so one shift serves both.
#include "product.h"

#include "kernels/prefetch.h"
#include "rotation.h"
#include "trellis.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

constexpr int kPairs = kBlock / 2;
// A chunk of blocks shares one scale. Its dot product is exact in 32 bits, and so is the same in any order.
constexpr int kChunkBlocks = 8, kLargest = 16383;
static_assert(int64_t(kChunkBlocks) * kBlock * trellis::kMiddle * kLargest < int64_t(1) << 31);

// One token's part of a chunk is this header and then the pairs of its blocks. A batch's memory holds
// [chunks, tokens] of those.
struct Header {
  float scale;
  uint32_t excess;  // what the dot product gains because levels are taken with `kMiddle` still in them
};
constexpr int kHeaderWords = sizeof(Header) / 4;
static_assert(sizeof(Header) + 4 * kPairs <= 2 * sizeof(RoundedBlock), "must fit in `batch_bytes`");

DYNQUANT_OP int64_t part_words(int blocks) { return kHeaderWords + blocks * kPairs; }

void round_chunk(const float* x, int blocks, uint32_t* out) {
  // Compared as integers, NaN and infinity win, and reach the outputs through the scale.
  I sizes = I(splat(0x1p-111f));
  for (int column = 0; column < blocks * kBlock; column += kLanes) {
    const I size = load<I>(x + column) & 0x7fffffff;
    sizes = size > sizes ? size : sizes;
  }
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = greater(bits, sizes[lane]);
  const float largest = float_from_bits(bits), inverse = kLargest / largest;
  U totals{};
  for (int block = 0; block < blocks; ++block, x += kBlock) {
    DYNQUANT_UNROLL for (int pair = 0; pair < kPairs; pair += kLanes) {
      const U low = U(round_to_int(load<F>(x + pair) * inverse));
      const U high = U(round_to_int(load<F>(x + pair + kPairs) * inverse));
      // Whatever a chunk with NaN rounds to, it must not overflow a sum.
      store(out + part_words(block) + pair, bits < 0x7f800000 ? (low & 0xffff) | high << 16 : U{});
      totals += low + high;
    }
  }
  uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += totals[lane];
  store(out, Header{largest / kLargest, total * trellis::kMiddle});
}

// Calls `use(pair, levels)` for each pair of the block that follows the word at `before`.
template <int kBits, typename Use>
DYNQUANT_OP void decode_block(const U* before, const Use& use) {
  // The first starts 16 bits before the block, and the last only pads.
  Shorts halves[kBits + 2] = {};
  DYNQUANT_UNROLL for (int i = 0; i <= kBits; ++i) {
    const int low = i + 1, high = low + kBits;
    halves[i] = Shorts((low % 2 ? before[low / 2] >> 16 : before[low / 2] & 0xffff) |
                       (high % 2 ? before[high / 2] & 0xffff0000 : before[high / 2] << 16));
  }
  DYNQUANT_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
    constexpr int kSpare = 16 - trellis::kWindow;
    const int start = (pair + 1) * kBits + kSpare, i = start / 16, offset = start % 16;
    // Where they can, neighbouring windows share the 16 bits from a whole byte.
    const int joined = offset % 8 <= kSpare ? offset / 8 * 8 : offset, shift = offset - joined;
    Shorts windows = joined ? halves[i] >> joined | halves[i + 1] << (16 - joined) : halves[i];
    windows >>= shift;
    if (shift < kSpare) windows &= uint16_t(trellis::kWindowMask);
    use(pair, sum_product_bytes<trellis::multiplier(kBits)>(windows));
  }
}

// The words of one vector of rows, a chunk at a time.
template <int kBits>
struct Chunk {
  static constexpr int kWords = kChunkBlocks * kBits;
  // The word before the chunk comes first.
  U words[1 + (kWords + kLanes - 1) / kLanes * kLanes];

  __attribute__((always_inline)) void load(const Rows& codes, int64_t row, int first, int blocks) {
    words[0] = first ? words[kWords] : U{} + trellis::lead_word(kBits);
    for (int word = 0; word < blocks * kBits; word += kLanes)
      codes.load_square(row * codes.stride + (size_t(first) * kBits + word) * 4, words + 1 + word);
  }
};

DYNQUANT_OP Rows rows_of(const Weight& w) {
  const size_t stride = size_t(w.blocks) * w.bits * 4;
  return {reinterpret_cast<const char*>(w.codes), stride, stride * w.experts * w.n};
}

DYNQUANT_OP F add_chunk(F sum, U dots, const uint32_t* x) {
  const Header header = load<Header>(x);
  return fma(to_float(I(dots - header.excess)), splat(header.scale), sum);
}

// One token takes each level as it is made.
template <int kBits>
void multiply_one(const Weight& w, const Batch& batch, int64_t row, F* sums) {
  constexpr size_t kBlockBytes = kLanes * kBits * 4;
  const Rows codes = rows_of(w);
  const uint32_t* x = reinterpret_cast<const uint32_t*>(batch.x);
  uintptr_t next = uintptr_t(w.codes) + (row + kLanes) * codes.stride;
  Chunk<kBits> chunk;
  F sum{};
  for (int first = 0; first < w.blocks; first += kChunkBlocks, x += part_words(kChunkBlocks)) {
    const int blocks = lesser(kChunkBlocks, w.blocks - first);
    chunk.load(codes, row, first, blocks);
    PairSums dots[2] = {};
    for (int block = 0; block < blocks; ++block, next += kBlockBytes) {
      prefetch_run(next, kBlockBytes);
      decode_block<kBits>(chunk.words + block * kBits, [&](int pair, Shorts levels) {
        add_pair_products(dots[pair % 2], levels, load<uint32_t>(x + part_words(block) + pair));
      });
    }
    sum = add_chunk(sum, total(dots[0]) + total(dots[1]), x);
  }
  *sums = sum;
}

using Levels = Shorts[kChunkBlocks * kPairs][kTrellisVectors];

// Adds a decoded chunk to the sums of all `tokens`, `kTokens` at a time and then fewer.
template <int kTokens>
void multiply_levels(const Levels& levels, int blocks, const uint32_t* x, int tokens, F* sums) {
  const int64_t stride = part_words(blocks);
  for (; tokens >= kTokens; tokens -= kTokens, x += kTokens * stride, sums += kTokens * kTrellisVectors) {
    PairSums dots[kTokens][kTrellisVectors] = {};
    _Pragma("GCC unroll 2") for (int64_t pair = 0; pair < blocks * kPairs; ++pair) {
      DYNQUANT_UNROLL for (int t = 0; t < kTokens; ++t) {
        const uint32_t both = load<uint32_t>(x + t * stride + kHeaderWords + pair);
        DYNQUANT_UNROLL for (int v = 0; v < kTrellisVectors; ++v) {
          add_pair_products(dots[t][v], levels[pair][v], both);
        }
      }
    }
    DYNQUANT_UNROLL for (int i = 0; i < kTokens * kTrellisVectors; ++i) {
      const int t = i / kTrellisVectors;
      sums[i] = add_chunk(sums[i], total(dots[t][i % kTrellisVectors]), x + t * stride);
    }
  }
  if constexpr (kTokens > 1) {
    if (tokens) multiply_levels<kTokens / 2>(levels, blocks, x, tokens, sums);
  }
}

// More tokens share a chunk's levels, which stay in the first-level cache.
template <int kBits>
void multiply_many(const Weight& w, const Batch& batch, int64_t row, F* sums) {
  constexpr size_t kBlockBytes = kLanes * kBits * 4;
  const Rows codes = rows_of(w);
  const uint32_t* x = reinterpret_cast<const uint32_t*>(batch.x);
  uintptr_t next = uintptr_t(w.codes) + (row + kTrellisVectors * kLanes) * codes.stride;
  Chunk<kBits> chunks[kTrellisVectors];
  Levels levels;
  memset(sums, 0, batch.tokens * kTrellisVectors * sizeof *sums);
  for (int first = 0; first < w.blocks; first += kChunkBlocks) {
    const int blocks = lesser(kChunkBlocks, w.blocks - first);
    _Pragma("GCC unroll 1") for (int v = 0; v < kTrellisVectors; ++v) {
      chunks[v].load(codes, row + v * kLanes, first, blocks);
      for (int block = 0; block < blocks; ++block, next += kBlockBytes) {
        prefetch_run(next, kBlockBytes);
        decode_block<kBits>(chunks[v].words + block * kBits,
                            [&](int pair, Shorts some) { levels[block * kPairs + pair][v] = some; });
      }
    }
    multiply_levels<kPairTokens>(levels, blocks, x, batch.tokens, sums);
    x += batch.tokens * part_words(blocks);
  }
}

}  // namespace

void round_trellis_token(const Weight& w, const Batch& batch, int token, float* staged) {
  rotate(staged, w.k);
  uint32_t* out = reinterpret_cast<uint32_t*>(batch.x);
  for (int first = 0; first < w.blocks; first += kChunkBlocks) {
    const int blocks = lesser(kChunkBlocks, w.blocks - first);
    round_chunk(staged + int64_t(first) * kBlock, blocks, out + token * part_words(blocks));
    out += batch.tokens * part_words(blocks);
  }
}

MultiplyTile trellis_tile(int bits, int tokens) {
  return with_trellis_width(bits, [&](auto width) {
    constexpr int kBits = decltype(width)::value;
    return tokens == 1 ? multiply_one<kBits> : multiply_many<kBits>;
  });
}

}  // namespace dynquant::DYNQUANT_ISA
