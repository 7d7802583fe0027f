// Reading and writing `Rows`. These kernels wait on memory, so a branch on the type costs nothing.
#pragma once

#include "columns.cuh"
#include "train/api.h"

namespace dynquant::train {

// Calls `function` with a typed pointer to one value.
template <typename Function>
__device__ __forceinline__ void at(const Rows& rows, int64_t row, int64_t column, Function function) {
  const int64_t index = row * rows.stride + column;
  if (rows.dtype == Dtype::kBFloat16) {
    function(static_cast<bfloat16*>(rows.data) + index);
  } else if (rows.dtype == Dtype::kFloat16) {
    function(static_cast<half*>(rows.data) + index);
  } else {
    function(static_cast<float*>(rows.data) + index);
  }
}

__device__ __forceinline__ void load(const Rows& rows, int64_t row, int64_t column, float (&values)[8]) {
  at(rows, row, column, [&](auto* from) { Piece({nullptr, nullptr, 8}, 0).read(from, values); });
}

__device__ __forceinline__ void store(const Rows& rows, int64_t row, int64_t column,
                                      const float (&values)[8]) {
  at(rows, row, column, [&](auto* to) { store_vector(to, values); });
}

// Every thread of the block gets the result of combining all their values.
template <typename Combine>
__device__ __forceinline__ float across_block(float value, Combine combine) {
  __shared__ float parts[32];
#pragma unroll
  for (int lanes = 16; lanes; lanes /= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, lanes));
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  value = parts[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, parts[warp]);
  return value;
}

__device__ __forceinline__ float block_sum(float value) {
  return across_block(value, [](float a, float b) { return a + b; });
}

}  // namespace dynquant::train
