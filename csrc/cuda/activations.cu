// Applies a weight's permutation and column scale to the activations instead.
#include "columns.cuh"

namespace dynquant {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    arrange_kernel(Weight w, const T* x, T* out, int stride, const int64_t* experts, const int32_t* order,
                   int slots) {
  const int column = 8 * (blockIdx.y * kThreads + threadIdx.x);
  if (!experts && blockIdx.x == 0 && threadIdx.x == 0) {
    const int count = min(8 * kThreads, w.k - column);
    if (w.col_scale) prefetch(w.col_scale + column, 2 * count);
    if (w.perm) prefetch(w.perm + column, 4 * count);
  }
  await_inputs();
  if (column >= stride) return;
  int64_t token = blockIdx.x, expert = 0;
  if (experts) {
    const int pair = order[blockIdx.x];
    token = pair / slots, expert = experts[pair];
    if (expert < 0 || expert >= w.experts) return;
  }
  float values[8];
  Piece(columns_of(w, expert), column).read(x + token * w.k, values);
  Piece({nullptr, nullptr, stride}, column).write(out + int64_t(blockIdx.x) * stride, values);
}

}  // namespace

const char* arrange(const Weight& w, const void* x, void* out, int64_t m, int stride, const int64_t* experts,
                    const int32_t* order, int slots, Dtype dtype, int device, void* stream) {
  if (m > INT32_MAX) return "the input has too many rows for one launch";
  const Queue queue(device, stream);
  const dim3 grid(m, ceil_div(stride, 8 * kThreads));
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return launch<arrange_kernel<T>>(queue, grid, kThreads, 0, w, static_cast<const T*>(x), static_cast<T*>(out),
                                     stride, experts, order, slots);
  });
}

}  // namespace dynquant
