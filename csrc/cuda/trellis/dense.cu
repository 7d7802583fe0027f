// The kernels that write dense rows through the rotation: of weights, or of routed activations.
#undef NDEBUG  // a bad row index must stop a release build too
#include <cassert>

#include "columns.cuh"
#include "trellis/api.h"
#include "trellis/levels.cuh"
#include "trellis/rotation.cuh"

namespace dynquant::trellis {
namespace {

constexpr int kWarps = 4;
constexpr int kRows = 8;  // for each warp, which loads one while it works on the one before

__device__ __forceinline__ Columns scaled_columns(const Weight& w, uint32_t expert) {
  return {columns_of(w, expert).scale, nullptr, w.k};
}

// For `spans` spans from `first_span`. Threads are (lane, warp), and warps are (span and rows).
template <typename T, bool kOverlaps>
__global__ void __launch_bounds__(32 * kWarps)
    dequantize_kernel(Weight w, const int64_t* rows, int64_t start, int64_t count, int first_span,
                      uint32_t spans, T* out, int64_t stride) {
  const uint32_t warp = blockIdx.x * kWarps + uniform(threadIdx.y), index = first_span + warp % spans;
  const int64_t first = int64_t(warp / spans) * kRows;
  const int column = index * kSpan + lane_column();
  await_inputs();
  if (first >= count) return;
  const int own = min(count - first, int64_t(kRows));
  uint32_t sources = start + first + threadIdx.x;  // one in each lane
  if (rows && threadIdx.x < own) {
    const int64_t row = rows[first + threadIdx.x];
    const bool row_index_is_in_range = row >= 0 && row < w.experts * w.n;
    assert(row_index_is_in_range);
    sources = row;
  }
  uint32_t next = __shfl_sync(kAllLanes, sources, 0);
  StreamPiece stored;
  stored.load(w, next, column);
  Piece piece(scaled_columns(w, 0), column);
  out += first * stride;
#pragma unroll 1
  for (int i = 1; i <= own; ++i, out += stride) {
    const uint32_t row = next;
    float values[8];
    stored.decode(w, column, values);
    next = __shfl_sync(kAllLanes, sources, i);
    if (i < own) stored.load(w, next, column);
    if (w.experts > 1) piece = Piece(scaled_columns(w, row / w.n), column);
    if constexpr (kOverlaps) {
      rotate_span<true>(w.k, index, values, [&](int at, float (&others)[8]) {
        StreamPiece other;
        other.load(w, row, at);
        other.decode(w, at, others);
      });
    } else {
      hadamard(values, kSpan);
    }
    piece.write(out, values);
  }
}

// Threads are (lane, warp), and blocks are (pair, spans).
template <typename T, bool kTransposed>
__global__ void __launch_bounds__(32 * kWarps)
    rotate_kernel(Weight w, const T* x, T* out, const int64_t* experts, int slots) {
  const int index = blockIdx.y * kWarps + uniform(threadIdx.y), column = index * kSpan + lane_column();
  await_inputs();
  if (index * kSpan >= w.k) return;
  // For an index outside the bank, `grouped` gives zeros whatever the scale.
  const Columns scaled = scaled_columns(w, min(uint64_t(experts[blockIdx.x]), uint64_t(w.experts - 1)));
  const Columns plain{nullptr, nullptr, w.k};
  const auto read = [&](int at, float (&values)[8]) {
    Piece(kTransposed ? plain : scaled, at).read(x + int64_t(blockIdx.x / slots) * w.k, values);
  };
  float values[8];
  read(column, values);
  rotate_span<kTransposed>(w.k, index, values, read);
  Piece(kTransposed ? scaled : plain, column).write(out + int64_t(blockIdx.x) * w.k, values);
}

}  // namespace

const char* dequantize(const Weight& w, const int64_t* rows, int64_t start, int64_t count, void* out,
                       int64_t stride, Dtype dtype, int device, void* stream) {
  // The overlapping transform takes twice the registers, so its spans have a launch of their own.
  const int spans = ceil_div(w.k, kSpan), plain = w.k % kSpan ? std::max(spans - 2, 0) : spans;
  if (ceil_div(count, kRows) * spans > INT32_MAX) return "too many rows for one launch";
  const Queue queue(device, stream);
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](auto overlaps, int first, uint32_t some) -> const char* {
      if (!some) return nullptr;
      const int blocks = ceil_div(ceil_div(count, kRows) * some, kWarps);
      return launch<dequantize_kernel<T, overlaps.value>>(queue, blocks, dim3(32, kWarps), 0, w, rows, start,
                                                          count, first, some, static_cast<T*>(out), stride);
    };
    const char* error = run(std::false_type{}, 0, plain);
    return error ? error : run(std::true_type{}, plain, spans - plain);
  });
}

const char* rotate(const Weight& w, const void* x, void* out, const int64_t* experts, int pairs, int slots,
                   int transposed, Dtype dtype, int device, void* stream) {
  const Queue queue(device, stream);
  const dim3 grid(pairs, ceil_div(w.k, kSpan * kWarps));
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](auto flag) {
      return launch<rotate_kernel<T, flag.value>>(queue, grid, dim3(32, kWarps), 0, w,
                                                  static_cast<const T*>(x), static_cast<T*>(out), experts,
                                                  slots);
    };
    return transposed ? run(std::true_type{}) : run(std::false_type{});
  });
}

}  // namespace dynquant::trellis
