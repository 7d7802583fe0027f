// Copies, gates, norms and rotary positions, each in one pass over memory.
#include "train/rows.cuh"

namespace dynquant::train {
namespace {

constexpr int kThreads = 128;
constexpr int kNormThreads = 256;

// Blocks are (row, part), and each thread has eight columns.
dim3 parts(int rows, int size) { return dim3(rows, ceil_div(size, 8 * kThreads)); }
__device__ __forceinline__ int own_column() { return 8 * (blockIdx.y * kThreads + threadIdx.x); }

__global__ void __launch_bounds__(kThreads) copy_kernel(Rows x, Rows out, int size) {
  await_inputs();
  if (own_column() >= size) return;
  float values[8];
  load(x, blockIdx.x, own_column(), values);
  store(out, blockIdx.x, own_column(), values);
}

// Both activations are x times the sigmoid of `x * (linear + cubic * x * x)`.
template <bool kBackward>
__global__ void __launch_bounds__(kThreads)
    gate_kernel(Rows x, Rows gated, Rows out, int size, float linear, float cubic) {
  const int row = blockIdx.x, column = own_column();
  await_inputs();
  if (column >= size) return;
  float first[8], second[8], values[8];
  load(x, row, column, first);
  load(x, row, size + column, second);
  if constexpr (kBackward) load(gated, row, column, values);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float bend = cubic * first[i] * first[i];
    const float share = __fdividef(1, 1 + __expf(-first[i] * (linear + bend)));
    const float active = first[i] * share, result = active * second[i];
    if constexpr (kBackward) {
      first[i] = values[i] * second[i] * (share + active * (1 - share) * (linear + 3 * bend));
      second[i] = values[i] * active;
    }
    values[i] = result;
  }
  store(gated, row, column, values);
  if constexpr (kBackward) {
    store(out, row, column, first);
    store(out, row, size + column, second);
  }
}

template <bool kBackward>
const char* run_gate(const Rows& x, const Rows& gated, const Rows& out, int rows, int size, bool gelu,
                     const Queue& queue) {
  return launch<gate_kernel<kBackward>>(queue, parts(rows, size), kThreads, 0, x, gated, out, size,
                                        gelu ? 1.5957691216f : 1.f, gelu ? 0.0713548163f : 0.f);
}

// A block reads its row twice, the second time from the cache.
template <bool kBackward>
__global__ void __launch_bounds__(kNormThreads)
    norm_kernel(Norm norm, Rows x, Rows normed, Rows out, int size) {
  const int row = blockIdx.x;
  await_inputs();
  float inputs[8], weights[8], values[8], squares = 0, along = 0;
  const auto read = [&](int column, bool weighted) {
    load(x, row, column, inputs);
    if constexpr (kBackward) load(normed, row, column, values);
    if (!weighted) return;
    load(norm.weight, 0, column, weights);
#pragma unroll
    for (int i = 0; i < 8; ++i) weights[i] += norm.offset;
  };
  for (int column = 8 * threadIdx.x; column < size; column += 8 * blockDim.x) {
    read(column, kBackward);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares += inputs[i] * inputs[i];
      if constexpr (kBackward) along += values[i] * weights[i] * inputs[i];
    }
  }
  const float factor = rsqrtf(block_sum(squares) / size + norm.eps);
  if constexpr (kBackward) along = block_sum(along) * factor / size;
  for (int column = 8 * threadIdx.x; column < size; column += 8 * blockDim.x) {
    read(column, true);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float unit = inputs[i] * factor;
      if constexpr (kBackward) inputs[i] = (values[i] * weights[i] - unit * along) * factor;
      values[i] = unit * weights[i];
    }
    store(normed, row, column, values);
    if constexpr (kBackward) store(out, row, column, inputs);
  }
}

int norm_threads(int size) { return std::min(kNormThreads, 32 * ceil_div(size, 16 * 32)); }

// Blocks are (token, part). A thread turns eight pairs, or copies eight values that do not turn.
__global__ void __launch_bounds__(kThreads)
    rotate_kernel(Rows x, int64_t batch_stride, int64_t head_stride, Rows cos, Rows sin, Rows out, int length,
                  int heads, int size, int angles, int half_turned, bool transposed) {
  const int token = blockIdx.x, head = own_column() / (size - half_turned);
  int column = own_column() % (size - half_turned);
  await_inputs();
  if (head >= heads) return;
  const int64_t from = token / length * batch_stride + head * head_stride;
  float values[2][8], cosines[2][8], sines[2][8], result[8];
  if (column >= half_turned) {
    column += half_turned;
    load(x, token % length, from + column, result);
    return store(out, token, head * size + column, result);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    load(x, token % length, from + column + side * half_turned, values[side]);
    load(cos, token % angles, column + side * half_turned, cosines[side]);
    load(sin, token % angles, column + (side ^ transposed) * half_turned, sines[side]);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float sign = side ^ transposed ? 1 : -1;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      result[i] = values[side][i] * cosines[side][i] + sign * values[1 - side][i] * sines[side][i];
    }
    store(out, token, head * size + column + side * half_turned, result);
  }
}

}  // namespace

const char* copy(const Rows& x, const Rows& out, int rows, int size, int device, void* stream) {
  return launch<copy_kernel>(Queue(device, stream), parts(rows, size), kThreads, 0, x, out, size);
}

const char* gate(const Rows& x, const Rows& out, int rows, int size, int gelu, int device, void* stream) {
  return run_gate<false>(x, out, {}, rows, size, gelu, Queue(device, stream));
}

const char* gate_backward(const Rows& x, const Rows& grad, const Rows& out, int rows, int size, int gelu,
                          int device, void* stream) {
  return run_gate<true>(x, grad, out, rows, size, gelu, Queue(device, stream));
}

const char* norm(const Norm& norm, const Rows& x, const Rows& out, int rows, int size, int device,
                 void* stream) {
  return launch<norm_kernel<false>>(Queue(device, stream), rows, norm_threads(size), 0, norm, x, out, Rows{},
                                    size);
}

const char* norm_backward(const Norm& norm, const Rows& x, const Rows& grad, const Rows& out, int rows,
                          int size, int device, void* stream) {
  return launch<norm_kernel<true>>(Queue(device, stream), rows, norm_threads(size), 0, norm, x, grad, out,
                                   size);
}

const char* rotate(const Rows& x, int64_t batch_stride, int64_t head_stride, const Rows& cos, const Rows& sin,
                   const Rows& out, int batch, int length, int heads, int size, int angles, int turned,
                   int transposed, int device, void* stream) {
  return launch<rotate_kernel>(Queue(device, stream), parts(batch * length, heads * (size - turned / 2)),
                               kThreads, 0, x, batch_stride, head_stride, cos, sin, out, length, heads, size,
                               angles, turned / 2, bool(transposed));
}

}  // namespace dynquant::train
