// Attention on the tensor cores, for up to eight heads of queries that share their keys.
//
// A warp takes 16 tokens at a time, straight from memory into operands. Scores are queries times keys, so
// thread (g, t) gets those of head g and tokens 2t, 2t + 1, 2t + 8 and 2t + 9. That is the second operand of
// values times weights, whose sums are of heads 2t and 2t + 1. The order of dimensions is free in both
// products.
#include "step/attend.cuh"

namespace dynquant::step {
namespace {

template <int kSize>
constexpr int kThreads = kSize > 128 ? 256 : 512;

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads<kSize>, 1)
    tiled_attend_kernel(const __grid_constant__ AttendArgs args) {
  if constexpr (kHasTensorCores<T>) {
    extern __shared__ uint4 shared[];
    const Share<T> share(args, shared);
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    share.prepare_vectors();

    uint4 queries[kSize / 32];
#pragma unroll
    for (int i = 0; i < kSize / 32; ++i) {
      const auto q =
          *reinterpret_cast<const Vector<float, 8>*>(share.query(min(g, share.heads - 1)) + 32 * i + 8 * t);
      store_vector(reinterpret_cast<T*>(queries + i), q.at);
    }
    float sums[kSize / 16][4] = {}, top = kNone, total = 0;
#pragma unroll 1
    for (int start = share.begin + 16 * warp; start < share.end; start += kThreads<kSize> / 2) {
      uint4 k[2][kSize / 32], v[4][kSize / 64];
      bool seen[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4* from = reinterpret_cast<const uint4*>(share.key(start + 8 * i + g)) + t;
#pragma unroll
        for (int j = 0; j < kSize / 32; ++j) k[i][j] = from[4 * j];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = start + i / 2 * 8 + 2 * t + i % 2;
        const uint4* from = reinterpret_cast<const uint4*>(share.value(token)) + g;
        seen[i] = share.sees(token);
#pragma unroll
        for (int j = 0; j < kSize / 64; ++j) v[i][j] = from[8 * j];
      }

      float scores[4], highest = top;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float dots[4] = {};
#pragma unroll
        for (int j = 0; j < kSize / 32; ++j) {
          mma<T>(dots, {queries[j].x, 0, queries[j].y, 0}, k[i][j].x, k[i][j].y);
          mma<T>(dots, {queries[j].z, 0, queries[j].w, 0}, k[i][j].z, k[i][j].w);
        }
        scores[2 * i] = dots[0], scores[2 * i + 1] = dots[1];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[i] = seen[i] ? capped(scores[i] * share.a.scale, share.a.cap) : -INFINITY;
        highest = fmaxf(highest, scores[i]);
      }
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 2));
      const float shrink = __expf(top - highest);
      const float shrinks[2] = {__shfl_sync(kAllLanes, shrink, 8 * t),
                                __shfl_sync(kAllLanes, shrink, 8 * t + 4)};
      top = highest, total *= shrink;
      uint32_t weights[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Pair<T> pair = make_pair<T>(__expf(scores[2 * i] - top), __expf(scores[2 * i + 1] - top));
        total += float(pair.x) + float(pair.y), weights[i] = bit_cast<uint32_t>(pair);
      }
      // Product j has two neighbouring dimensions of this thread's values as its rows g and g + 8.
#pragma unroll
      for (int j = 0; j < kSize / 16; ++j) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          words[i] = bit_cast<Vector<uint32_t, 4>>(v[i][j / 4]).at[j % 4], sums[j][i] *= shrinks[i % 2];
        }
        mma<T>(sums[j],
               {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[0], words[1], 0x7632),
                __byte_perm(words[2], words[3], 0x5410), __byte_perm(words[2], words[3], 0x7632)},
               weights[0], weights[1]);
      }
    }

    total += __shfl_xor_sync(kAllLanes, total, 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    if (t == 0 && g < share.heads) *reinterpret_cast<float2*>(share.record(g, warp) + kSize) = {top, total};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * t + i >= share.heads) break;
      float* record = share.record(2 * t + i, warp) + 8 * g;
#pragma unroll
      for (int j = 0; j < kSize / 16; j += 2) {
        *reinterpret_cast<float4*>(record + j / 4 * 64 + j % 4 * 2) = {sums[j][i], sums[j][2 + i],
                                                                       sums[j + 1][i], sums[j + 1][2 + i]};
      }
    }
    share.finish();
  } else {
    __trap();
  }
}

}  // namespace

const char* launch_tiled_attention(const Queue& queue, const AttendArgs& args, dim3 grid) {
  const auto run = [&](auto type) -> const char* {
    using T = decltype(type);
    const int size = args.attend.head_size;
    if (size == 64) return launch_attention<tiled_attend_kernel<T, 64>, T>(queue, args, grid, kThreads<64>);
    if (size == 128)
      return launch_attention<tiled_attend_kernel<T, 128>, T>(queue, args, grid, kThreads<128>);
    if (size == 256)
      return launch_attention<tiled_attend_kernel<T, 256>, T>(queue, args, grid, kThreads<256>);
    return "the tiled attention kernel takes heads of 64, 128 or 256";
  };
  return args.attend.dtype == Dtype::kFloat16 ? run(half{}) : run(bfloat16{});
}

}  // namespace dynquant::step
