// The product for tens to hundreds of tokens: a pipeline of asynchronous copies that feeds the tensor cores.
//
// A block multiplies one tile of tokens by 16 rows for each of its warps. It shares x; each warp copies its
// own packed weights and decodes them into the registers that are the first operand of `wgmma` on Hopper, and
// of `mma` elsewhere. Both want the same fragments: thread (g, t) holds quads 2t and 2t + 1 of rows g and g
// + 8.
#pragma once

#include "matmul.cuh"

namespace dynquant {

// Copies run two steps ahead. `wgmma` is still reading the step before, so with it x needs a fourth slot.
constexpr int kAhead = 2, kWeightSlots = kAhead + 1;

// A step of one warp's weights. The padding spreads eight rows over all banks.
template <int kBits>
struct alignas(16) WeightSlot {
  uint32_t codes[16][kBits == 8 ? 40 : 4 * (kBits | 1)];
};

// A step of x, as two halves of 64 columns. Piece p of a token is at p ^ (token % 8), as `wgmma` defines it.
template <int kTokens>
struct TokenSlot {
  uint4 pieces[2][kTokens][8];
};

// Brings one warp's weights into shared memory, and from there into fragments.
template <int kBits, typename T>
class WeightStream {
 public:
  static constexpr bool kIsAffine = true;

  __device__ __forceinline__ WeightStream(const Weight& w, int expert, int first_row,
                                          WeightSlot<kBits>* slots)
      : w_(w), t_(held(threadIdx.x % 4)) {
    const int g = threadIdx.x % 32 / 4;
    slots_ = held_shared(reinterpret_cast<WeightSlot<kBits>*>(slots->codes[g]));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = expert * w.n + min(first_row + g + 8 * i, w.n - 1);
      codes_[i] = held_global(reinterpret_cast<const Words*>(row_codes(w, row) + 4 * t_));
      groups_[i] = held_global(row_groups(w, row));
    }
  }

  // Past the end of a row the slot keeps stale codes, which get a real grid and meet zeros in x.
  __device__ __forceinline__ void fetch(uint32_t step, int slot) const {
    const int row_words = w_.blocks * kBits, words = min(row_words - int(step) * 4 * kBits, 4 * kBits);
    if (kBits % 4 != 0 && row_words % 4 != 0) {
#pragma unroll 1
      for (int word = t_; word < words; word += 4) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          copy_4(slots_[slot].codes[8 * i] + word, codes_[i][step] + (word - 4 * t_));
      }
      return;
    }
#pragma unroll
    for (int word = 0; word < 4 * kBits; word += 16) {
      if (word + 4 * t_ >= words) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) copy_16(slots_[slot].codes[8 * i] + 4 * t_ + word, codes_[i][step] + word);
    }
  }

  // Each thread of a group of four looks after the groups of one block, a step ahead.
  __device__ __forceinline__ void fetch_groups(uint32_t step) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      next_[i] = load_group(w_, group_of(w_, groups_[i], min(4 * step + t_, w_.blocks - 1)));
  }

  __device__ __forceinline__ void open(uint32_t step) {
    grids_ = make_grids<kBits, T>(next_, w_.wide);
    fetch_groups(step + 1);
  }

  // The two fragments of a block of the open step.
  __device__ __forceinline__ void decode(int slot, int block, uint4* fragments) const {
    constexpr int kLow = low_plane(kBits), kHigh = high_plane(kBits);
    Block<kBits> own[2];
    const auto from_owner = [&](Pair<T> pair) {
      return bit_cast<Pair<T>>(__shfl_sync(kAllLanes, bit_cast<uint32_t>(pair), block, 4));
    };
    const Grids<T> grids{from_owner(grids_.scales), from_owner(grids_.offsets), from_owner(grids_.zeros)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t* words = slots_[slot].codes[8 * i] + block * kBits;
      own_quads<kLow>(words, own[i].words);
      if constexpr (kHigh > 0) own_quads<kHigh>(words + kLow, own[i].words + kLow);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto pair = [&](int row, int u) { return weight_pair(own, grids, row, h, u); };
      fragments[h] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }
  }

 private:
  using Words = uint32_t[4 * kBits];  // of a row's step

  // Moves this thread's quads of a plane to where quads 0 and 1 would be.
  template <int kWidth>
  __device__ __forceinline__ void own_quads(const uint32_t* plane, uint32_t* own) const {
    if constexpr (kWidth == 8) {
      const uint2 words = reinterpret_cast<const uint2*>(plane)[t_];
      own[0] = words.x, own[1] = words.y;
    } else {
      own[0] = plane[kWidth == 4 ? t_ : kWidth == 2 ? t_ >> 1 : 0] >> 2 * (t_ * kWidth & 3);
    }
  }

  const Weight& w_;
  const int t_;
  WeightSlot<kBits>* slots_;  // shifted to row g
  const Words* codes_[2];     // shifted to this thread's first 16 bytes
  const uint8_t* groups_[2];
  uint32_t next_[2];
  Grids<T> grids_;
};

// Brings a tile of x into shared memory, with eight neighbouring threads for each token. Tokens past `count`
// keep stale values, which only reach sums that are never stored.
template <typename T, int kTokens>
class TokenStream {
 public:
  __device__ __forceinline__ TokenStream(const T* x, int stride, int count, TokenSlot<kTokens>* slots) {
    const int token = threadIdx.x / 8, piece = threadIdx.x % 8;
    from_ = held_global(x + token * stride + 8 * piece);
    to_ = held_shared(&slots->pieces[0][token][(piece ^ token) % 8]);
    tokens_ = held(count - token), columns_ = held(stride - 8 * piece), jump_ = stride * (blockDim.x / 8);
  }

  __device__ __forceinline__ void fetch(uint32_t step, int slot) const {
    const T* from = from_ + uint64_t(step) * kStep;
    uint4* to = to_ + slot * 16 * kTokens;
    const int columns = columns_ - step * kStep;
#pragma unroll 1
    for (int tokens = tokens_; tokens > 0; tokens -= blockDim.x / 8, from += jump_, to += blockDim.x) {
      copy_16(to, from, columns > 0);
      copy_16(to + 8 * kTokens, from + 64, columns > 64);
    }
  }

 private:
  const T* from_;
  uint4* to_;
  int tokens_, columns_;
  uint32_t jump_;
};

// Adds one half of a step. With `wgmma` it returns while that half is in flight and `fragments` are in use.
template <typename T, int kTokens>
__device__ __forceinline__ void multiply_half(const uint4 (&fragments)[4], const uint4 (&x)[kTokens][8],
                                              float (&sums)[kTokens / 2]) {
#if DYNQUANT_WGMMA
  begin_wgmma();
#pragma unroll
  for (int i = 0; i < 4; ++i) wgmma<T, kTokens>(sums, fragments[i], swizzled_tile(x) + 2 * i);
  commit_wgmma();
  await_wgmma<1>();
#else
  const int token = threadIdx.x % 8, piece = threadIdx.x % 32 / 8;
#pragma unroll
  for (int block = 0; block < 2; ++block) {
#pragma unroll
    for (int octet = 0; octet < kTokens / 8; ++octet) {
      const uint4 b = load_matrices(&x[8 * octet + token][(4 * block + piece) ^ token]);
      mma<T>(sums + 4 * octet, fragments[2 * block], b.x, b.y);
      mma<T>(sums + 4 * octet, fragments[2 * block + 1], b.z, b.w);
    }
  }
#endif
}

// Turns the sums around in shared memory, so that neighbouring threads store neighbouring outputs.
template <typename T, int kTokens, bool kHasFactors = false>
__device__ __forceinline__ void store_tile(const TiledArgs& a, const Tile& tile, int first_row,
                                           const float (&sums)[kTokens / 2], float* turned) {
  const int rows = blockDim.x / 2, stride = rows + 4, n = a.w.n;
  float* own = turned + 2 * (threadIdx.x % 4) * stride + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) own[(i / 4 * 8 + i % 2) * stride + (i & 2) * 4] = sums[i];
  const int row = threadIdx.x % (rows / 4) * 4, output = first_row + row;
  const Epilogue<T> epilogue(a.w, tile.expert, a.bias, output);
  __syncthreads();
  if (output >= n) return;
#pragma unroll 2
  for (int token = threadIdx.x / (rows / 4); token < tile.count; token += 8) {
    auto values = *reinterpret_cast<const Vector<float, 4>*>(turned + token * stride + row);
    const int64_t place = a.order ? a.order[tile.start + token] : tile.start + token;
    if constexpr (kHasFactors) {
#pragma unroll
      for (float& value : values.at) value *= a.factors[tile.start + token];
    }
    if (a.partial) {
      store_outputs(a.partial + (int64_t(blockIdx.y) * a.m + place) * n, output, n, values.at);
    } else {
      epilogue.apply(values.at);
      store_outputs(static_cast<T*>(a.out) + place * n, output, n, values.at);
    }
  }
}

// Blocks are (rows and tile, split). A trellis brings its own `Weights`, and its `kBits` only sizes the
// slots.
template <int kBits, typename T, int kTokens, typename Weights>
__global__ void __launch_bounds__(512, 1) tiled_kernel(const __grid_constant__ TiledArgs a) {
  if constexpr (kArchitecture >= 80) {
    extern __shared__ __align__(1024) uint8_t shared[];
    constexpr int kTokenSlots = kWeightSlots + DYNQUANT_WGMMA;
    const Weight& w = a.w;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, index = blockIdx.x / a.row_blocks;
    const int first_row = blockIdx.x % a.row_blocks * (blockDim.x / 2), warp_row = first_row + 16 * warp;
    const int steps = ceil_div(w.blocks, 4), first = steps * blockIdx.y / gridDim.y;
    int last = steps * (blockIdx.y + 1) / gridDim.y;

    if (a.prefetch && index == 0 && lane < 16 && warp_row + lane < w.n) {
      const int bits = Weights::kIsAffine ? kBits : w.bits,
                words = (min(last * 4, w.blocks) - first * 4) * bits;
      prefetch(row_codes(w, warp_row + lane) + first * 4 * bits, min(a.prefetch, 4 * words));
      if (Weights::kIsAffine && lane == 0 && blockIdx.y == 0)
        prefetch_groups(w, warp_row, min(16, w.n - warp_row));
    }
    await_inputs();

    Tile tile = a.table ? a.table[index] : Tile{0, index * kTokens, min(kTokens, a.m - index * kTokens)};
    if (tile.count == 0) return;
    if (tile.expert == w.experts) tile.expert = last = 0;

    auto* x_slots = reinterpret_cast<TokenSlot<kTokens>*>(shared);
    auto* weight_slots = reinterpret_cast<WeightSlot<kBits>*>(x_slots + kTokenSlots) + warp * kWeightSlots;
    const int stride = ceil_div(w.k, 8) * 8;
    const T* x = static_cast<const T*>(a.x) + int64_t(tile.start) * stride;
    const TokenStream<T, kTokens> tokens(x, stride, tile.count, x_slots);
    Weights weights(w, tile.expert, warp_row, weight_slots);
    const auto fetch = [&](uint32_t step, int weight_slot) {
      if (step < last) {
        weights.fetch(step, weight_slot);
        tokens.fetch(step, DYNQUANT_WGMMA ? step % kTokenSlots : weight_slot);
      }
      commit_copies();
    };
    weights.fetch_groups(first);
#pragma unroll 1
    for (int i = 0; i < kAhead; ++i) fetch(first + i, i);

    float sums[kTokens / 2] = {};
    int slot = 0, free_slot = kAhead;
#pragma unroll 1
    for (uint32_t step = first; step < last; ++step) {
      const auto& pieces = x_slots[DYNQUANT_WGMMA ? step % kTokenSlots : slot].pieces;
      uint4 fragments[2][4];
      await_copies<kAhead - 1>();
#if DYNQUANT_WGMMA
      publish_copies();
#endif
      __syncthreads();
      weights.open(step);
      weights.decode(slot, 0, fragments[0]);
      weights.decode(slot, 1, fragments[0] + 2);
      multiply_half<T>(fragments[0], pieces[0], sums);
      fetch(step + kAhead, free_slot);
      weights.decode(slot, 2, fragments[1]);
      weights.decode(slot, 3, fragments[1] + 2);
      multiply_half<T>(fragments[1], pieces[1], sums);
      free_slot = slot, slot = slot == kAhead ? 0 : slot + 1;
    }
#if DYNQUANT_WGMMA
    await_wgmma<0>();
#pragma unroll
    for (float& sum : sums) pin(sum);
#endif
    __syncthreads();
    float* turned = reinterpret_cast<float*>(shared);
    if constexpr (Weights::kIsAffine) {
      store_tile<T, kTokens>(a, tile, first_row, sums, turned);
    } else if (a.dtype == Dtype::kFloat32) {
      store_tile<float, kTokens, true>(a, tile, first_row, sums, turned);
    } else if (a.dtype == Dtype::kFloat16) {
      store_tile<half, kTokens, true>(a, tile, first_row, sums, turned);
    } else {
      store_tile<bfloat16, kTokens, true>(a, tile, first_row, sums, turned);
    }
  } else {
    __trap();
  }
}

template <int kBits, typename T, int kTokens, typename Weights = WeightStream<kBits, T>>
const char* launch_tiles(const Queue& queue, TiledArgs a, TiledShape shape) {
  const auto shared = [&] {
    const int x_bytes = (kWeightSlots + (queue.architecture == 90)) * sizeof(TokenSlot<kTokens>);
    const int weight_bytes = 4 * shape.warpgroups * kWeightSlots * sizeof(WeightSlot<kBits>);
    return std::max(x_bytes + weight_bytes, 4 * kTokens * (64 * shape.warpgroups + 4));
  };
  while (shape.warpgroups > 1 && shared() > queue.shared_limit) shape.warpgroups /= 2;
  a.row_blocks = ceil_div(a.w.n, 64 * shape.warpgroups);
  if (int64_t(a.row_blocks) * shape.tiles > INT32_MAX) return "the product is too large for one launch";
  const dim3 grid(a.row_blocks * shape.tiles, shape.splits);
  // Blocks that start while the previous kernel runs would pile up on its idle multiprocessors, given the
  // room.
  const int each = ceil_div(int64_t(grid.x) * grid.y, queue.multiprocessors);
  const int bytes = std::max(shared(), std::min(queue.shared_limit, queue.shared_limit / (each + 1) + 1024));
  return launch<tiled_kernel<kBits, T, kTokens, Weights>>(queue, grid, 128 * shape.warpgroups, bytes, a);
}

template <int kBits>
const char* launch_tiled(const Queue& queue, TiledArgs a, Dtype dtype, TiledShape shape) {
  const auto run = [&](auto type) {
    using T = decltype(type);
    if (shape.tokens == 32) return launch_tiles<kBits, T, 32>(queue, a, shape);
    if (shape.tokens == 64) return launch_tiles<kBits, T, 64>(queue, a, shape);
    return launch_tiles<kBits, T, 128>(queue, a, shape);
  };
  return dtype == Dtype::kFloat16 ? run(half{}) : run(bfloat16{});
}

}  // namespace dynquant
