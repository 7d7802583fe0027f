// Sorting routed tokens by expert, and the routed products that the fused kernels do not cover: the
// transposed one, float32, and GPUs without asynchronous copies.
#include <mma.h>

#include "columns.cuh"
#include "trellis/levels.cuh"

namespace dynquant {
namespace {

constexpr int kRouteThreads = 1024;
constexpr int kSharedBuckets = 4096;

__device__ int2 warp_prefix(int2 value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kAllLanes, value.x, distance),
              y = __shfl_up_sync(kAllLanes, value.y, distance);
    if (threadIdx.x % 32 >= distance) value.x += x, value.y += y;
  }
  return value;
}

// A counting sort in one block. The order within an expert depends on timing, but no row's product depends on
// its position.
__global__ void __launch_bounds__(kRouteThreads)
    route_kernel(const int64_t* experts, int pairs, int bank, int tokens, int tiles, int32_t* order,
                 Tile* table, int32_t* scratch) {
  __shared__ int32_t shared_counts[kSharedBuckets];
  __shared__ int2 warp_totals[32];
  int32_t* counts = bank < kSharedBuckets ? shared_counts : scratch;
  const auto bucket = [&](int pair) { return int(min(uint64_t(experts[pair]), uint64_t(bank))); };
  await_inputs();
  for (int i = threadIdx.x; i <= bank; i += kRouteThreads) counts[i] = 0;
  __syncthreads();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < pairs; pair += kRouteThreads) atomicAdd(counts + bucket(pair), 1);
  __syncthreads();

  // Each thread owns a run of buckets. x counts pairs and y counts tiles.
  const int run = ceil_div(bank + 1, kRouteThreads), first = threadIdx.x * run,
            last = min(first + run, bank + 1);
  int2 own = {};
  for (int i = first; i < last; ++i) own.x += counts[i], own.y += ceil_div(counts[i], tokens);
  int2 at = warp_prefix(own);
  if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = at;
  __syncthreads();
  int used = 0;
  at.x -= own.x, at.y -= own.y;
  for (int warp = 0; warp < 32; ++warp) {
    if (warp < threadIdx.x / 32) at.x += warp_totals[warp].x, at.y += warp_totals[warp].y;
    used += warp_totals[warp].y;
  }
  for (int i = first; i < last; ++i) {
    const int count = counts[i];
    for (int done = 0; done < count; done += tokens)
      table[at.y++] = {i, at.x + done, min(tokens, count - done)};
    counts[i] = at.x;
    at.x += count;
  }
  for (int i = used + threadIdx.x; i < tiles; i += kRouteThreads) table[i] = {};
  __syncthreads();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < pairs; pair += kRouteThreads)
    order[atomicAdd(counts + bucket(pair), 1)] = pair;
}

constexpr int kThreads = 256, kPairs = 64, kOutputs = 128;

// One step of a block's product. Weights lie as they are stored, so their depth runs along rows when
// transposed.
template <typename T, bool kTransposed>
struct Operands {
  static constexpr int kDepth = 128 / sizeof(T), kPadding = 16 / sizeof(T);
  static constexpr int kRows = kTransposed ? kDepth : kOutputs, kColumns = kTransposed ? kOutputs : kDepth;
  T x[kPairs][kDepth + kPadding];
  T weights[kRows][kColumns + kPadding];
};

using Sums = float[kPairs][kOutputs + 4];

// Each of the eight warps owns 32 pairs by 32 outputs.
template <typename T, bool kTransposed>
struct TensorCoreProduct {
  using Step = Operands<T, kTransposed>;
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sums[2][2];
  int pair = threadIdx.x / 128 * 32, output = threadIdx.x / 32 % 4 * 32;

  __device__ TensorCoreProduct() {
#pragma unroll
    for (int i = 0; i < 4; ++i) nvcuda::wmma::fill_fragment(sums[i / 2][i % 2], 0);
  }

  __device__ void add(const Step& step) {
    using namespace nvcuda::wmma;
#pragma unroll
    for (int depth = 0; depth < Step::kDepth; depth += 16) {
      fragment<matrix_a, 16, 16, 16, T, row_major> x[2];
      fragment<matrix_b, 16, 16, 16, T, std::conditional_t<kTransposed, row_major, col_major>> weights[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int at = output + 16 * i;
        load_matrix_sync(x[i], &step.x[pair + 16 * i][depth], Step::kDepth + Step::kPadding);
        load_matrix_sync(weights[i], &step.weights[kTransposed ? depth : at][kTransposed ? at : depth],
                         Step::kColumns + Step::kPadding);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) mma_sync(sums[i / 2][i % 2], x[i / 2], weights[i % 2], sums[i / 2][i % 2]);
    }
  }

  __device__ void store(Sums& to) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      nvcuda::wmma::store_matrix_sync(&to[pair + i / 2 * 16][output + i % 2 * 16], sums[i / 2][i % 2],
                                      kOutputs + 4, nvcuda::wmma::mem_row_major);
    }
  }
};

// Each warp owns eight pairs, and each of its threads four outputs.
template <typename T, bool kTransposed>
struct ScalarProduct {
  using Step = Operands<T, kTransposed>;
  float sums[8][4] = {};
  int pair = threadIdx.x / 32 * 8, output = threadIdx.x % 32;

  __device__ void add(const Step& step) {
#pragma unroll 4
    for (int depth = 0; depth < Step::kDepth; ++depth) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int at = output + 32 * j;
        const float weight = step.weights[kTransposed ? depth : at][kTransposed ? at : depth];
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i][j] = fmaf(step.x[pair + i][depth], weight, sums[i][j]);
      }
    }
  }

  __device__ void store(Sums& to) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) to[pair + i / 4][output + i % 4 * 32] = sums[i / 4][i % 4];
  }
};

// Rows past the end of the expert repeat its last row, and columns past the end repeat its last block.
template <typename Stored, typename Step>
__device__ __forceinline__ void decode_step(const Weight& w, int expert, int first_row, int first_column,
                                            Step& step) {
  constexpr int kAcross = Step::kColumns / 8, kPass = kThreads / kAcross, kTurns = Step::kRows / kPass;
  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * 8;
  const int source = min(first_column + column, w.blocks * kBlock - 8);
#pragma unroll 2
  for (int turn = 0; turn < kTurns; ++turn) {
    Stored stored;
    float values[8];
    stored.load(w, expert * w.n + min(first_row + row + turn * kPass, w.n - 1), source);
    stored.decode(w, source, values);
    store_vector(&step.weights[row + turn * kPass][column], values);
  }
}

// Blocks are (outputs and tile).
template <typename T, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 3) grouped_kernel(Weight w, const T* x, T* out, const Tile* table,
                                                              const int32_t* order, int spans, int slots) {
  using Step = Operands<T, kTransposed>;
  __shared__ __align__(32) uint8_t shared[sizeof(Step) > sizeof(Sums) ? sizeof(Step) : sizeof(Sums)];
  await_inputs();
  const Tile tile = table[blockIdx.x / spans];
  if (tile.count == 0) return;
  const bool routed = tile.expert < w.experts;
  const Columns stored = columns_of(w, routed ? tile.expert : 0), plain{nullptr, nullptr, w.n};
  const Columns inputs = kTransposed ? plain : stored, outputs = kTransposed ? stored : plain;
  const int first = blockIdx.x % spans * kOutputs;

  std::conditional_t<kHasTensorCores<T>, TensorCoreProduct<T, kTransposed>, ScalarProduct<T, kTransposed>>
      product;
  Step& step = *reinterpret_cast<Step*>(shared);
  for (int depth = 0; routed && depth < inputs.k; depth += Step::kDepth) {
    constexpr int kAcross = Step::kDepth / 8;
    const int column = threadIdx.x % kAcross * 8;
    const Piece piece(inputs, depth + column);
#pragma unroll
    for (int turn = 0; turn < kPairs * kAcross / kThreads; ++turn) {
      const int pair = (turn * kThreads + threadIdx.x) / kAcross;
      float values[8] = {};
      if (pair < tile.count) piece.read(x + int64_t(order[tile.start + pair] / slots) * inputs.k, values);
      store_vector(&step.x[pair][column], values);
    }
    const int first_row = kTransposed ? depth : first, first_column = kTransposed ? first : depth;
    if (trellis::is_trellis(w)) {
      decode_step<trellis::StreamPiece>(w, tile.expert, first_row, first_column, step);
    } else {
      with_bits(w.bits, [&](auto bits) {
        decode_step<StoredPiece<bits.value>>(w, tile.expert, first_row, first_column, step);
      });
    }
    __syncthreads();
    product.add(step);
    __syncthreads();
  }

  Sums& sums = *reinterpret_cast<Sums*>(shared);
  product.store(sums);
  __syncthreads();
  const int column = threadIdx.x % (kOutputs / 8) * 8;
  const Piece piece(outputs, first + column);
  for (int pair = threadIdx.x / (kOutputs / 8); pair < tile.count; pair += kThreads / (kOutputs / 8)) {
    auto values = *reinterpret_cast<const Vector<float, 8>*>(&sums[pair][column]);
    piece.write(out + int64_t(order[tile.start + pair]) * outputs.k, values.at);
  }
}

}  // namespace

const char* route(const int64_t* experts, int pairs, int bank, int tokens, int tiles, int32_t* order,
                  Tile* table, int32_t* scratch, int device, void* stream) {
  const Queue queue(device, stream);
  return launch<route_kernel>(queue, 1, kRouteThreads, 0, experts, pairs, bank, tokens, tiles, order, table,
                              scratch);
}

const char* grouped(const Weight& w, const void* x, void* out, const Tile* table, const int32_t* order,
                    int tiles, int slots, int transposed, Dtype dtype, int device, void* stream) {
  const int spans = ceil_div(transposed ? w.k : w.n, kOutputs);
  if (int64_t(spans) * tiles > INT32_MAX) return "the product is too large for one launch";
  Weight source = w;
  if (trellis::is_trellis(w)) source.col_scale = nullptr;  // `trellis::rotate` applies it
  const Queue queue(device, stream);
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](auto flag) {
      return launch<grouped_kernel<T, flag.value>>(queue, spans * tiles, kThreads, 0, source,
                                                   static_cast<const T*>(x), static_cast<T*>(out), table,
                                                   order, spans, slots);
    };
    return transposed ? run(std::true_type{}) : run(std::false_type{});
  });
}

}  // namespace dynquant
