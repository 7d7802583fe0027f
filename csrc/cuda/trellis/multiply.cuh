// The loop of the trellis product, in which a warp multiplies 16 rows by a span at a time.
//
// A level is the sum of a hash's four bytes. So the hash is one register of the int8 tensor core's operand,
// and meets a register that holds one byte of x four times. The operand's eight columns are the high and the
// low bytes of a group of four tokens. As in decode.cuh, thread (g, t) loads block t of rows g and g + 8 for
// each step, and a span is two steps.
#pragma once

#include "decode.cuh"
#include "trellis/levels.cuh"
#include "trellis/rounding.cuh"

namespace dynquant::trellis {

constexpr int kGroupTokens = 4, kSpanBlocks = kSpan / kBlock;

// sums [16, 8] += a [16, 32] b [32, 8] over a warp, for unsigned bytes in a and signed ones in b.
__device__ __forceinline__ void mma_bytes(uint32_t (&sums)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
#else
  asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%4}, {%8}, {%0, %1};\n"
      "mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%2, %3}, {%5}, {%8}, {%2, %3};\n"
      "mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%6}, {%9}, {%0, %1};\n"
      "mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%2, %3}, {%7}, {%9}, {%2, %3};"
#endif
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// A block behind the word that comes before it.
template <int kBits>
struct StreamBlock {
  uint32_t words[1 + kBits];

  // Shifts and masks bound the loop's speed. Where two windows are the two ends of the same 32 bits, they
  // share one shift. Others are shifted left if they can be, which the multiplier's pipeline can do.
  // `column` must be a constant after unrolling.
  __device__ __forceinline__ uint32_t hash(int column) const {
    constexpr int kTop = 32 - kWindow, kApart = kTop % kBits ? kBlock : kTop / kBits;
    const int start = kTop + (column + 1) * kBits, shift = start % 32;
    uint32_t window;
    if (column / kApart % 2) {
      window = from(start - kTop) >> kTop;
    } else if (column + kApart < kBlock || shift == 0 || shift > kTop) {
      window = from(start) & kWindowMask;
    } else {
      asm("mul.lo.u32 %0, %1, %2;" : "=r"(window) : "r"(words[start / 32]), "r"(1u << (kTop - shift)));
      window >>= kTop;
    }
    return window * multiplier(kBits);
  }

 private:
  __device__ __forceinline__ uint32_t from(int bit) const {
    return __funnelshift_r(words[bit / 32], words[min(bit / 32 + 1, kBits)], bit % 32);
  }
};

// Loads one thread's blocks of two rows, a span at a time. It suits any width, so that the first span can be
// on its way while code that all widths share rounds x.
class SpanLoader {
 public:
  // The rows are `row` and `row + gap`.
  __device__ __forceinline__ SpanLoader(const Weight& w, uint32_t row, int gap, int first_span)
      : block_(first_span * kSpanBlocks + threadIdx.x % 4),
        blocks_(held(w.blocks)),
        gap_(held(4 * gap * w.blocks * w.bits)),
        odd_(((size_t(row_codes(w, row)) >> (w.bits == 6 ? 3 : 2)) + block_) % 2),
        codes_(held_global(row_codes(w, row))) {}

  // Past the end of the row, stale words stay, and meet zeros in x.
  template <int kBits>
  __device__ __forceinline__ void fetch() {
    using Loaded = LoadedBlock<kBits>;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t* first = advance(row ? advance(codes_, gap_) : codes_, block_, 4 * kBits);
      const uint32_t *bulk = first + (odd_ ? Loaded::kHalf : 0), *rest = first + (odd_ ? 0 : Loaded::kBulk);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        if (block_ + 4 * step >= blocks_) continue;
        uint32_t* words = words_[step][row];
        reinterpret_cast<Loaded*>(words + 1)->load(bulk + 4 * step * kBits, rest + 4 * step * kBits);
        if (step == 0) words[0] = lead_word(kBits);
        if (step || block_) load_words<1>(words, first + 4 * step * kBits - 1);
      }
    }
    block_ += kSpanBlocks * blockDim.y;
  }

  template <int kBits>
  __device__ __forceinline__ StreamBlock<kBits> block(int step, int row) const {
    const uint32_t* words = words_[step][row];
    const Block<kBits> own = reinterpret_cast<const LoadedBlock<kBits>*>(words + 1)->block(odd_);
    StreamBlock<kBits> block = {words[0]};
#pragma unroll
    for (int i = 0; i < kBits; ++i) block.words[1 + i] = own.words[i];
    return block;
  }

 private:
  int block_, blocks_, gap_;
  bool odd_;
  const uint32_t* codes_;
  uint32_t words_[2][2][7] = {};
};

// Adds one step of a span. For each group, this thread reads the span at `bytes + operands[group]`.
template <int kBits, int kGroups>
__device__ __forceinline__ void multiply_step(const StreamBlock<kBits> (&rows)[2], const SpanBytes* bytes,
                                              const int (&operands)[kGroups], int step,
                                              uint32_t (&totals)[kGroups][4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vector<uint32_t, 4> pieces[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      pieces[group] = bytes[operands[group]][2 * step + half][threadIdx.x % 8];
    }
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      const int column = 16 * half + i;
      const uint4 hashes = {rows[0].hash(column), rows[1].hash(column), rows[0].hash(column + 1),
                            rows[1].hash(column + 1)};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint32_t four = pieces[group].at[i / 4];
        mma_bytes(totals[group], hashes, __byte_perm(four, 0, 0x1111 * (i % 4)),
                  __byte_perm(four, 0, 0x1111 * (i % 4 + 1)));
      }
    }
  }
}

// What thread (g, t) has added up for token t of a group: for rows g and g + 8, and of x's squares.
struct Sums {
  float rows[2], squares;
};

// Adds every `blockDim.y`-th span, the first of which has been fetched. The spans of `tokens` rows of x start
// at `first`; further tokens repeat the last.
template <int kBits, int kGroups>
__device__ __forceinline__ void multiply_spans(SpanLoader& loader, const Rounded& x, int first, int tokens,
                                               int spans, const float (&row_scales)[2],
                                               Sums (&sums)[kGroups]) {
  const int lane = threadIdx.x;
  int operands[kGroups], results[kGroups];  // the first span of the token that this thread feeds, and gets
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    operands[group] = held(first + min(kGroupTokens * group + lane / 8, tokens - 1) * spans);
    results[group] = held(first + min(kGroupTokens * group + lane % 4, tokens - 1) * spans);
  }
#pragma unroll 1
  for (int index = threadIdx.y; index < spans; index += blockDim.y) {
    const StreamBlock<kBits> blocks[2][2] = {{loader.block<kBits>(0, 0), loader.block<kBits>(0, 1)},
                                             {loader.block<kBits>(1, 0), loader.block<kBits>(1, 1)}};
    loader.fetch<kBits>();
    uint32_t totals[kGroups][4] = {};
#pragma unroll
    for (int step = 0; step < 2; ++step) multiply_step(blocks[step], x.bytes + index, operands, step, totals);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const SpanFacts facts = x.facts[results[group] + index];
      sums[group].squares += facts.squares;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int total = 256 * totals[group][2 * row] + totals[group][2 * row + 1] + facts.offset;
        sums[group].rows[row] = fmaf(total * row_scales[row], facts.scale, sums[group].rows[row]);
      }
    }
  }
}

}  // namespace dynquant::trellis
