// Activations as the int8 tensor cores take them: scaled, rotated, and rounded to a high and a low byte.
//
// Each span of each row has a scale of its own. So a warp needs nothing from the others, the range of float32
// is kept, and a value that is not finite reaches the result through that scale.
#pragma once

#include "trellis/input.cuh"

namespace dynquant::trellis {

// A span's bytes in pieces of 16 columns, as [step and half of a block][high or low, and block of the step].
// The eight lanes that want one row read neighbouring pieces.
using SpanBytes = Vector<uint32_t, 4>[4][8];

struct alignas(16) SpanFacts {
  float scale;
  uint32_t offset;  // -kMiddle times the sum of the integers
  float squares;    // of x itself, if there is a norm
};

// Some spans, in shared or in global memory.
struct Rounded {
  static constexpr int kSpanSize = sizeof(SpanBytes) + sizeof(SpanFacts);
  SpanBytes* bytes;
  SpanFacts* facts;

  __device__ __forceinline__ Rounded(void* memory, int spans)
      : bytes(static_cast<SpanBytes*>(memory)), facts(reinterpret_cast<SpanFacts*>(bytes + spans)) {}
};

// The largest integer. With it, a span's products with any levels add up to less than 2^31.
constexpr float kLargestInteger = 16384;

template <bool kLargest>
__device__ __forceinline__ uint32_t warp_largest_or_sum(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return kLargest ? __reduce_max_sync(kAllLanes, value) : __reduce_add_sync(kAllLanes, value);
#else
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, value, distance);
    value = kLargest ? max(value, other) : value + other;
  }
  return value;
#endif
}

// A warp rounds span `index` of a row.
__device__ __forceinline__ void round_span(const Input& input, const uint16_t* col_scale, uint32_t row,
                                           int index, SpanBytes& bytes, SpanFacts& facts) {
  const auto read = [&](int column, float (&values)[8]) {
    return read_input(input, col_scale, row, column, values);
  };
  float values[8] = {};
  float squares = read(index * kSpan + lane_column(), values);
  rotate_span<false>(input.k, index, values, read);
  if (input.norm.weight.data) squares = step::warp_sum(squares);

  // Compared as bits, because `fmaxf` would drop a NaN. The floor keeps the scale a normal number.
  uint32_t largest = __float_as_uint(0x1p-111f);
#pragma unroll
  for (const float value : values) largest = max(largest, __float_as_uint(fabsf(value)));
  const float scale = __uint_as_float(warp_largest_or_sum<true>(largest)) / kLargestInteger;
  const float inverse = __fdividef(1, scale);

  // Adding 1.5 * 2^23 leaves the integer in the low bits. With 128 more, the low byte can be made signed.
  constexpr uint32_t kBias = 0x4b400000 + 128;
  uint32_t biased[8], sum = 0, high[2], low[2];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sum += biased[i] = __float_as_uint(fmaf(values[i], inverse, __uint_as_float(kBias)));
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t first = __byte_perm(biased[4 * i], biased[4 * i + 1], 0x5140);
    const uint32_t second = __byte_perm(biased[4 * i + 2], biased[4 * i + 3], 0x5140);
    high[i] = __byte_perm(first, second, 0x7632), low[i] = __byte_perm(first, second, 0x5410) ^ 0x80 * kBytes;
  }
  const uint32_t lane = threadIdx.x % 32;
  auto& terms = bytes[lane / 16 * 2 + lane / 2 % 2];
  reinterpret_cast<uint2*>(&terms[lane / 4 % 4])[lane % 2] = {high[0], high[1]};
  reinterpret_cast<uint2*>(&terms[4 + lane / 4 % 4])[lane % 2] = {low[0], low[1]};
  sum = warp_largest_or_sum<false>(sum);
  if (lane == 0) facts = {scale, kMiddle * (kSpan * kBias - sum), squares};
}

}  // namespace dynquant::trellis
