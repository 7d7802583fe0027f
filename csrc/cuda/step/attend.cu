// Attention without tensor cores, with one head of queries in a block. A few lanes share a cached token, with
// eight of its dimensions each.
#include "step/attend.cuh"

namespace dynquant::step {
namespace {

constexpr int kThreads = 512;

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) attend_kernel(const __grid_constant__ AttendArgs args) {
  constexpr int kDepth = 12 / sizeof(T);  // tokens in flight for each thread
  extern __shared__ uint4 shared[];
  const Share<T> share(args, shared);
  const int size = share.size, lane = threadIdx.x % 32, shift = 32 - __clz(size / 8 - 1), lanes = 1 << shift;
  const int own = 8 * (lane & (lanes - 1)), d = min(own, size - 8), at_once = kThreads >> shift;
  Eight<T> k[kDepth] = {}, v[kDepth] = {};
  bool seen[kDepth];
  // The first tokens are asked for before the queries exist.
  const auto fetch = [&](int start) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int token = start + i * at_once + (threadIdx.x >> shift);
      if (token < min(share.end, share.newest))
        k[i].load(share.keys + d, token * size), v[i].load(share.values + d, token * size);
      seen[i] = share.sees(token);
    }
  };
  fetch(share.begin);
  share.prepare_vectors();

  float query[8], sums[8] = {}, top = kNone, total = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) query[i] = own < size ? share.query(0)[d + i] * share.a.scale : 0;
  const auto raise = [&](float to) {
    const float shrink = __expf(top - to);
    top = to, total *= shrink;
#pragma unroll
    for (float& sum : sums) sum *= shrink;
  };
#pragma unroll 1
  for (int start = share.begin; start < share.end; start += kDepth * at_once) {
    if (start > share.begin) fetch(start);
    float scores[kDepth] = {}, highest = top;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (start + i * at_once + (threadIdx.x >> shift) != share.newest) continue;
      k[i].load(share.prepared.fresh[0], d), v[i].load(share.prepared.fresh[1], d);
    }
#pragma unroll
    for (int i = 0; i < kDepth * 8; ++i) scores[i / 8] = fmaf(query[i % 8], k[i / 8][i % 8], scores[i / 8]);
#pragma unroll 1
    for (int distance = lanes / 2; distance; distance /= 2) {
#pragma unroll
      for (float& score : scores) score += __shfl_xor_sync(kAllLanes, score, distance);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      scores[i] = capped(scores[i], share.a.cap);
      if (seen[i]) highest = fmaxf(highest, scores[i]);
    }
    raise(highest);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (!seen[i]) continue;
      const float weight = __expf(scores[i] - top);
      total += weight;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(weight, v[i][j], sums[j]);
    }
  }

#pragma unroll 1
  for (int distance = lanes; distance < 32; distance *= 2) {
    raise(fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance)));
    total += __shfl_xor_sync(kAllLanes, total, distance);
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  float* record = share.record(0, threadIdx.x / 32);
  if (lane == 0) record[size] = top, record[size + 1] = total;
  if (8 * lane < size) store_vector(record + d, sums);
  share.finish();
}

}  // namespace

const char* attend(const Attend& a, const int32_t* index, int group, int splits, float* partial,
                   int32_t* arrivals, int device, void* stream) {
  const Queue queue(device, stream);
  const int heads = std::max(1, group);
  const AttendArgs args{a, index, partial, arrivals, heads, ceil_div(a.heads / a.key_heads, heads)};
  const dim3 grid(splits, a.key_heads * args.parts, a.rows);
  if (group) return launch_tiled_attention(queue, args, grid);
  return with_dtype(a.dtype, [&](auto type) {
    return launch_attention<attend_kernel<decltype(type)>, decltype(type)>(queue, args, grid, kThreads);
  });
}

}  // namespace dynquant::step
