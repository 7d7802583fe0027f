// The entry points of the fused kernels, and the sum over a tiled product's splits.
#include "matmul.cuh"
#include "trellis.h"

namespace dynquant {
namespace {

constexpr int kThreads = 256;

// Adds the splits in a fixed order, so that the result never depends on timing.
template <typename T>
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ TiledArgs a, int splits) {
  const int n = a.w.n, output = 4 * (blockIdx.x * kThreads + threadIdx.x);
  await_inputs();
  if (output >= n) return;
  const Epilogue<T> epilogue(a.w, 0, a.bias, output);
  const float* from = a.partial + int64_t(blockIdx.y) * n + output;
  const int64_t stride = int64_t(a.m) * n;
  float sums[4] = {};
  if (n % 4 == 0) {
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const float4 part = *reinterpret_cast<const float4*>(from + split * stride);
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
  } else {
    for (int split = 0; split < splits; ++split) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += output + i < n ? from[split * stride + i] : 0;
    }
  }
  epilogue.apply(sums);
  store_outputs(static_cast<T*>(a.out) + int64_t(blockIdx.y) * n, output, n, sums);
}

}  // namespace

const char* decode(const Weight& w, const void* x, const void* bias, void* out, int m, const int64_t* experts,
                   int slots, int tiles, int splits, int prefetch, int arranged, Dtype dtype, int device,
                   void* stream) {
  const Queue queue(device, stream);
  DecodeArgs args{w, x, bias, out, experts, experts ? 1 : m, prefetch, dtype == Dtype::kFloat32};
  if (arranged) args.w.col_scale = nullptr, args.w.perm = nullptr;
  const DecodeShape shape{tiles, splits, slots, experts ? m / slots : 1};
  return with_bits(w.bits, [&](auto bits) { return launch_decode<bits.value>(queue, args, dtype, shape); });
}

const char* tiled(const Weight& w, const void* x, const float* factors, const void* bias, void* out,
                  float* partial, int m, const Tile* table, const int32_t* order, int tiles, int tokens,
                  int warpgroups, int splits, int prefetch, Dtype dtype, int device, void* stream) {
  const Queue queue(device, stream);
  const TiledArgs args{w, x, bias, out, partial, table, order, m, prefetch, factors, dtype};
  const TiledShape shape{tiles, tokens, warpgroups, splits};
  const char* error =
      trellis::is_trellis(w)
          ? launch_tiled_trellis(queue, args, shape)
          : with_bits(w.bits, [&](auto bits) { return launch_tiled<bits.value>(queue, args, dtype, shape); });
  if (error || !partial) return error;
  const dim3 grid(ceil_div(w.n, 4 * kThreads), m);
  return with_dtype(dtype, [&](auto type) {
    return launch<sum_kernel<decltype(type)>>(queue, grid, kThreads, 0, args, splits);
  });
}

}  // namespace dynquant
