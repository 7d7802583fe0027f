// The kernels that lie between the products of a training step. The conventions are those of ../api.h.
// All arithmetic is in float32. dynquant_hf/kernels/cuda/training.py says what each function computes.
#pragma once

#include "format.h"

namespace dynquant::train {

// A matrix whose rows are `stride` values apart. Except for adapters and logits, each row is aligned to 16
// bytes and has a multiple of 8 values.
struct Rows {
  void* data;
  int64_t stride;
  Dtype dtype;
};

// The adapter of the outputs `first` to `first + count` of some joined layers.
struct Adapter {
  Rows a;  // [rank, k]
  Rows b;  // [count, rank]
  int32_t rank, first, count;
  float scale;
};

constexpr int kMaxAdapters = 8;

struct Adapters {
  Adapter at[kMaxAdapters];  // the unused ones have rank 0
};

// `eps` and `offset` are floats, which only a structure can carry.
struct Norm {
  Rows weight;
  float eps, offset;
};

const char* copy(const Rows& x, const Rows& out, int rows, int size, int device, void* stream);

const char* gate(const Rows& x, const Rows& out, int rows, int size, int gelu, int device, void* stream);

// `out` may be `x`.
const char* gate_backward(const Rows& x, const Rows& grad, const Rows& out, int rows, int size, int gelu,
                          int device, void* stream);

const char* norm(const Norm& norm, const Rows& x, const Rows& out, int rows, int size, int device,
                 void* stream);

const char* norm_backward(const Norm& norm, const Rows& x, const Rows& grad, const Rows& out, int rows,
                          int size, int device, void* stream);

// `x` is the first head of the first sequence, and `out` is dense [batch, length, heads, size]. `cos` and
// `sin` have `angles` rows, which repeat, of `turned` values.
const char* rotate(const Rows& x, int64_t batch_stride, int64_t head_stride, const Rows& cos, const Rows& sin,
                   const Rows& out, int batch, int length, int heads, int size, int angles, int turned,
                   int transposed, int device, void* stream);

// Between the adapters and `downs` [room, k] and `ups` [n, room]. With `collect`, the adapters are written.
const char* move_adapters(const Adapters& adapters, const Rows& downs, const Rows& ups, int n, int k,
                          int room, int collect, int device, void* stream);

const char* loss(const Rows& logits, const int64_t* targets, float* losses, float* totals, int rows, int size,
                 int64_t ignored, int device, void* stream);

// `out` may be `logits`.
const char* loss_backward(const Rows& logits, const int64_t* targets, const float* totals, const float* grad,
                          const Rows& out, int rows, int size, int64_t ignored, int device, void* stream);

}  // namespace dynquant::train
