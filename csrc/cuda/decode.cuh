// The product for up to 16 tokens, where reading the weights is the cost.
//
// Weights are the 16-row operand of the tensor core and tokens the 8-column one. A warp owns 16 rows and
// every `splits`-th turn of K, which is one or two steps. In a step, thread (g, t) loads block t of rows g
// and g + 8 straight into registers: the order along K is free inside a product, so it only has to read the
// same 32 columns of x. A block stages x in shared memory once for all its rows, and adds up its warps there
// at the end.
#pragma once

#include "multiplier.cuh"
#include "narrowing.cuh"

namespace dynquant {

// The most warps in a block, and the steps that a warp loads in one turn. Together they take all the
// registers.
constexpr int kDecodeWarps = 16;
template <int kBits>
constexpr int kDecodeDepth = kBits < 6 ? 2 : 1;

// A block on its way from memory. Every load costs the L1 cache a cycle for each row that it touches, so a
// block of 3, 5 or 6 words comes as vectors and one half vector, which is first or last according to its
// address.
template <int kBits>
struct LoadedBlock {
  static constexpr int kHalf = kBits == 6 ? 2 : kBits % 2, kBulk = kBits - kHalf;
  static constexpr int kVector = kHalf ? 2 * kHalf : kBits == 2 ? 2 : 4;
  uint32_t words[kBits];  // the half vector last

  __device__ __forceinline__ void load(const uint32_t* from, const uint32_t* rest) {
#pragma unroll
    for (int i = 0; i < kBulk; i += kVector) load_words<kVector>(words + i, from + i);
    if constexpr (kHalf > 0) load_words<kHalf>(words + kBulk, rest);
  }

  __device__ __forceinline__ Block<kBits> block(bool odd) const {
    Block<kBits> block;
#pragma unroll
    for (int i = 0; i < kBits; ++i) block.words[i] = odd ? words[(i + kBulk) % kBits] : words[i];
    return block;
  }
};

template <int kBits>
struct DecodeStep {
  LoadedBlock<kBits> blocks[2];
  uint32_t groups[2];
};

template <int kBits>
using Turn = DecodeStep<kBits>[kDecodeDepth<kBits>];

// Loads one thread's blocks of two rows, a turn at a time: from `first`, and none from `end` on.
template <int kBits>
class BlockStream {
 public:
  __device__ __forceinline__ BlockStream(const Weight& w, uint32_t row, int gap, int first, int end)
      : w_(w), next_(first), end_(held(end)), gap_(held(gap)) {
    constexpr int kHalf = LoadedBlock<kBits>::kHalf;
    // The same for all the blocks of a thread, which are an even number of blocks and of rows apart.
    const bool odd = kHalf && ((size_t(row_codes(w, row)) >> (1 + kHalf)) + first) % 2;
    codes_ = held_global(row_codes(w, row) + (odd ? kHalf : 0)), groups_ = held_global(row_groups(w, row));
    rest_offset_ = kHalf ? held(odd ? -4 * kHalf : 4 * (kBits - kHalf)) : 0;
  }

  // Past the end, a step keeps stale weights, which are finite and meet zeros in x.
  __device__ __forceinline__ void fetch(Turn<kBits>& turn) {
    const uint32_t* first = advance(codes_, next_, 4 * kBits);
    const uint32_t* codes[2] = {first, advance(first, gap_, 4 * kBits * w_.blocks)};
    const uint32_t* rests[2] = {advance(codes[0], rest_offset_), advance(codes[1], rest_offset_)};
#pragma unroll
    for (int i = 0; i < kDecodeDepth<kBits>; ++i) {
      if (next_ + 4 * i >= end_) break;
      const uint8_t* group = group_of(w_, groups_, next_ + 4 * i);
      turn[i].blocks[0].load(codes[0] + 4 * i * kBits, rests[0] + 4 * i * kBits);
      turn[i].blocks[1].load(codes[1] + 4 * i * kBits, rests[1] + 4 * i * kBits);
      turn[i].groups[0] = load_group(w_, group);
      turn[i].groups[1] = load_group(w_, advance(group, gap_, w_.groups_per_row << (1 + w_.wide)));
    }
    next_ += 4 * kDecodeDepth<kBits> * blockDim.y;
  }

  __device__ __forceinline__ bool odd() const { return rest_offset_ < 0; }

 private:
  const Weight& w_;
  const uint32_t* codes_;
  const uint8_t* groups_;
  int next_, end_, gap_, rest_offset_;
};

// Adds a warp's steps of one chunk, whose staging has started. This thread's rows are `row` and `row + gap`.
template <int kBits, int kTokens, typename T, typename AnyStage, int kSums>
__device__ __forceinline__ void multiply_chunk(const AnyStage& stage, uint32_t row, int gap,
                                               float (&sums)[kSums]) {
  constexpr int kDepth = kDecodeDepth<kBits>;
  const Weight& w = stage.a.w;
  const int first = stage.first / unsigned(kBlock), end = min(first + stage.pieces / 4u, w.blocks);
  BlockStream<kBits> stream(w, row, gap, first + 4 * kDepth * threadIdx.y + threadIdx.x % 4, end);
  Turn<kBits> turns[2] = {};
  stream.fetch(turns[0]);
  stage.template finish<kTokens>();
  const Multiplier<kBits, T, kTokens> multiplier(stage);
  stage.sync();

  int piece = threadIdx.y * kDepth * kStepPieces;
  // All loads share one scoreboard, so waiting for any means waiting for all. Hence this order: touch the
  // turn that is due, then ask for the next, then work. Returns whether there is more to do.
  const auto take = [&](const Turn<kBits>& due, Turn<kBits>& next) {
    typename Multiplier<kBits, T, kTokens>::Groups groups[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) groups[i] = multiplier.open(due[i].groups, w.wide);
    stream.fetch(next);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const Block<kBits> blocks[2] = {due[i].blocks[0].block(stream.odd()),
                                      due[i].blocks[1].block(stream.odd())};
      const int own = piece + i * kStepPieces;
      if (i == 0 || own < stage.pieces) multiplier.add(blocks, groups[i], own, sums);
    }
    piece += blockDim.y * kDepth * kStepPieces;
    return piece < stage.pieces;
  };
#pragma unroll 1
  while (piece < stage.pieces && take(turns[0], turns[1])) take(turns[1], turns[0]);
}

// Asks L2 for a tile's groups and its first rows. One long request costs less than a short one for each row.
__device__ __forceinline__ void prefetch_tile(const DecodeArgs& a, int tile_row, bool codes, bool groups) {
  const Weight& w = a.w;
  const int rows = min(16, w.n - tile_row);
  if (rows <= 0) return;
  if (codes) prefetch(row_codes(w, tile_row), rows * min(a.prefetch, 4 * w.blocks * w.bits));
  if (!groups) return;
  prefetch_groups(w, tile_row, rows);
  if (w.col_scale && tile_row == 0) prefetch(w.col_scale, 2 * w.k);
  if (w.perm && tile_row == 0) prefetch(w.perm, 4 * w.k);
}

// Threads are (lane, split, tile). Blocks are (rows, slot, token), of which only experts use the last two.
template <int kBits, typename T, int kTokens>
__global__ void __launch_bounds__(32 * kDecodeWarps, 1) decode_kernel(const __grid_constant__ DecodeArgs a) {
  extern __shared__ uint4 staged[];
  const Weight& w = a.w;
  const uint32_t lane = threadIdx.x, split = threadIdx.y, splits = blockDim.y, tile = threadIdx.z;
  const int thread = 32 * (tile * splits + split) + lane, threads = 32 * splits * blockDim.z;
  const uint32_t tile_row = 16 * (blockIdx.x * blockDim.z + tile), output = tile_row + lane % 16;
  uint32_t row = min(tile_row + lane / 4, w.n - 1);
  const int gap = row + 8 < w.n ? 8 : 0;
  if (a.prefetch && lane == 0) prefetch_tile(a, tile_row, split == 0, split == splits - 1);
  await_inputs();

  const uint32_t pair = blockIdx.z * gridDim.y + blockIdx.y;
  uint32_t expert = 0, pieces = a.pieces;
  if (a.experts) {
    const uint64_t index = a.experts[pair];
    if (index < w.experts) {
      expert = index, row += expert * w.n;
    } else {
      pieces = 0;
    }
  }
  const uint16_t row_scale = w.row_scale[expert * w.n + min(output, w.n - 1)];

  constexpr int kSums = Multiplier<kBits, T, kTokens>::kSums;
  float sums[kSums] = {};
#pragma unroll 1
  for (int done = 0; done < pieces; done += a.chunk) {
    if (done) __syncthreads();
    const int count = min(a.chunk, pieces - done);
    const Stage<T> stage{a, columns_of(w, expert), 8 * done, count, thread, threads, staged};
    stage.template start<kTokens>();
    if constexpr (kHasTensorCores<T>) {
      multiply_chunk<kBits, kTokens, T>(stage, row, gap, sums);
    } else {
      const NarrowingStage<kSums> narrowing{stage, sums};
      multiply_chunk<kBits, kTokens, half>(narrowing, row, gap, sums);
      narrowing.template restore<kTokens>();
    }
  }

  // [token, tile, split, row], with padded tokens.
  float* partial = reinterpret_cast<float*>(staged + a.partial_at) + tile * splits * 16;
  const int token_stride = threads / 2 + 4;
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    if constexpr (kTokens == 2) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 1);
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 2);
    }
    const int token = i / 4 * 8 + 2 * (lane % 4) + i % 2;
    if (token < a.m) partial[token * token_stride + split * 16 + lane / 4 + (i & 2) * 4] = sums[i];
  }
  __syncthreads();
#pragma unroll 1
  for (int token = 2 * split + lane / 16; token < a.m && output < w.n; token += 2 * splits) {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < splits; ++i) sum += partial[token * token_stride + i * 16 + lane % 16];
    sum *= from_bfloat16(row_scale);
    const uint64_t place = uint64_t(pair + token) * uint32_t(w.n) + output;
    if (!kIsHalf<T> && a.float32) {
      static_cast<float*>(a.out)[place] = sum + (a.bias ? static_cast<const float*>(a.bias)[output] : 0);
    } else {
      static_cast<T*>(a.out)[place] = T(sum + (a.bias ? float(static_cast<const T*>(a.bias)[output]) : 0));
    }
  }
}

template <int kBits, typename T, int kTokens>
const char* launch_tokens(const Queue& queue, DecodeArgs a, DecodeShape shape) {
  if (queue.status != cudaSuccess) return explain(queue.status);
  const Weight& w = a.w;
  int splits = shape.splits;
  // Sizes are in pieces. Some of the cache must be left for the weights to pass through.
  const int limit = std::min(queue.shared_limit, 180 * 1024) / 16;
  const int partial = a.m * (4 * splits * shape.tiles + 1), rows = a.m + (kTokens == 2 && w.col_scale);
  const auto staged = [&](int chunk) {
    const int x = ceil_div(rows * (chunk + 1), 8) * 8;
    return kTokens == 2 ? x + Multiplier<kBits, T, 2>::table_size(chunk) : x;
  };
  const int steps = ceil_div(w.blocks, 4);
  const int capacity = (limit - partial - staged(0)) / (staged(kStepPieces) - staged(0));
  a.chunk = a.pieces = steps * kStepPieces;
  if (steps > capacity) {  // equal chunks, which give every warp the same number of turns
    splits = std::min(splits, capacity / kDecodeDepth<kBits>);
    const int round = splits * kDecodeDepth<kBits>, rounds = ceil_div(steps, round);
    a.chunk = round * ceil_div(rounds, ceil_div(rounds, capacity / round)) * kStepPieces;
  }
  a.partial_at = staged(a.chunk);
  const int size = a.partial_at + partial;
  const dim3 grid(ceil_div(w.n, 16 * shape.tiles), shape.slots, shape.tokens), block(32, splits, shape.tiles);
  return launch<decode_kernel<kBits, T, kTokens>>(queue, grid, block, 16 * size, a);
}

template <int kBits>
const char* launch_decode(const Queue& queue, DecodeArgs a, Dtype dtype, DecodeShape shape) {
  const auto run = [&](auto type) {
    using T = decltype(type);
    if (a.m <= 2) return launch_tokens<kBits, T, 2>(queue, a, shape);
    if (a.m <= 8) return launch_tokens<kBits, T, 8>(queue, a, shape);
    return launch_tokens<kBits, T, 16>(queue, a, shape);
  };
  return dtype == Dtype::kFloat16 ? run(half{}) : run(bfloat16{});
}

}  // namespace dynquant
