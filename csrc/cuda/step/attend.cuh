// What the two attention kernels share. Each does the norms of queries and keys, the rotation, the write to
// the cache and attention. Every warp keeps a running softmax over the tokens that it sees. A long cache is
// split among blocks, and the last to finish adds up their results in a fixed order.
#pragma once

#include "step/common.cuh"

namespace dynquant::step {

constexpr int kMaxHeadSize = 256, kMaxGroup = 8;
constexpr float kNone = -1e30f;  // the largest score before there is any

struct AttendArgs {
  Attend attend;
  const int32_t* index;
  float* partial;
  int32_t* arrivals;
  int group;  // heads of queries in a block
  int parts;  // blocks that share a head of keys
};

const char* launch_tiled_attention(const Queue& queue, const AttendArgs& args, dim3 grid);

// A record is a head's sums, then its top score, its total weight and padding.
__host__ __device__ constexpr int record_size(int head_size) { return head_size + 4; }

// Shared memory: this, and then a record for each head and warp.
template <typename T>
struct alignas(16) Prepared {
  float vectors[kMaxGroup + 2][kMaxHeadSize];  // the key, the value and the queries
  T fresh[2][kMaxHeadSize];
  bool is_last;
};

// One warp normalises and rotates a vector into shared memory. Lanes hold every 32nd dimension.
__device__ __forceinline__ void prepare(const Attend& a, const float* from, const Norm& norm,
                                        const float* rotary, float* to) {
  constexpr int kEach = kMaxHeadSize / 32;
  const int lane = threadIdx.x % 32, half_turn = a.rotated / 2;
  float values[kEach], gains[kEach], cosines[kEach], sines[kEach], squares = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int d = lane + 32 * i;
    const bool turns = rotary && d < a.rotated;
    gains[i] = d < a.head_size ? column_gain(norm, d) : 0;
    cosines[i] = turns ? rotary[d] : 1, sines[i] = turns ? rotary[a.rotated + d] : 0;
  }
  await_inputs();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    values[i] = lane + 32 * i < a.head_size ? from[lane + 32 * i] : 0;
    squares = fmaf(values[i], values[i], squares);
  }
  const float gain = norm.weight.data ? row_gain(norm, warp_sum(squares), a.head_size) : 1;
#pragma unroll
  for (int i = 0; i < kEach; ++i) to[lane + 32 * i] = values[i] *= gain * gains[i];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int d = lane + 32 * i;
    if (rotary && d < a.rotated) {
      values[i] =
          values[i] * cosines[i] + (d < half_turn ? -to[d + half_turn] : to[d - half_turn]) * sines[i];
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kEach; ++i) to[lane + 32 * i] = values[i];
}

__device__ __forceinline__ float capped(float score, float cap) {
  return cap ? cap - __fdividef(2 * cap, __expf(__fdividef(2 * score, cap)) + 1) : score;
}

// Joins up to 32 records, which are `stride` floats apart, for four dimensions in each lane of a warp.
template <bool kGlobal>
__device__ __forceinline__ void join_records(const float* records, int count, int stride, int size, int d,
                                             float4& sums, float2& weight) {
  const auto load = [](const auto* from) { return kGlobal ? __ldcg(from) : *from; };
  const int lane = threadIdx.x % 32;
  const float2 own =
      lane < count ? load(reinterpret_cast<const float2*>(records + lane * stride + size)) : float2{kNone, 0};
  sums = {};
  float share = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += 8) {
    float4 parts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      parts[i] = load(reinterpret_cast<const float4*>(records + min(first + i, count - 1) * stride + d));
    }
    if (first == 0) {
      weight.x = warp_max(own.x), share = lane < count ? __expf(own.x - weight.x) : 0;
      weight.y = warp_sum(own.y * share);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float by = __shfl_sync(kAllLanes, share, first + i);
      sums = {fmaf(parts[i].x, by, sums.x), fmaf(parts[i].y, by, sums.y), fmaf(parts[i].z, by, sums.z),
              fmaf(parts[i].w, by, sums.w)};
    }
  }
}

// One block's heads and tokens. Blocks are (split, heads, row).
template <typename T>
struct Share {
  const AttendArgs& args;
  const Attend& a;
  Prepared<T>& prepared;
  int size, row, key_head, skipped, heads, first_head;
  int step, newest, begin, end;
  T *keys, *values;

  // The index, the rotary table and earlier tokens were written before this step began.
  __device__ __forceinline__ Share(const AttendArgs& args, void* shared)
      : args(args), a(args.attend), prepared(*static_cast<Prepared<T>*>(shared)) {
    const int sharing = a.heads / a.key_heads;
    size = a.head_size, row = blockIdx.z, step = *args.index, newest = a.held + step;
    key_head = blockIdx.y / args.parts, skipped = blockIdx.y % args.parts * args.group;
    heads = min(args.group, sharing - skipped), first_head = key_head * sharing + skipped;
    const int oldest = a.window ? max(0, newest + 1 - a.window) : 0;
    const int each = ceil_div(newest + 1 - oldest, gridDim.x);
    begin = oldest + blockIdx.x * each, end = min(newest + 1, begin + each);
    const int64_t cached = (int64_t(row) * a.key_heads + key_head) * a.capacity * size;
    keys = static_cast<T*>(a.keys) + cached, values = static_cast<T*>(a.values) + cached;
    if (threadIdx.x >= blockDim.x - 2 && !skipped && begin < end) {
      prefetch((threadIdx.x % 2 ? values : keys) + int64_t(begin) * size, (end - begin) * size * sizeof(T));
    }
  }

  __device__ __forceinline__ void prepare_vectors() const {
    const float* qkv = a.qkv + int64_t(row) * (a.heads + 2 * a.key_heads) * size;
    const float* rotary = a.rotary ? a.rotary + (int64_t(step) * a.rows + row) * 2 * a.rotated : nullptr;
#pragma unroll 1
    for (int i = threadIdx.x / 32; i < heads + 2; i += blockDim.x / 32) {
      const int head = i < 2 ? a.heads + i * a.key_heads + key_head : first_head + i - 2;
      const Norm norm = i == 0 ? a.key_norm : i == 1 ? Norm{} : a.query_norm;
      prepare(a, qkv + head * size, norm, i == 1 ? nullptr : rotary, prepared.vectors[i]);
      for (int d = threadIdx.x % 32; i < 2 && d < size; d += 32) {
        prepared.fresh[i][d] = T(prepared.vectors[i][d]);
        if (!skipped && !blockIdx.x) (i ? values : keys)[int64_t(newest) * size + d] = prepared.fresh[i][d];
      }
    }
    await_inputs();
    __syncthreads();
  }

  __device__ __forceinline__ const float* query(int head) const { return prepared.vectors[2 + head]; }

  __device__ __forceinline__ bool sees(int token) const {
    return token < end && (!a.mask || token >= a.held || a.mask[int64_t(row) * a.held + token]);
  }

  // A token that is not in the cache gives the new key or value.
  __device__ __forceinline__ const T* key(int token) const {
    return token < min(end, newest) ? keys + int64_t(token) * size : prepared.fresh[0];
  }

  __device__ __forceinline__ const T* value(int token) const {
    return token < min(end, newest) ? values + int64_t(token) * size : prepared.fresh[1];
  }

  __device__ __forceinline__ float* record(int head, int warp) const {
    return reinterpret_cast<float*>(&prepared + 1) + (head * (blockDim.x / 32) + warp) * record_size(size);
  }

  // From every warp's records to the output. A warp takes 128 dimensions of a head.
  __device__ __forceinline__ void finish() const {
    const int64_t first = int64_t(row) * a.heads + first_head;
    const int splits = gridDim.x, warps = blockDim.x / 32, halves = ceil_div(size, 128),
              stride = record_size(size);
    const auto each_part = [&](auto body) {
#pragma unroll 1
      for (int i = threadIdx.x / 32; i < heads * halves; i += warps) {
        const int d = (i & (halves - 1)) * 128 + threadIdx.x % 32 * 4;
        body(i >> (halves - 1), min(d, size - 4), d < size);
      }
    };
    const auto store = [&](int head, int d, float4 sums, float total) {
      const float by = 1 / total;
      *reinterpret_cast<float4*>(a.out + (first + head) * size + d) = {sums.x * by, sums.y * by, sums.z * by,
                                                                       sums.w * by};
    };
    float4 sums;
    float2 weight;
    __syncthreads();
    each_part([&](int head, int d, bool exists) {
      join_records<false>(record(head, 0), warps, stride, size, d, sums, weight);
      if (!exists) return;
      if (splits == 1) return store(head, d, sums, weight.y);
      float* to = args.partial + ((first + head) * splits + blockIdx.x) * stride;
      *reinterpret_cast<float4*>(to + d) = sums;
      if (d == 0) *reinterpret_cast<float2*>(to + size) = weight;
    });
    if (splits == 1) return;
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      prepared.is_last =
          atomicInc(reinterpret_cast<unsigned*>(args.arrivals + first), splits - 1) == splits - 1;
      __threadfence();
    }
    __syncthreads();
    if (!prepared.is_last) return;
    each_part([&](int head, int d, bool exists) {
      join_records<true>(args.partial + (first + head) * splits * stride, splits, stride, size, d, sums,
                         weight);
      if (exists) store(head, d, sums, weight.y);
    });
  }
};

template <auto kKernel, typename T>
const char* launch_attention(const Queue& queue, const AttendArgs& args, dim3 grid, int threads) {
  const int records = args.group * threads / 32 * record_size(args.attend.head_size);
  return launch<kKernel>(queue, grid, threads, sizeof(Prepared<T>) + 4 * records, args);
}

}  // namespace dynquant::step
