// Applies a weight's permutation and column scale to the activations instead.
#include "columns.cuh"

namespace dynquant {
namespace {

constexpr int kThreads = 256;

// Blocks are (row, part). With `staged`, the row passes through shared memory, where scattered reads are
// cheap.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    arrange_kernel(Weight w, const T* x, T* out, int stride, bool staged, const int64_t* experts,
                   const int32_t* order, int slots) {
  extern __shared__ uint4 shared[];
  if (!experts && blockIdx.x + blockIdx.y + threadIdx.x == 0) {
    if (w.col_scale) prefetch(w.col_scale, 2 * w.k);
    if (w.perm) prefetch(w.perm, 4 * w.k);
  }
  await_inputs();
  int64_t token = blockIdx.x, expert = 0;
  if (experts) {
    const int pair = order[blockIdx.x];
    token = pair / slots, expert = experts[pair];
    if (expert < 0 || expert >= w.experts) return;
  }
  const T* row = x + token * w.k;
  if (staged) copy_range(shared, row, w.k * sizeof(T) / 16);
  commit_copies();
  const Columns columns = columns_of(w, expert);
  int column = 8 * (blockIdx.y * kThreads + threadIdx.x);
  Piece piece(columns, column);
  await_copies<0>();
  if (staged) __syncthreads();
  while (column < stride) {
    const Piece next(columns, column + 8 * kThreads * gridDim.y);
    float values[8];
    if (staged) {
      piece.gather(reinterpret_cast<const T*>(shared), values);
    } else {
      piece.read(row, values);
    }
    Piece({nullptr, nullptr, stride}, column).write(out + int64_t(blockIdx.x) * stride, values);
    piece = next, column += 8 * kThreads * gridDim.y;
  }
}

}  // namespace

const char* arrange(const Weight& w, const void* x, void* out, int64_t m, int stride, const int64_t* experts,
                    const int32_t* order, int slots, Dtype dtype, int device, void* stream) {
  if (m > INT32_MAX) return "the input has too many rows for one launch";
  const Queue queue(device, stream);
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const int bytes = w.k * sizeof(T), most = ceil_div(stride, 8 * kThreads);
    const bool staged = w.perm && w.k % 8 == 0 && bytes <= queue.shared_limit;
    // Every part copies the whole row, so a row is cut only to fill the GPU.
    const int parts = staged ? std::clamp<int>(2 * queue.multiprocessors / m, 1, most) : most;
    return launch<arrange_kernel<T>>(queue, dim3(m, parts), kThreads, staged ? bytes : 0, w,
                                     static_cast<const T*>(x), static_cast<T*>(out), stride, staged, experts,
                                     order, slots);
  });
}

}  // namespace dynquant
