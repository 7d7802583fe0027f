// How the decode kernel brings x into shared memory: in stored column order, times the column scale.
#pragma once

#include "matmul.cuh"

namespace dynquant {

// Shared memory holds x in 16-byte pieces. With an odd number of them for each token, and blocks 2 and 3 of a
// step swapping their halves, the eight lanes that read together hit different banks.
constexpr int kStepPieces = kStep / 8;
__device__ __forceinline__ int staged_place(int piece) { return piece ^ (piece >> 2 & 2); }

template <typename T>
__device__ __forceinline__ uint32_t scale_pair(uint32_t values, uint32_t scales) {
  const Pair<T> factors = kIsHalf<T> ? make_pair<T>(from_bfloat16(scales), from_bfloat16(scales >> 16))
                                     : bit_cast<Pair<T>>(scales);
  return bit_cast<uint32_t>(__hmul2(bit_cast<Pair<T>>(values), factors));
}

template <typename T>
__device__ __forceinline__ uint4 scale_piece(const uint4& v, const uint4& s) {
  return {scale_pair<T>(v.x, s.x), scale_pair<T>(v.y, s.y), scale_pair<T>(v.z, s.z), scale_pair<T>(v.w, s.w)};
}

// Fills shared memory with arranged x, for one chunk of K.
template <typename T>
struct Stage {
  const DecodeArgs& a;
  Columns columns;
  int first;  // column
  int pieces;
  int thread, threads;
  uint4* staged;

  // Weights are requested between `start` and `finish`.
  template <int kTokens>
  __device__ __forceinline__ void start() const {
    if (copies()) {
      if (!columns.scale || kTokens == 2) copy();
      return;
    }
    if (columns.perm && !a.float32) {
#pragma unroll 1
      for (int i = 16 * thread; i < a.m * columns.k; i += 16 * threads) prefetch_to_l1(x<T>() + i);
    }
    gather();
  }

  // Afterwards a thread may read its own pieces; the others' need a barrier.
  template <int kTokens>
  __device__ __forceinline__ void finish() const {
    await_copies<0>();
    if (copies() && columns.scale) kTokens == 2 ? scale_in_place() : load_scaled();
  }

  __device__ __forceinline__ void sync() const { __syncthreads(); }

 private:
  __device__ __forceinline__ bool copies() const { return columns.contiguous() && !a.float32; }
  __device__ __forceinline__ int stride() const { return a.chunk + 1; }

  template <typename X>
  __device__ __forceinline__ const X* x() const {
    return static_cast<const X*>(a.x) + uint64_t(blockIdx.z) * uint32_t(columns.k);
  }

  // The column scale is copied like one more token, so that a thread has all its loads in flight at once.
  __device__ __forceinline__ void copy() const {
#pragma unroll 1
    for (int i = thread; i < pieces; i += threads) {
      const bool valid = first + 8 * i < columns.k;
      const uint32_t column = valid ? first + 8 * i : 0;
      uint4* to = staged + staged_place(i);
      const T* from = x<T>() + column;
#pragma unroll 1
      for (int token = 0; token < a.m; ++token, to += stride(), from += columns.k) copy_16(to, from, valid);
      if (columns.scale) copy_16(to, columns.scale + column, valid);
    }
    commit_copies();
  }

  // For one or two tokens. A single one is done twice.
  __device__ __forceinline__ void scale_in_place() const {
#pragma unroll 1
    for (int i = thread; i < pieces; i += threads) {
      uint4 *at = staged + staged_place(i), *other = at + (a.m - 1) * stride();
      const uint4 scales = other[stride()], one = *at, two = *other;
      *at = scale_piece<T>(one, scales), *other = scale_piece<T>(two, scales);
    }
  }

  // More tokens go through registers, eight at a time, which spares a pass over shared memory.
  __device__ __forceinline__ void load_scaled() const {
#pragma unroll 1
    for (int i = thread; i < pieces; i += threads) {
      const int column = min(first + 8 * i, columns.k - 8), tokens = column == first + 8 * i ? a.m : 0;
      const uint4 scales = *reinterpret_cast<const uint4*>(columns.scale + column);
#pragma unroll 1
      for (int token = 0; token < a.m; token += 8) {
        uint4 values[8] = {}, *to = staged + token * stride() + staged_place(i);
        const T* from = x<T>() + token * columns.k + column;
#pragma unroll
        for (int t = 0; t < 8; ++t) {
          if (token + t < tokens) values[t] = *reinterpret_cast<const uint4*>(from + t * columns.k);
        }
#pragma unroll
        for (int t = 0; t < 8; ++t) {
          if (token + t < a.m) to[t * stride()] = scale_piece<T>(values[t], scales);
        }
      }
    }
  }

  // For a permutation, rows that are not aligned, and float32.
  __device__ __forceinline__ void gather() const {
#pragma unroll 1
    for (int i = thread; i < pieces; i += threads) {
      const Piece piece(columns, first + 8 * i);
#pragma unroll 1
      for (int token = 0; token < a.m; ++token) {
        float values[8];
        if (!kIsHalf<T> && a.float32) {
          piece.read(x<float>() + token * columns.k, values);
        } else {
          piece.gather(x<T>() + token * columns.k, values);
        }
        store_vector(reinterpret_cast<T*>(staged + token * stride() + staged_place(i)), values);
      }
    }
  }
};

}  // namespace dynquant
