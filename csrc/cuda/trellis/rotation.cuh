// The rotation R in registers. A warp holds a span of 256 columns, and each lane eight neighbours.
#pragma once

#include "launch.cuh"
#include "trellis.h"

namespace dynquant::trellis {

__device__ __forceinline__ int lane_column() { return 8 * (threadIdx.x % 32); }

// Tells the compiler that all lanes have the same value, so that it need not guard each shuffle against a
// divided warp.
__device__ __forceinline__ uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// The orthonormal transform of the first `size` columns. The others stay as they are.
__device__ __forceinline__ void hadamard(float (&values)[8], int size) {
  float mixed[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) mixed[i] = values[i] * (size == kSpan ? 0.0625f : rsqrtf(size));
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (distance >= size || i & distance) continue;
      const float low = mixed[i], high = mixed[i | distance];
      mixed[i] = low + high, mixed[i | distance] = low - high;
    }
  }
  for (int lanes = 1; 8 * lanes < size; lanes *= 2) {
    const float sign = threadIdx.x & lanes ? -1 : 1;
#pragma unroll
    for (float& value : mixed) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, lanes));
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = lane_column() + i < size ? mixed[i] : values[i];
}

// Each column takes the value that lies `by` columns further on, round the end of the span.
__device__ __forceinline__ void roll(float (&values)[8], int by) {
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
    float moved[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) moved[i] = by & distance ? values[(i + distance) % 8] : values[i];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = moved[i];
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = __shfl_sync(kAllLanes, values[i], (lane_column() + i + by) / 8);
}

// Turns span `index` of a row of `k` columns into that span of the row times R, or times R.T.
//
// The last, overlapping transform joins two spans, so `read(column, values)` must be able to fetch the other
// one. Columns past the end of the row do not reach those inside it, and if they were zeros they stay so.
template <bool kTransposed, typename Read>
__device__ __forceinline__ void rotate_span(int k, int index, float (&values)[8], Read read) {
  const int whole = k / unsigned(kSpan), column = lane_column();
  if (__builtin_expect(k % kSpan == 0 || index + 1 < whole, 1)) return hadamard(values, kSpan);

  const int size = span(k), over = k & (size - 1);
  const bool is_rest = whole && index == whole;
  float run[8], last[8] = {};  // the last whole run, and the columns of the overlapping transform
  if (whole) read((is_rest ? index - 1 : whole) * kSpan + column, last);
#pragma unroll
  for (int i = 0; i < 8; ++i) run[i] = is_rest ? last[i] : values[i], last[i] = is_rest ? values[i] : last[i];
  if (!kTransposed) hadamard(run, size);
  if (over) {
    const auto negate = [&] {
#pragma unroll
      for (int i = 0; i < 8; ++i) last[i] = is_negated(column + i) ? -last[i] : last[i];
    };
    // The columns past the span take the places of the run's first ones, which this transform leaves out.
#pragma unroll
    for (int i = 0; i < 8; ++i) last[i] = whole && column + i < over ? last[i] : run[i];
    roll(last, over);
    if (!kTransposed) negate();
    hadamard(last, size);
    if (kTransposed) negate();
    roll(last, kSpan - over);
#pragma unroll
    for (int i = 0; i < 8; ++i) run[i] = column + i < over ? run[i] : last[i];
  }
  if (kTransposed) hadamard(run, size);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = !is_rest ? run[i] : column + i < over ? last[i] : 0;
}

}  // namespace dynquant::trellis
