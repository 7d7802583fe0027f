// The operations of a decode step. dynquant_hf/kernels/step.py says what each computes, and step_structs.py
// fills these structures. Activations are contiguous float32, with one row for each sequence.
#pragma once

#include "format.h"

namespace dynquant::step {

// A contiguous tensor of the model's, or null.
struct Floats {
  const void* data;
  Dtype dtype;
};

struct Norm {
  Floats weight;  // null for no norm
  float eps;
  float offset;
};

struct Matrix {
  Weight packed;  // whose codes are null if the matrix is `floats`
  Floats floats;  // [n, k]
  Floats bias;
  Floats a, b;  // [rank, k] and [n, rank]
  int32_t n;
  int32_t rank;  // 0 for no adapter
  float scale;   // of the adapter
};

enum class Finish : int { kStore = 0, kAdd = 1, kSilu = 2, kGeluTanh = 3 };

constexpr int kMaxMatrices = 3;

struct Product {
  const float* x;          // [rows / shares, k]
  float* out;              // [rows, width]
  const int64_t* experts;  // [rows], or null
  Norm norm;
  Matrix matrices[kMaxMatrices];
  int32_t count;  // of matrices
  int32_t rows;
  int32_t shares;  // rows of out that read one row of x
  int32_t k;       // a multiple of 8
  int32_t width;
  Finish finish;
  float factor;
};

struct Attend {
  const float* qkv;     // [rows, heads + 2 * key_heads, head_size]
  float* out;           // [rows, heads, head_size]
  void* keys;           // [rows, key_heads, capacity, head_size]
  void* values;         // the same
  const float* rotary;  // [steps, rows, 2, rotated], or null
  const uint8_t* mask;  // [rows, held], or null
  Norm query_norm, key_norm;
  Dtype dtype;  // of keys and values
  int32_t rows, heads, key_heads;
  int32_t head_size;  // a multiple of 8, at most 256
  int32_t rotated, capacity, held;
  int32_t window;  // 0 for none
  float scale;
  float cap;  // 0 for none
};

struct Route {
  const float* logits;  // [rows, count]
  int64_t* experts;     // [rows, slots]
  float* weights;       // [rows, slots]
  int32_t rows, count, slots, normalised;
};

struct Add {
  const float* parts;    // [rows, slots, width]
  const float* weights;  // [rows, slots], or null
  float* out;            // [rows, width]
  Norm norm;
  int32_t rows, slots, width;
  float factor;
};

}  // namespace dynquant::step
