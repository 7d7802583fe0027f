// The decode kernel's bfloat16 before sm_80, where only float16 is multiplied. Each token of x is scaled into
// float16's range by a power of two, and its sums are scaled back.
#pragma once

#include "staging.cuh"

namespace dynquant {

template <int kSums>
struct NarrowingStage : Stage<bfloat16> {
  float (&sums)[kSums];

  // Afterwards x is float16, and the sums so far are in its units.
  template <int kTokens>
  __device__ __forceinline__ void finish() const {
    Stage<bfloat16>::finish<kTokens>();
    __syncthreads();
    // Warps that would otherwise be idle share a token.
    const int warps = threads / 32, parts = max(1, warps / a.m);
#pragma unroll 1
    for (int unit = thread / 32; unit < a.m * parts; unit += warps)
      measure(unit / parts, unit % parts, parts);
    __syncthreads();
#pragma unroll 1
    for (int unit = thread / 32; unit < a.m * parts; unit += warps)
      convert(unit / parts, unit % parts, parts);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= power_of_two(kTop - exponent(token_of<kTokens>(i)));
  }

  template <int kTokens>
  __device__ __forceinline__ void restore() const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= power_of_two(exponent(token_of<kTokens>(i)) - kTop);
  }

 private:
  static constexpr int kTop = 14, kLowest = -95;  // exponents of a token's largest value: after, and before

  static __device__ __forceinline__ float power_of_two(int exponent) {
    return __int_as_float((127 + exponent) << 23);
  }

  template <int kTokens>
  __device__ __forceinline__ int token_of(int sum) const {
    return min(kTokens == 2 ? sum % 2 : sum / 4 * 8 + 2 * int(threadIdx.x % 4) + sum % 2, a.m - 1);
  }

  // Each part's exponent is where the token's partial sums will be, and the token's own is in their padding.
  __device__ __forceinline__ int* exponents(int token) const {
    return reinterpret_cast<int*>(staged + a.partial_at) + token * (threads / 2 + 4);
  }
  __device__ __forceinline__ int& exponent(int token) const { return exponents(token)[threads / 2]; }

  // An exponent never falls from one chunk to the next, so that the sums cannot overflow.
  __device__ __forceinline__ void measure(int token, int part, int parts) const {
    const uint4* row = staged + token * (a.chunk + 1);
    uint32_t largest = 0;  // without its sign bit
#pragma unroll 4
    for (int i = 32 * part + threadIdx.x; i < pieces; i += 32 * parts) {
      const uint4 piece = row[i];
      for (const uint32_t pair : {piece.x, piece.y, piece.z, piece.w})
        largest = max(largest, max(pair << 1, pair << 17));
    }
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    if (threadIdx.x == 0)
      exponents(token)[part] = max(int(largest >> 24) - 127, first ? exponent(token) : kLowest);
  }

  __device__ __forceinline__ void convert(int token, int part, int parts) const {
    int largest = exponents(token)[threadIdx.x % parts];
#pragma unroll
    for (int distance = 8; distance; distance /= 2)
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    if (part + threadIdx.x == 0) exponent(token) = largest;
    const float scale = power_of_two(kTop - largest);
    const auto narrow = [&](uint32_t pair) {
      return bit_cast<uint32_t>(
          make_pair<half>(from_bfloat16(pair) * scale, from_bfloat16(pair >> 16) * scale));
    };
    uint4* row = staged + token * (a.chunk + 1);
#pragma unroll 4
    for (int i = 32 * part + threadIdx.x; i < pieces; i += 32 * parts) {
      const uint4 piece = row[i];
      row[i] = {narrow(piece.x), narrow(piece.y), narrow(piece.z), narrow(piece.w)};
    }
  }
};

}  // namespace dynquant
