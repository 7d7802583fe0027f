// Products with float matrices, and the two ends of a product that the decode or the tiled kernel multiplies.
#include "step/common.cuh"

namespace dynquant::step {
namespace {

struct FloatArgs {
  const float* x;
  Norm norm;
  int k, rows;
  const void* data[kMaxMatrices];
  float* out[kMaxMatrices];
  int n[kMaxMatrices];
};

// A block makes `kOutputs` outputs for one row of x. Blocks are (row and outputs, matrix), so that the rows
// find a weight in the cache.
template <typename T, int kOutputs, int kThreads>
__global__ void __launch_bounds__(kThreads) float_kernel(const __grid_constant__ FloatArgs a) {
  __shared__ float warps[kOutputs + 1][kThreads / 32];
  const int n = a.n[blockIdx.y], row = blockIdx.x % a.rows, first = blockIdx.x / a.rows * kOutputs;
  const T* weights = static_cast<const T*>(a.data[blockIdx.y]);
  if (kOutputs == 1 && first < n && threadIdx.x == 0)
    prefetch(weights + int64_t(first) * a.k, a.k * sizeof(T));
  await_inputs();
  if (first >= n) return;
  float sums[kOutputs + 1] = {};  // the last is of x's squares
#pragma unroll 2
  for (int column = 8 * threadIdx.x; column < a.k; column += 8 * kThreads) {
    Eight<T> parts[kOutputs];
    Eight<float> x;
    float gains[8];
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) parts[i].load(weights, int64_t(min(first + i, n - 1)) * a.k + column);
    x.load(a.x, int64_t(row) * a.k + column);
    if (a.norm.weight.data) load_eight(a.norm.weight, column, gains);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float value = a.norm.weight.data ? x[j] * (gains[j] + a.norm.offset) : x[j];
      sums[kOutputs] = fmaf(x[j], x[j], sums[kOutputs]);
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) sums[i] = fmaf(parts[i][j], value, sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i <= kOutputs; ++i) {
    const float sum = warp_sum(sums[i]);
    if (threadIdx.x % 32 == 0) warps[i][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= kOutputs || first + threadIdx.x >= n) return;
  float sum = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < kThreads / 32; ++i) sum += warps[threadIdx.x][i], squares += warps[kOutputs][i];
  a.out[blockIdx.y][int64_t(row) * n + first + threadIdx.x] = sum * row_gain(a.norm, squares, a.k);
}

constexpr int kOpenThreads = 1024, kCloseThreads = 256;

struct EndArgs {
  Product product;
  Workspace workspace;
};

// Blocks are (row, matrix).
__global__ void __launch_bounds__(kOpenThreads) open_kernel(const __grid_constant__ EndArgs a) {
  const Product& product = a.product;
  const Weight& w = product.matrices[blockIdx.y].packed;
  const int k = product.k;
  const float* x = product.x + int64_t(blockIdx.x) * k;
  if (threadIdx.x == 0 && blockIdx.x == 0 && w.col_scale) prefetch(w.col_scale, 2 * k);
  await_inputs();
  if (!w.groups) return;
  float squares = 0, largest = 0;
  const auto read = [&](int column, float (&values)[8]) {
    const Piece piece(columns_of(w, 0), column);
    Eight<float> plain;
    plain.load(x, column);
    piece.read(x, values);
    if (product.norm.weight.data) {
      float gains[8];
      if (!w.perm) load_eight(product.norm.weight, column, gains);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (w.perm) gains[i] = load_float(product.norm.weight, piece.place(i));
        values[i] *= gains[i] + product.norm.offset;
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares = fmaf(plain[i], plain[i], squares), largest = fmaxf(largest, fabsf(values[i]));
    }
  };
  float values[8];
  for (int column = 8 * threadIdx.x; column < k; column += 8 * kOpenThreads) read(column, values);
  const float2 found = block_sum_and_max(squares, largest);
  const float scale = fitting_scale(found.y);
  if (threadIdx.x == 0)
    a.workspace.factors[blockIdx.y][blockIdx.x] = row_gain(product.norm, found.x, k) / scale;
  for (int column = 8 * threadIdx.x; column < k; column += 8 * kOpenThreads) {
    if (k > 8 * kOpenThreads) read(column, values);
#pragma unroll
    for (float& value : values) value *= scale;
    store_vector(static_cast<half*>(a.workspace.inputs[blockIdx.y]) + int64_t(blockIdx.x) * k + column,
                 values);
  }
}

// Blocks are (outputs, row).
__global__ void __launch_bounds__(kCloseThreads) close_kernel(const __grid_constant__ EndArgs a) {
  const Product& product = a.product;
  const int row = blockIdx.y, column = blockIdx.x * kCloseThreads + threadIdx.x;
  await_inputs();
  if (column >= product.width) return;
  const auto result = [&](int output) {
    int which = 0;
    while (output >= product.matrices[which].n) output -= product.matrices[which++].n;
    const Matrix& matrix = product.matrices[which];
    const void* products = a.workspace.products[which];
    const int64_t place = int64_t(row) * matrix.n + output;
    const float value = matrix.packed.groups ? float(static_cast<const half*>(products)[place]) *
                                                   a.workspace.factors[which][row]
                                             : static_cast<const float*>(products)[place];
    return complete(matrix, a.workspace.low[which], row, output, value);
  };
  const Ending ending = ending_of(product);
  store_result(ending, product.out + int64_t(row) * product.width + column, result(column),
               is_gated(ending) ? result(product.width + column) : 0);
}

}  // namespace

const char* float_product(const Product& product, const Workspace& workspace, int low, int device,
                          void* stream) {
  const Queue queue(device, stream);
  // One launch for each dtype, of which there is nearly always one.
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16}) {
    FloatArgs a{product.x, product.norm, product.k, product.rows};
    int count = 0, most = 0;
    for (int i = 0; i < product.count; ++i) {
      const Matrix& matrix = product.matrices[i];
      const Floats& floats = low ? matrix.a : matrix.floats;
      if (!floats.data || floats.dtype != dtype) continue;
      a.data[count] = floats.data, a.n[count] = low ? matrix.rank : matrix.n;
      a.out[count] = low ? workspace.low[i] : static_cast<float*>(workspace.products[i]);
      most = std::max(most, a.n[count++]);
    }
    if (!count) continue;
    const char* error = with_dtype(dtype, [&](auto type) {
      using T = decltype(type);
      if (int64_t(most) * a.rows <= 8 * queue.multiprocessors) {
        return launch<float_kernel<T, 1, 512>>(queue, dim3(most * a.rows, count), 512, 0, a);
      }
      return launch<float_kernel<T, 8, 128>>(queue, dim3(ceil_div(most, 8) * a.rows, count), 128, 0, a);
    });
    if (error) return error;
  }
  return nullptr;
}

const char* open_product(const Product& product, const Workspace& workspace, int device, void* stream) {
  const Queue queue(device, stream);
  const dim3 grid(product.rows, product.count);
  return launch<open_kernel>(queue, grid, kOpenThreads, 0, EndArgs{product, workspace});
}

const char* close_product(const Product& product, const Workspace& workspace, int device, void* stream) {
  const Queue queue(device, stream);
  const dim3 grid(ceil_div(product.width, kCloseThreads), product.rows);
  return launch<close_kernel>(queue, grid, kCloseThreads, 0, EndArgs{product, workspace});
}

}  // namespace dynquant::step
