// The decode kernel's product for one step, in its two forms.
#pragma once

#include "staging.cuh"

namespace dynquant {

// The first operand of one of a step's eight products: two pairs of each row, for half of a piece of x.
template <typename Make>
__device__ __forceinline__ uint4 fragment(int piece, int half, Make make) {
  const int quad = 4 * half + piece / 2, u = piece % 2;
  return {make(0, quad, u), make(1, quad, u), make(0, quad + 2, u), make(1, quad + 2, u)};
}

// Multiplies decoded weights by up to `kTokens` tokens, which are the columns of the product.
template <int kBits, typename T, int kTokens>
class Multiplier {
 public:
  using Groups = Grids<T>;
  static constexpr int kSums = kTokens / 2;

  template <typename AnyStage>
  __device__ __forceinline__ explicit Multiplier(const AnyStage& stage) {
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = min(i / 2 * 8 + threadIdx.x / 4, stage.a.m - 1);
      const int piece = staged_place(threadIdx.x % 4 * 4 + i % 2 * 2);
      x_[i / 2][i % 2] = held_shared(stage.staged + token * (stage.a.chunk + 1) + piece);
    }
  }

  static __device__ __forceinline__ Groups open(const uint32_t (&groups)[2], bool wide) {
    return make_grids<kBits, T>(groups, wide);
  }

  __device__ __forceinline__ void add(const Block<kBits> (&blocks)[2], const Groups& grids, int first_piece,
                                      float (&sums)[kSums]) const {
    const auto weights = [&](int row, int quad, int u) { return weight_pair(blocks, grids, row, quad, u); };
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const uint4 first = fragment(piece, 0, weights), second = fragment(piece, 1, weights);
#pragma unroll
      for (int octet = 0; octet < kTokens / 8; ++octet) {
        const uint4 x = x_[octet][piece / 2][first_piece + piece % 2];
        mma<T>(sums + 4 * octet, first, x.x, x.y);
        mma<T>(sums + 4 * octet, second, x.z, x.w);
      }
    }
  }

 private:
  const uint4* x_[kTokens / 8][2];  // the two halves of this thread's block in the first step
};

// For one or two tokens, with half the instructions. The spare columns keep a step's four blocks apart:
// column 2t + token sees x for block t and zeros for the others, and its sums land in thread t, which has
// that block's groups. So biased codes are multiplied as they are, and their bias, centre and scale are
// applied to the sums.
template <int kBits, typename T>
class Multiplier<kBits, T, 2> {
 public:
  struct Groups {
    float2 rows[2];
  };
  static constexpr int kSums = 4, kZeros = 8;

  // In pieces: zeros, then for each block (bias of token 0, of token 1, sum of token 0, of token 1).
  static __host__ __device__ constexpr int table_size(int chunk) { return kZeros + chunk / 4; }

  template <typename AnyStage>
  __device__ __forceinline__ explicit Multiplier(const AnyStage& stage) {
    uint4* table = stage.staged + stage.a.partial_at - table_size(stage.a.chunk);
    if (stage.thread < kZeros) table[stage.thread] = {};
    sum_blocks(stage, reinterpret_cast<float*>(table + kZeros));
    const int t = threadIdx.x % 4, token = threadIdx.x / 4 % 2, block = threadIdx.x / 8;
    const bool reads = block == t && token < stage.a.m;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int piece = staged_place(4 * block + 2 * i);
      x_[i] = held_shared(reads ? stage.staged + token * (stage.a.chunk + 1) + piece
                                : table + (piece ^ 4) % kZeros);
    }
    moves_ = held(reads ? sizeof(uint4) : 0);
    totals_ = held_shared(reinterpret_cast<const float*>(table + kZeros + t));
  }

  static __device__ __forceinline__ Groups open(const uint32_t (&groups)[2], bool wide) {
    if (wide) return {scale_and_centre<kBits>(groups[0], true), scale_and_centre<kBits>(groups[1], true)};
    return {scale_and_centre<kBits>(groups[0], false), scale_and_centre<kBits>(groups[1], false)};
  }

  __device__ __forceinline__ void add(const Block<kBits> (&blocks)[2], const Groups& groups, int first_piece,
                                      float (&sums)[kSums]) const {
    const auto codes = [&](int row, int quad, int u) { return biased_codes<kBits, T>(blocks[row], quad, u); };
    const float4 totals = *reinterpret_cast<const float4*>(totals_ + first_piece);
    float dots[4] = {totals.x, totals.y, totals.x, totals.y}, more[4] = {};  // two chains, for latency
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const char* from = reinterpret_cast<const char*>(x_[piece / 2]) + first_piece * moves_;
      const uint4 x = reinterpret_cast<const uint4*>(from)[piece % 2];
      mma<T>(dots, fragment(piece, 0, codes), x.x, x.y);
      mma<T>(more, fragment(piece, 1, codes), x.z, x.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 group = groups.rows[i / 2];
      sums[i] = fmaf(fmaf(-group.y, i % 2 ? totals.w : totals.z, dots[i] + more[i]), group.x, sums[i]);
    }
  }

 private:
  // Four neighbouring threads staged a block. A missing second token repeats the first.
  template <typename AnyStage>
  static __device__ __forceinline__ void sum_blocks(const AnyStage& stage, float* totals) {
    const int lane = threadIdx.x;
#pragma unroll 1
    for (int i = stage.thread; i - lane < stage.pieces; i += stage.threads) {
#pragma unroll 1
      for (int token = 0; token < stage.a.m; ++token) {
        const uint4 v =
            i < stage.pieces ? stage.staged[token * (stage.a.chunk + 1) + staged_place(i)] : uint4{};
        const uint32_t pairs[4] = {v.x, v.y, v.z, v.w};
        float bias = 0, sum = 0;
#pragma unroll
        for (int t = 0; t < 4; ++t) {
          const Pair<T> pair = bit_cast<Pair<T>>(pairs[t]);
          const float both = float(pair.x) + float(pair.y);
          sum += both, bias -= both * code_bias<kBits, T>(2 * t + lane / 2 % 2, lane % 2);
        }
        // Lanes 0 and 1 of the four collect the bias, and lanes 2 and 3 the sum.
        float total = (lane & 2 ? sum : bias) + __shfl_xor_sync(kAllLanes, lane & 2 ? bias : sum, 2);
        total += __shfl_xor_sync(kAllLanes, total, 1);
        if (i < stage.pieces && lane % 2 >= token) totals[i] = total;
      }
    }
  }

  const uint4* x_[2];
  const float* totals_;
  int moves_;
};

}  // namespace dynquant
