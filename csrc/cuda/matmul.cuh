// The arguments of the two fused kernels, which are compiled apart for each width.
#pragma once

#include "columns.cuh"

namespace dynquant {

struct DecodeArgs {
  Weight w;
  const void* x;
  const void* bias;
  void* out;
  const int64_t* experts;
  int m;
  int prefetch;  // bytes for each row to ask for while the previous kernel ends
  int float32;   // x, bias and out are float32, and the product is in bfloat16
  // Set by `launch_decode`, in pieces of eight columns:
  int pieces;      // of x, in whole steps
  int chunk;       // of x that are in shared memory at a time
  int partial_at;  // where the warps' sums are, after x
};

struct DecodeShape {
  int tiles;   // of 16 rows, in a block
  int splits;  // warps that share a tile, along K
  int slots;   // with experts, of each token
  int tokens;  // with experts
};

struct TiledArgs {
  Weight w;
  const void* x;
  const void* bias;
  void* out;
  float* partial;
  const Tile* table;
  const int32_t* order;
  int m;
  int prefetch;
  const float* factors;  // for a trellis: what each row of x was divided by
  Dtype dtype;           // of out
  int row_blocks;
};

struct TiledShape {
  int tiles;       // of tokens, in all
  int tokens;      // in a tile: 32, 64 or 128
  int warpgroups;  // of 64 rows, in a block
  int splits;      // blocks that share an output, along K
};

template <int kBits>
const char* launch_decode(const Queue& queue, DecodeArgs args, Dtype dtype, DecodeShape shape);

template <int kBits>
const char* launch_tiled(const Queue& queue, TiledArgs args, Dtype dtype, TiledShape shape);

const char* launch_tiled_trellis(const Queue& queue, TiledArgs args, TiledShape shape);

// Asks for the groups and row scales of rows that exist.
__device__ __forceinline__ void prefetch_groups(const Weight& w, uint32_t first_row, uint32_t rows) {
  prefetch(row_groups(w, first_row), rows * (w.groups_per_row << (1 + w.wide)));
  prefetch(w.row_scale + first_row, 2 * rows);
}

// Stores outputs `first` to `first` + 3 of a row of `n`, or those that exist.
template <typename T>
__device__ __forceinline__ void store_outputs(T* row, int first, int n, const float (&values)[4]) {
  if (n % 4 == 0) return store_vector(row + first, values);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first + i < n) row[first + i] = T(values[i]);
  }
}

// The row scales and biases of four neighbouring outputs.
template <typename T>
struct Epilogue {
  float scale[4], bias[4];

  __device__ __forceinline__ Epilogue(const Weight& w, int64_t expert, const void* biases, int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int output = min(first + i, w.n - 1);
      scale[i] = from_bfloat16(w.row_scale[expert * w.n + output]);
      bias[i] = biases ? float(static_cast<const T*>(biases)[output]) : 0;
    }
  }

  __device__ __forceinline__ void apply(float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(sums[i], scale[i], bias[i]);
  }
};

}  // namespace dynquant
