// The cross-entropy of each row of logits. A vocabulary has any size, so values are read one by one.
#undef NDEBUG  // a bad label must stop a release build too
#include <cassert>
#include <cfloat>

#include "train/rows.cuh"

namespace dynquant::train {
namespace {

constexpr int kThreads = 512;
constexpr int kAhead = 8;  // the loads that a thread has in flight

template <typename T>
__device__ __forceinline__ void load_ahead(const T* row, int first, int size, float (&values)[kAhead]) {
#pragma unroll
  for (int i = 0; i < kAhead; ++i) values[i] = row[min(first + i * kThreads, size - 1)];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) values[i] = first + i * kThreads < size ? values[i] : -INFINITY;
}

// `totals` gets two numbers for each row: its largest logit, and the sum of exp(logit - largest).
template <typename T>
__global__ void __launch_bounds__(kThreads) loss_kernel(Rows logits, const int64_t* targets, float* losses,
                                                        float2* totals, int size, int64_t ignored) {
  await_inputs();
  const T* row = static_cast<const T*>(logits.data) + blockIdx.x * logits.stride;
  const int64_t target = targets[blockIdx.x];
  if (target == ignored) {
    if (threadIdx.x == 0) losses[blockIdx.x] = 0, totals[blockIdx.x] = {};
    return;
  }
  float own = -FLT_MAX, sum = 0, values[kAhead];
  for (int first = threadIdx.x; first < size; first += kAhead * kThreads) {
    load_ahead(row, first, size, values);
    const float before = own;
    for (float value : values) own = fmaxf(own, value);
    sum *= __expf(before - own);
    for (float value : values) sum += __expf(value - own);
  }
  const float largest = across_block(own, [](float a, float b) { return fmaxf(a, b); });
  sum = block_sum(sum * __expf(own - largest));
  if (threadIdx.x) return;
  const bool label_is_in_the_vocabulary = target >= 0 && target < size;
  assert(label_is_in_the_vocabulary);
  losses[blockIdx.x] = largest - float(row[target]) + logf(sum), totals[blockIdx.x] = {largest, sum};
}

// Blocks are (row, part).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    loss_backward_kernel(Rows logits, const int64_t* targets, const float2* totals, const float* grad,
                         Rows out, int size, int64_t ignored) {
  const int first = blockIdx.y * kAhead * kThreads + threadIdx.x;
  await_inputs();
  const int64_t target = targets[blockIdx.x];
  const float2 total = totals[blockIdx.x];
  const float weight = *grad;
  float values[kAhead] = {};
  if (target != ignored) {
    load_ahead(static_cast<const T*>(logits.data) + blockIdx.x * logits.stride, first, size, values);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      values[i] =
          (__fdividef(__expf(values[i] - total.x), total.y) - (first + i * kThreads == target)) * weight;
    }
  }
  T* row = static_cast<T*>(out.data) + blockIdx.x * out.stride;
#pragma unroll
  for (int i = 0; i < kAhead; ++i) {
    if (first + i * kThreads < size) row[first + i * kThreads] = values[i];
  }
}

}  // namespace

const char* loss(const Rows& logits, const int64_t* targets, float* losses, float* totals, int rows, int size,
                 int64_t ignored, int device, void* stream) {
  return with_dtype(logits.dtype, [&](auto type) {
    return launch<loss_kernel<decltype(type)>>(Queue(device, stream), rows, kThreads, 0, logits, targets,
                                               losses, reinterpret_cast<float2*>(totals), size, ignored);
  });
}

const char* loss_backward(const Rows& logits, const int64_t* targets, const float* totals, const float* grad,
                          const Rows& out, int rows, int size, int64_t ignored, int device, void* stream) {
  return with_dtype(logits.dtype, [&](auto type) {
    return launch<loss_backward_kernel<decltype(type)>>(
        Queue(device, stream), dim3(rows, ceil_div(size, kAhead * kThreads)), kThreads, 0, logits, targets,
        reinterpret_cast<const float2*>(totals), grad, out, size, ignored);
  });
}

}  // namespace dynquant::train
