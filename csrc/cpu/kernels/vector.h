// The vector layer: the compiler's generic vectors, the few functions of isa/, and what is built from those.
//
// The linker keeps one copy of an inline function, which could be the one compiled for a newer processor. So
// code under kernels/ stays in the namespace of its instruction set and calls no inline library function.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "format.h"
#include "paths.h"
#include "runtime.h"

#define DYNQUANT_OP static inline __attribute__((always_inline))
#define DYNQUANT_UNROLL _Pragma("GCC unroll 32")
#define DYNQUANT_VECTOR_TYPES                                  \
  using F = float __attribute__((vector_size(4 * kLanes)));    \
  using I = int32_t __attribute__((vector_size(4 * kLanes)));  \
  using U = uint32_t __attribute__((vector_size(4 * kLanes))); \
  using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

namespace dynquant::DYNQUANT_ISA {

// 32 activations of one token as `scale` times signed bytes, in the order of a block's quads.
struct RoundedBlock {
  uint32_t quads[8];
  float scale;
  float sum;  // of the rounded values, scale included
};

template <typename T>
DYNQUANT_OP T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
DYNQUANT_OP void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

}  // namespace dynquant::DYNQUANT_ISA

#include DYNQUANT_ISA_HEADER

namespace dynquant::DYNQUANT_ISA {

DYNQUANT_OP int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
DYNQUANT_OP int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
DYNQUANT_OP int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

DYNQUANT_OP F splat(float value) { return value - F{}; }
DYNQUANT_OP F to_float(I v) { return __builtin_convertvector(v, F); }
DYNQUANT_OP F abs(F v) { return F(U(v) & 0x7fffffff); }
DYNQUANT_OP F clamp(F v, float low, float high) { return min(max(v, splat(low)), splat(high)); }

// Adding this leaves no bits for a fraction, and the nearest integer (ties to even) in the low bits.
constexpr float kRounder = 0x1.8p23f;
// These two take values within ±2^22.
DYNQUANT_OP F round(F v) { return (v + kRounder) - kRounder; }
DYNQUANT_OP I round_to_int(F v) { return I(U(v + kRounder) - U(splat(kRounder))); }

DYNQUANT_OP size_t size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

DYNQUANT_OP F load_floats(const void* from, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return load<F>(from);
  return dtype == Dtype::kFloat16 ? load_half(from) : F(load_shorts(from) << 16);
}

DYNQUANT_OP void store_floats(void* to, F v, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return store(to, v);
  if (dtype == Dtype::kFloat16) return store_half(to, v);
  store_shorts(to, v == v ? (U(v) + 0x7fff + (U(v) >> 16 & 1)) >> 16 : U{} + 0x7fc0);
}

// Elements from `index` of an array of `size`, with zeros past its end.
DYNQUANT_OP F load_floats(const void* array, int64_t index, int64_t size, Dtype dtype) {
  if (index >= size) return F{};
  const char* from = static_cast<const char*>(array) + index * size_of(dtype);
  if (__builtin_expect(index + kLanes <= size, 1)) return load_floats(from, dtype);
  F padded{};
  memcpy(&padded, from, (size - index) * size_of(dtype));
  return load_floats(&padded, dtype);
}

// Elements from `index` of an array of `size`, as many as fit.
DYNQUANT_OP void store_floats(void* array, int64_t index, int64_t size, F v, Dtype dtype) {
  if (index >= size) return;
  char* to = static_cast<char*>(array) + index * size_of(dtype);
  if (__builtin_expect(index + kLanes <= size, 1)) return store_floats(to, v, dtype);
  F converted;
  store_floats(&converted, v, dtype);
  memcpy(to, &converted, (size - index) * size_of(dtype));
}

// `out[i] = from[index[i]]`. The gather instructions of many processors are no faster than this.
template <typename T>
DYNQUANT_OP void gather(const T* from, const uint32_t* index, int64_t count, T* out) {
  DYNQUANT_UNROLL for (int64_t i = 0; i < count; ++i) out[i] = from[index[i]];
}

// A row-major matrix, read a square at a time with one row in each lane.
struct Rows {
  const char* data;
  size_t stride;
  size_t bytes;

  // A square that overhangs a row takes in the next, and one that overhangs the matrix takes in zeros.
  __attribute__((always_inline)) void load_square(size_t offset, U* out) const {
    if (__builtin_expect(offset + (kLanes - 1) * stride + sizeof(U) <= bytes, 1)) {
      load_transposed(data + offset, stride, out);
    } else {
      load_last_square(offset, out);
    }
  }

  __attribute__((noinline)) void load_last_square(size_t offset, U* out) const {
    U padded[kLanes] = {};
    for (int row = 0; row < kLanes && offset < bytes; ++row, offset += stride) {
      memcpy(&padded[row], data + offset, lesser(sizeof(U), bytes - offset));
    }
    load_transposed(reinterpret_cast<const char*>(padded), sizeof(U), out);
  }
};

// Calls `body(index, worker)`; see `run_tasks`.
template <typename Body>
void parallel_for(int threads, int64_t count, const Body& body) {
  const Task task = [](const void* context, int64_t index, int worker) {
    (*static_cast<const Body*>(context))(index, worker);
  };
  run_tasks(threads, count, task, &body);
}

// Calls `body` with a value whose type holds the width, as `decltype(width)::value`.
template <typename Body>
DYNQUANT_OP auto with_trellis_width(int bits, const Body& body) {
  if (bits == 2) return body(std::integral_constant<int, 2>{});
  if (bits == 3) return body(std::integral_constant<int, 3>{});
  if (bits == 4) return body(std::integral_constant<int, 4>{});
  if (bits == 5) return body(std::integral_constant<int, 5>{});
  return body(std::integral_constant<int, 6>{});
}

template <typename Body>
DYNQUANT_OP auto with_width(int bits, const Body& body) {
  return bits == 8 ? body(std::integral_constant<int, 8>{}) : with_trellis_width(bits, body);
}

// The members of `Kernels`.
std::remove_pointer_t<decltype(Kernels::dequantize)> dequantize;
std::remove_pointer_t<decltype(Kernels::fit)> fit;
std::remove_pointer_t<decltype(Kernels::matmul)> matmul;
std::remove_pointer_t<decltype(Kernels::matmul_transposed)> matmul_transposed;
std::remove_pointer_t<decltype(Kernels::run_step)> run_step;
std::remove_pointer_t<decltype(Kernels::search_trellis)> search_trellis;

}  // namespace dynquant::DYNQUANT_ISA
