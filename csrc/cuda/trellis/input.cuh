// Reading the activations of a trellis product, for a layer or for a step.
#pragma once

#include "step/common.cuh"
#include "trellis/rotation.cuh"

namespace dynquant::trellis {

struct Input {
  step::Floats x;   // [rows, k]
  step::Norm norm;  // only if k is a multiple of 8
  int k;
};

// Eight values of x times their column scales and the norm's weights. Returns the sum of x's squares.
__device__ __forceinline__ float read_input(const Input& input, const uint16_t* col_scale, uint32_t row,
                                            int column, float (&values)[8]) {
  const uint64_t start = uint64_t(row) * uint32_t(input.k) + column;
  float squares = 0;
  if (__builtin_expect(input.k % 8 || column >= input.k, 0)) {
    // Shifting the registers keeps this rare loop rolled up.
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int j = 1; j < 8; ++j) values[j - 1] = values[j];
      const bool exists = column + i < input.k;
      values[7] = exists ? step::load_float(input.x, start + i) * from_bfloat16(col_scale[column + i]) : 0;
    }
    return squares;
  }
  step::Eight<bfloat16> scales;
  scales.load(col_scale, column);
  step::load_eight(input.x, start, values);
  if (input.norm.weight.data) {
    float gains[8];
    step::load_eight(input.norm.weight, column, gains);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares = fmaf(values[i], values[i], squares), values[i] *= gains[i] + input.norm.offset;
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= scales[i];
  return squares;
}

}  // namespace dynquant::trellis
