// The product for up to 16 tokens, where reading the weights is the cost.
//
// Weights are the 16-row operand of the tensor core and tokens the 8-column one. A warp owns 16 rows and every
// `splits`-th step of K. In a step, thread (g, t) loads block t of rows g and g + 8 straight into registers: the
// order along K is free inside a product, so it only has to read the same 32 columns of x. A block stages x in
// shared memory once for all its rows, and adds up its warps there at the end.
#pragma once

#include "matmul.cuh"

namespace dynquant {

// Steps that a warp has in flight.
#ifndef DEPTH
#define DEPTH 1
#endif
#ifndef CAPACITY
#define CAPACITY 160
#endif
#ifndef BOUND
#define BOUND 1024
#endif
template <int kBits>
constexpr int kDecodeDepth = DEPTH;

// Shared memory holds x in 16-byte pieces. With an odd number of them for each token, and blocks 2 and 3 of a step
// swapping their halves, the eight lanes that read together hit different banks.
__host__ __device__ constexpr int staged_stride(int steps) { return steps * (kStep / 8) + 1; }
__device__ __forceinline__ int staged_place(int piece) { return piece ^ (piece >> 2 & 2); }

template <typename T>
__device__ __forceinline__ uint32_t scale_pair(uint32_t values, uint32_t scales) {
  const Pair<T> factors = kIsHalf<T> ? make_pair<T>(from_bfloat16(scales), from_bfloat16(scales >> 16))
                                     : bit_cast<Pair<T>>(scales);
  return bit_cast<uint32_t>(__hmul2(bit_cast<Pair<T>>(values), factors));
}

// Fills shared memory with arranged x, for one chunk of K.
template <typename T>
struct Stage {
  const DecodeArgs& a;
  Columns columns;
  int64_t x_start;  // in elements
  int first;        // column
  int pieces;
  int thread, threads;
  uint4* staged;

  __device__ __forceinline__ bool copies() const { return columns.contiguous() && !a.float32; }

  __device__ __forceinline__ void start() const {
    const int stride = staged_stride(a.chunk);
    const T* x = static_cast<const T*>(a.x) + x_start;
    if (copies()) {
      // The column scale is copied like one more token, so that a thread has all its loads in flight at once.
#pragma unroll 1
      for (int i = thread; i < pieces; i += threads) {
        const bool valid = first + 8 * i < columns.k;
        const int column = valid ? first + 8 * i : 0;
        uint4* to = staged + staged_place(i);
        const T* from = x + column;
#pragma unroll 1
        for (int token = 0; token < a.m; ++token, to += stride, from += columns.k) copy_16(to, from, valid);
        if (columns.scale) copy_16(to, columns.scale + column, valid);
      }
      return commit_copies();
    }
#pragma unroll 1
    for (int i = thread; i < pieces; i += threads) {
      const Piece piece(columns, first + 8 * i);
#pragma unroll 1
      for (int token = 0; token < a.m; ++token) {
        float values[8];
        if (!kIsHalf<T> && a.float32) {
          piece.read(static_cast<const float*>(a.x) + x_start + token * columns.k, values);
        } else {
          piece.gather(x + token * columns.k, values);
        }
        store_vector(reinterpret_cast<T*>(staged + token * stride + staged_place(i)), values);
      }
    }
  }

  __device__ __forceinline__ void finish() const {
    const int stride = staged_stride(a.chunk);
    await_copies<0>();
    if (copies() && columns.scale) {
#pragma unroll 1
      for (int i = thread; i < pieces; i += threads) {
        uint4* at = staged + staged_place(i);
        const uint4 s = at[a.m * stride];
#pragma unroll 1
        for (int token = 0; token < a.m; ++token, at += stride) {
          const uint4 v = *at;
          *at = {scale_pair<T>(v.x, s.x), scale_pair<T>(v.y, s.y), scale_pair<T>(v.z, s.z), scale_pair<T>(v.w, s.w)};
        }
      }
    }
    __syncthreads();
  }
};

template <int kBits>
struct DecodeStep {
  Block<kBits> blocks[2];
  uint32_t groups[2];
};

// `x` points at the two halves of this thread's block in the first step, for each set of eight tokens.
template <int kBits, typename T, int kOctets>
__device__ __forceinline__ void multiply_step(const DecodeStep<kBits>& step, const Grids<T>& grids,
                                              const uint4* const (&x)[kOctets][2], int offset,
                                              float (&sums)[kOctets][4]) {
#pragma unroll
  for (int piece = 0; piece < 4; ++piece) {
    const auto pair = [&](int row, int t) {
      return weight_pair(step.blocks, grids, row, 2 * t + piece / 2, piece % 2);
    };
    const uint4 first = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    const uint4 second = {pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint4 b = x[octet][piece / 2][offset + piece % 2];
      mma<T>(sums[octet], first, b.x, b.y);
      mma<T>(sums[octet], second, b.z, b.w);
    }
  }
}

__device__ __forceinline__ void prefetch_block(const DecodeArgs& a, int first_row, int rows, int warp, int warps) {
  const Weight& w = a.w;
  rows = min(rows, w.n - first_row);
  if (warp == 0) {
    prefetch_groups(w, 0, first_row, rows);
    if (w.col_scale && blockIdx.x == 0) prefetch(w.col_scale, 2 * w.k);
    if (w.perm && blockIdx.x == 0) prefetch(w.perm, 4 * w.k);
  }
  const int bytes = min(a.prefetch, 4 * w.blocks * w.bits);
#pragma unroll 1
  for (int row = warp; row < rows; row += warps) prefetch(row_codes(w, first_row + row), bytes);
}

// Threads are (lane, split, tile), and blocks are (rows, pair). `kOctets` is the number of sets of eight tokens.
template <int kBits, typename T, int kOctets>
__global__ void __launch_bounds__(kOctets == 1 ? BOUND : 512, 1) decode_kernel(const __grid_constant__ DecodeArgs a) {
  if constexpr (kHasTensorCores<T>) {
    extern __shared__ uint4 staged[];
    constexpr int kDepth = kDecodeDepth<kBits>;
    const Weight& w = a.w;
    const int g = threadIdx.x / 4, t = threadIdx.x % 4, split = threadIdx.y, splits = blockDim.y;
    const int warp = threadIdx.z * splits + split, warps = splits * blockDim.z, thread = 32 * warp + threadIdx.x;
    const int rows = 16 * blockDim.z, first_row = blockIdx.x * rows, own_row = 16 * threadIdx.z + g;

    if (a.prefetch && threadIdx.x == 0) prefetch_block(a, first_row, rows, warp, warps);
    await_inputs();

    int64_t expert = 0, x_start = 0;
    int steps = ceil_div(w.blocks, 4);
    if (a.experts) {
      expert = a.experts[blockIdx.y], x_start = int64_t(blockIdx.y / a.slots) * w.k;
      if (expert < 0 || expert >= w.experts) expert = steps = 0;
    }
    const int output_token = thread / rows, output = first_row + thread % rows;
    const uint16_t row_scale = w.row_scale[int(expert) * w.n + min(output, w.n - 1)];

    float sums[kOctets][4] = {};
#pragma unroll 1
    for (int done = 0; done < steps; done += a.chunk) {
      const int count = min(a.chunk, steps - done);
      const Stage<T> stage{a,      columns_of(w, expert), x_start, done * kStep, count * (kStep / 8),
                           thread, 32 * warps,            staged};
      stage.start();

      const Block<kBits>* codes[2];
      const uint8_t* groups[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = int(expert) * w.n + min(first_row + own_row + 8 * i, w.n - 1);
        codes[i] = held_global(reinterpret_cast<const Block<kBits>*>(row_codes(w, row)));
        groups[i] = held_global(row_groups(w, row));
      }
      // Past the end of a row a thread keeps stale weights, which are finite and meet zeros in x.
      DecodeStep<kBits> batches[2][kDepth] = {};
      const uint32_t end_block = held(min(4 * (done + count), w.blocks));
      uint32_t next_block = 4 * (done + split) + t;
      const auto fetch = [&](DecodeStep<kBits>& step) {
        if (next_block < end_block) {
#pragma unroll
          for (int i = 0; i < 2; ++i) step.blocks[i] = codes[i][next_block];
#pragma unroll
          for (int i = 0; i < 2; ++i) step.groups[i] = load_group(w, groups[i], next_block);
        }
        next_block += 4 * splits;
      };
#pragma unroll
      for (int i = 0; i < kDepth; ++i) fetch(batches[0][i]);

      const uint4* x[kOctets][2];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const int token = min(i / 2 * 8 + g, a.m - 1);
        x[i / 2][i % 2] = held_shared(staged + token * staged_stride(a.chunk) + staged_place(4 * t + i % 2 * 2));
      }
      stage.finish();
#pragma unroll 1
      for (int step = split; 4 * (done + step) < end_block;) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          // All loads share one scoreboard, so waiting for any means waiting for all. Hence this order: touch the
          // batch that is due, then ask for the next, then work.
          Grids<T> grids[kDepth];
#pragma unroll
          for (int i = 0; i < kDepth; ++i) grids[i] = make_grids<kBits, T>(batches[side][i].groups, w.wide);
#pragma unroll
          for (int i = 0; i < kDepth; ++i) fetch(batches[1 - side][i]);
#pragma unroll
          for (int i = 0; i < kDepth; ++i, step += splits) {
            if (4 * (done + step) >= end_block) goto finished;
            multiply_step<kBits, T>(batches[side][i], grids[i], x, step * (kStep / 8), sums);
          }
        }
      }
    finished:
      __syncthreads();
    }

    float* partial = reinterpret_cast<float*>(staged);  // [token, split, row], with padded tokens
    const int token_stride = splits * rows + 4;
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      const int token = 8 * (i / 4) + 2 * t + i % 2;
      if (token < a.m) partial[token * token_stride + split * rows + own_row + (i & 2) * 4] = sums[i / 4][i % 4];
    }
    __syncthreads();
    if (output >= w.n) return;
#pragma unroll 1
    for (int token = output_token; token < a.m; token += 2 * splits) {
      float sum = 0;
#pragma unroll 4
      for (int i = 0; i < splits; ++i) sum += partial[token * token_stride + i * rows + output - first_row];
      sum *= from_bfloat16(row_scale);
      const int64_t place = int64_t(blockIdx.y + token) * w.n + output;
      if (!kIsHalf<T> && a.float32) {
        static_cast<float*>(a.out)[place] = sum + (a.bias ? static_cast<const float*>(a.bias)[output] : 0);
      } else {
        static_cast<T*>(a.out)[place] = T(sum + (a.bias ? float(static_cast<const T*>(a.bias)[output]) : 0));
      }
    }
  } else {
    __trap();
  }
}

template <int kBits>
const char* launch_decode(const Queue& queue, DecodeArgs a, Dtype dtype, DecodeShape shape) {
  if (queue.status != cudaSuccess) return explain(queue.status);
  // Where x does not fit at once, chunks are equal and give every warp the same number of steps.
  const int steps = ceil_div(a.w.blocks, 4), staged_rows = a.m + (a.w.col_scale != nullptr);
  const int capacity = (std::min(queue.shared_limit, CAPACITY * 1024) / 16 / staged_rows - 1) / (kStep / 8);
  a.chunk = steps;
  if (steps > capacity) {
    shape.splits = std::min(shape.splits, capacity);
    const int turns = ceil_div(steps, shape.splits);
    a.chunk = shape.splits * ceil_div(turns, ceil_div(turns, capacity / shape.splits));
  }
  const int rows = 16 * shape.tiles;
  const int shared = std::max(16 * staged_rows * staged_stride(a.chunk), 4 * a.m * (shape.splits * rows + 4));
  const dim3 grid(ceil_div(a.w.n, rows), shape.pairs), block(32, shape.splits, shape.tiles);
  const auto run = [&](auto type) {
    using T = decltype(type);
    return a.m <= 8 ? launch<decode_kernel<kBits, T, 1>>(queue, grid, block, shared, a)
                    : launch<decode_kernel<kBits, T, 2>>(queue, grid, block, shared, a);
  };
  return dtype == Dtype::kFloat16 ? run(half{}) : run(bfloat16{});
}

}  // namespace dynquant
