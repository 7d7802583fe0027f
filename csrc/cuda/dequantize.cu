// Packed rows to dense rows. Writing is the cost, so neighbouring threads store neighbouring vectors.
#undef NDEBUG  // a bad row index must stop a release build too
#include <cassert>

#include "columns.cuh"
#include "trellis.h"
#include "trellis/api.h"

namespace dynquant {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;  // for each thread, all loaded before the first is decoded

template <int kBits, typename T>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(Weight w, const int64_t* rows, int64_t start, int64_t count, int spans, T* out,
                      int64_t stride) {
  const int column = 8 * (blockIdx.x % spans * kThreads + threadIdx.x);
  const int64_t first = int64_t(blockIdx.x / spans) * kRows;
  await_inputs();
  if (column >= w.k) return;
  StoredPiece<kBits> stored[kRows];
  uint32_t sources[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) sources[i] = start + min(first + i, count - 1);
  if (rows) {
    bool row_index_is_in_range = true;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = rows[min(first + i, count - 1)];
      row_index_is_in_range &= row >= 0 && row < w.experts * w.n;
      sources[i] = row;
    }
    assert(row_index_is_in_range);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) stored[i].load(w, sources[i], column);
  float values[kRows][8];
#pragma unroll
  for (int i = 0; i < kRows; ++i) stored[i].decode(w, column, values[i]);
  if (w.experts == 1) {
    const Piece piece(columns_of(w, 0), column);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first + i < count) piece.write(out + (first + i) * stride, values[i]);
    }
    return;
  }
  // Rows of a bank may differ in their columns. Shifting the registers keeps this loop rolled up.
#pragma unroll 1
  for (int64_t row = first; row < min(first + kRows, count); ++row) {
    Piece(columns_of(w, sources[0] / w.n), column).write(out + row * stride, values[0]);
#pragma unroll
    for (int i = 1; i < kRows; ++i) {
      sources[i - 1] = sources[i];
#pragma unroll
      for (int j = 0; j < 8; ++j) values[i - 1][j] = values[i][j];
    }
  }
}

}  // namespace

const char* dequantize(const Weight& w, const int64_t* rows, int64_t start, int64_t count, int arranged,
                       void* out, int64_t stride, Dtype dtype, int device, void* stream) {
  if (trellis::is_trellis(w))
    return trellis::dequantize(w, rows, start, count, out, stride, dtype, device, stream);
  const int spans = ceil_div(w.k, 8 * kThreads);
  const int64_t blocks = ceil_div(count, kRows) * spans;
  if (blocks > INT32_MAX) return "too many rows for one launch";
  Weight source = w;
  if (arranged) source.col_scale = nullptr, source.perm = nullptr;
  const Queue queue(device, stream);
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    return with_bits(w.bits, [&](auto bits) {
      return launch<dequantize_kernel<bits.value, T>>(queue, blocks, kThreads, 0, source, rows, start, count,
                                                      spans, static_cast<T*>(out), stride);
    });
  });
}

}  // namespace dynquant
