// From a row's stream to its levels as floats, for kernels that are not compiled for each width.
#pragma once

#include "trellis.h"
#include "weights.cuh"

namespace dynquant::trellis {

// Calls `function` with the width as a constant.
#pragma nv_exec_check_disable
template <typename Function>
__host__ __device__ __forceinline__ auto with_width(int bits, Function function) {
  if (bits == 4) return function(std::integral_constant<int, 4>{});
  if (bits == 3) return function(std::integral_constant<int, 3>{});
  if (bits == 2) return function(std::integral_constant<int, 2>{});
  if (bits == 5) return function(std::integral_constant<int, 5>{});
  return function(std::integral_constant<int, 6>{});
}

__device__ __forceinline__ uint32_t multiplier_of(const Weight& w) {
  return with_width(w.bits, [](auto bits) { return multiplier(bits.value); });
}

// Where a column's window starts in its row's stream. It is negative for the first few.
__device__ __forceinline__ int first_bit(const Weight& w, int column) {
  return (column + 1) * w.bits - kWindow;
}

// `bias` plus the bytes of the hash, for each of eight windows. The first starts at bit `first` % 32.
__device__ __forceinline__ void add_hashes(const uint32_t (&words)[3], int first, int bits,
                                           uint32_t multiplier, uint32_t bias, uint32_t (&sums)[8]) {
  const uint64_t stream =
      uint64_t(__funnelshift_r(words[1], words[2], first)) << 32 | __funnelshift_r(words[0], words[1], first);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    sums[i] = __dp4a((uint32_t(stream >> i * bits) & kWindowMask) * multiplier, kBytes, bias);
}

// The stored bytes behind eight neighbouring columns of a row, with the members of the affine `StoredPiece`.
struct StreamPiece {
  uint32_t words[3];
  uint32_t row_scale;

  // Past the end of the row, its last word repeats.
  __device__ __forceinline__ void load(const Weight& w, uint32_t row, int column) {
    const uint32_t* codes = row_codes(w, row);
    const int first = first_bit(w, column) >> 5, last = w.blocks * w.bits - 1;
    words[0] = with_width(w.bits, [](auto bits) { return lead_word(bits.value); });
    if (first >= 0) words[0] = codes[min(first, last)];
    words[1] = codes[min(first + 1, last)], words[2] = codes[min(first + 2, last)];
    row_scale = w.row_scale[row];
  }

  // The levels times the row scale.
  __device__ __forceinline__ void decode(const Weight& w, int column, float (&values)[8]) const {
    // The bytes are added in the mantissa of 2^23, which spares a conversion.
    uint32_t sums[8];
    add_hashes(words, first_bit(w, column), w.bits, multiplier_of(w), 0x4b000000, sums);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = (__uint_as_float(sums[i]) - float(0x800000 + kMiddle)) * from_bfloat16(row_scale);
  }
};

}  // namespace dynquant::trellis
