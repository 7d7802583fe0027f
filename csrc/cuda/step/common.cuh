// What the kernels of a step share: loads of any float type, reductions, and the end of a product.
//
// No kernel of a step writes the model's tensors, so unlike activations they may be read before
// `await_inputs`.
#pragma once

#include "columns.cuh"
#include "step/api.h"

namespace dynquant::step {

__device__ __forceinline__ float load_float(const Floats& from, int64_t index) {
  if (from.dtype == Dtype::kFloat32) return static_cast<const float*>(from.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(from.data)[index];
  return from.dtype == Dtype::kFloat16 ? float(bit_cast<half>(bits)) : from_bfloat16(bits);
}

// Eight neighbouring values, as they come from memory.
template <typename T>
struct Eight {
  Vector<uint32_t, 2 * sizeof(T)> words;

  __device__ __forceinline__ void load(const void* from, int64_t index) {
    words = *reinterpret_cast<const decltype(words)*>(static_cast<const T*>(from) + index);
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words.at[i]);
    } else if constexpr (kIsHalf<T>) {
      const half2 pair = bit_cast<half2>(words.at[i / 2]);
      return i % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      return __uint_as_float(i % 2 ? words.at[i / 2] & 0xffff0000 : words.at[i / 2] << 16);
    }
  }
};

__device__ __forceinline__ void load_eight(const Floats& from, int64_t index, float (&values)[8]) {
  const auto convert = [&](auto eight) {
    eight.load(from.data, index);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = eight[i];
  };
  if (from.dtype == Dtype::kBFloat16) return convert(Eight<bfloat16>{});
  from.dtype == Dtype::kFloat16 ? convert(Eight<half>{}) : convert(Eight<float>{});
}

__host__ __device__ inline uint32_t size_of(const Floats& floats) {
  return floats.dtype == Dtype::kFloat32 ? 4 : 2;
}

__host__ __device__ inline const char* address_of(const Floats& floats, size_t index) {
  return static_cast<const char*>(floats.data) + index * size_of(floats);
}

// The rows of a packed matrix that follow its first `matrix.n`.
inline Matrix second_half(Matrix matrix) {
  const auto skip = [](Floats& floats, size_t count) {
    if (floats.data) floats.data = address_of(floats, count);
  };
  Weight& w = matrix.packed;
  const size_t n = matrix.n;
  w.codes += n * w.blocks * w.bits, w.row_scale += n;
  if (w.groups) w.groups += n * w.groups_per_row << (1 + w.wide);
  skip(matrix.bias, n), skip(matrix.b, n * matrix.rank);
  return matrix;
}

// For one thread of each block. The first blocks ask for a quarter of a range each.
__device__ __forceinline__ void prefetch_ahead(const Ahead& ahead) {
  const int range = blockIdx.x % Ahead::kRanges;
  const uint32_t share = ahead.bytes[range] / 4, start = blockIdx.x / Ahead::kRanges * share;
  if (start < ahead.bytes[range]) prefetch(ahead.data[range] + start, share);
}

// What a norm multiplies a column by, and then a whole row with the given sum of squares.
__device__ __forceinline__ float column_gain(const Norm& norm, int column) {
  return norm.weight.data ? load_float(norm.weight, column) + norm.offset : 1;
}

__device__ __forceinline__ float row_gain(const Norm& norm, float squares, int size) {
  return norm.weight.data ? rsqrtf(squares / size + norm.eps) : 1;
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The sum of x and the largest y, which is not negative, over a block of one dimension. Call it only once.
__device__ __forceinline__ float2 block_sum_and_max(float x, float y) {
  __shared__ float2 warps[32];
  const int lane = threadIdx.x % 32;
  x = warp_sum(x), y = warp_max(y);
  if (lane == 0) warps[threadIdx.x / 32] = {x, y};
  __syncthreads();
  const float2 own = lane < blockDim.x / 32 ? warps[lane] : float2{};
  return {warp_sum(own.x), warp_max(own.y)};
}

// For a product in float16: the power of two that brings an input's largest value to between 4 and 8. That
// keeps the range of float32.
__device__ __forceinline__ float fitting_scale(float largest) {
  const int exponent = max(__float_as_int(largest) >> 23, 32);
  return __int_as_float((127 + 129 - min(exponent, 254)) << 23);
}

// Adds the bias and the adapter's update to one output.
__device__ __forceinline__ float complete(const Matrix& matrix, const float* low, int row, int output,
                                          float value) {
  if (matrix.bias.data) value += load_float(matrix.bias, output);
  const int rank = matrix.rank;
  if (!rank) return value;
  const int64_t first = int64_t(output) * rank;
  float update = 0;
  low += row * rank;
  if (rank % 8 == 0) {
#pragma unroll 2
    for (int start = 0; start < rank; start += 8) {
      Eight<float> x;
      float b[8];
      x.load(low, start);
      load_eight(matrix.b, first + start, b);
#pragma unroll
      for (int i = 0; i < 8; ++i) update = fmaf(b[i], x[i], update);
    }
  } else {
#pragma unroll 1
    for (int i = 0; i < rank; ++i) update = fmaf(load_float(matrix.b, first + i), low[i], update);
  }
  return fmaf(update, matrix.scale, value);
}

// What becomes of a product's results.
struct Ending {
  Finish finish;
  float factor;
  int width;
};

__host__ __device__ inline Ending ending_of(const Product& product) {
  return {product.finish, product.factor, product.width};
}

__host__ __device__ inline bool is_gated(const Ending& ending) { return ending.finish >= Finish::kSilu; }

// `other` is the value from the second half, if there is a gate.
__device__ __forceinline__ void store_result(const Ending& ending, float* out, float value, float other) {
  if (ending.finish == Finish::kAdd) {
    atomicAdd(out, value * ending.factor);  // the only addition to this place, but one that need not wait
  } else if (ending.finish == Finish::kStore) {
    *out = value;
  } else {
    // (1 + tanh(z)) / 2 is the logistic function of 2z.
    const float slope = ending.finish == Finish::kSilu ? 1 : 1.5957691216f + 0.0713548163f * value * value;
    *out = __fdividef(value, 1 + __expf(-slope * value)) * other;
  }
}

}  // namespace dynquant::step
