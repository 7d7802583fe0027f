// The kernels of one instruction set, and which of those this processor can run.
#pragma once

#include "format.h"
#include "step.h"

namespace dynquant {

// `Search` in dynquant_hf/kernels/search.py.
struct Search {
  const float* starts;  // [count] of shrink and shift
  int count;
  int rounds;
  bool integer_centre;
};

// Output row i is row `i / slots` of x times the matrix of `experts[i]`, or of the only expert if that is
// null.
struct Product {
  const void* x;
  const void* bias;  // or null
  void* out;
  Dtype dtype;   // of all three
  int64_t rows;  // of out
  const int64_t* experts;
  int64_t slots;
};

// One entry of the list that dynquant_hf/kernels/cpu/step.py packs.
struct Operation {
  enum class Kind : int64_t { kProduct, kAttend, kRoute, kAdd } kind;
  union {
    step::Product product;
    step::Attend attend;
    step::Route route;
    step::Add add;
  };
};
static_assert(sizeof(Operation) == 544, "must match _OPERATION in cpu/step.py");

// Arguments are those of `Backend` in dynquant_hf/kernels/backend.py.
struct Kernels {
  // Rows `indices[0 .. count)`, all in range, or without indices `count` rows from `start`.
  void (*dequantize)(int threads, const Weight& w, const int64_t* indices, int64_t start, int64_t count,
                     void* out, Dtype dtype);
  // `layout` has no pointers, and its `n` is the number of rows. An importance stride of 0 shares one row.
  void (*fit)(int threads, const Weight& layout, const float* values, const float* importance,
              int64_t importance_stride, const float* row_scale, const Search& search, uint32_t* codes,
              uint8_t* groups, float* errors);
  // Rounds activations to bytes.
  void (*matmul)(int threads, const Weight& w, const Product& product);
  // For one affine matrix without a permutation. Rounds both operands to 16-bit integers.
  void (*matmul_transposed)(int threads, const Weight& w, const void* grad, int64_t tokens, void* out,
                            Dtype dtype);
  // Runs the operations in order, as the decode step with this index.
  void (*run_step)(int threads, const Operation* operations, int64_t count, int index);
  // `aim` is [rows, columns] and `out` is [rows, keep].
  void (*search_trellis)(int threads, const float* aim, const int32_t* previous, int64_t rows, int columns,
                         int bits, int keep, int32_t* out);
};

struct Path {
  const char* name;
  const Kernels* kernels;
};

// The paths that this processor runs, slowest first; null past the last.
const Path* runnable_path(int index);

}  // namespace dynquant
