// A whole `Product` for one or two rows in one launch, round the loop of the decode kernel.
//
// The norm's weights are applied as x is staged; its factor, the bias, the adapter, the gate and the residual
// as results are written. A team of warps works on one part. A block is one team, or with a gate two, which
// meet at the end. Every instruction outside the loop shows in tokens per second, so the host works out what
// it can.
#include "decode.cuh"
#include "step/common.cuh"

namespace dynquant::step {
namespace {

// Before sm_80 only float16 is multiplied, and each row is first scaled into its range.
using Operand = std::conditional_t<kArchitecture >= 80, bfloat16, half>;

// A matrix, or one half of it, with every address moved to its first row.
struct Part {
  float* out;
  int first_block;
  Matrix matrix;
  const float* low;
};

struct FusedArgs {
  const float* x;
  const int64_t* experts;
  Norm norm;
  Ending ending;
  int k, shares, m;
  int tiles;       // of a team
  int pieces;      // of x
  int has_extras;  // biases or adapters
  int team_size;   // pieces of shared memory for a team's x and table
  Part parts[kMaxMatrices];
  Ahead ahead;
};

// The shared memory that comes before the teams' x.
struct alignas(16) Header {
  float squares[2][kDecodeWarps];  // of each row of x, from each warp of the first team
  float largest[2][kDecodeWarps];
  float sums[2][kDecodeWarps][16];
};

// Has the members that `multiply_chunk` and `Multiplier` expect of `Stage`.
struct TeamStage {
  struct {
    const Weight& w;
    int m, chunk, partial_at;
  } a;
  static constexpr int first = 0;
  int pieces, thread, threads, team;
  uint4* staged;
  const FusedArgs& args;
  const float* x;
  const uint16_t* col_scale;
  Header& header;
  float (&shrinks)[2];  // which undo the scaling into float16

  __device__ __forceinline__ void sync() const {
    if (team) {
      asm volatile("bar.sync 2, %0;" ::"r"(threads) : "memory");
    } else {
      asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
    }
  }

  template <int>
  __device__ __forceinline__ void finish() const {
    const int warp = threadIdx.z * blockDim.y + threadIdx.y;
    await_inputs();
#pragma unroll 1
    for (int column = 8 * (thread + threads); column < args.k; column += 8 * threads)
      prefetch_to_l1(x + column);
#pragma unroll 1
    for (int row = 0; row < a.m; ++row) {
      float scale = 1, squares = 0, values[8];
      if constexpr (kIsHalf<Operand>) {
        float largest = 0;
        for (int piece = thread; piece < pieces; piece += threads) {
          read(row, piece, values);
          for (const float value : values) largest = fmaxf(largest, fabsf(value));
        }
        largest = warp_max(largest);
        if (threadIdx.x == 0) header.largest[row][warp] = largest;
        sync();
        const float* all = header.largest[row] + team * threads / 32;
        scale = fitting_scale(warp_max(threadIdx.x < threads / 32 ? all[threadIdx.x] : 0));
        (row ? shrinks[1] : shrinks[0]) = 1 / scale;
      }
#pragma unroll 1
      for (int piece = thread; piece < pieces; piece += threads) {
        squares += read(row, piece, values);
#pragma unroll
        for (float& value : values) value *= scale;
        store_vector(reinterpret_cast<Operand*>(staged + row * (pieces + 1) + staged_place(piece)), values);
      }
      if (args.norm.weight.data && !team) {
        squares = warp_sum(squares);
        if (threadIdx.x == 0) header.squares[row][warp] = squares;
      }
    }
  }

 private:
  // Eight values of x times their column scales and the norm's weights. Returns the sum of x's squares.
  __device__ __forceinline__ float read(int row, int piece, float (&values)[8]) const {
    const int column = min(8 * piece, args.k - 8);
    Eight<float> inputs = {};
    Eight<bfloat16> scales = {0x3f803f80, 0x3f803f80, 0x3f803f80, 0x3f803f80};
    float squares = 0;
    if (8 * piece < args.k) inputs.load(x, row * args.k + column);
    if (col_scale) scales.load(col_scale, column);
    if (args.norm.weight.data) {
      load_eight(args.norm.weight, column, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        squares = fmaf(inputs[i], inputs[i], squares);
        values[i] = (values[i] + args.norm.offset) * inputs[i] * scales[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = inputs[i] * scales[i];
    }
    return squares;
  }
};

// Threads are (lane, split, tile). Blocks are (outputs, pair of a token and an expert).
template <bool kMayBeWide>
__global__ void __launch_bounds__(32 * kDecodeWarps, 1) fused_kernel(const __grid_constant__ FusedArgs a) {
  extern __shared__ uint4 shared[];
  Header& header = *reinterpret_cast<Header*>(shared);
  const int lane = threadIdx.x, split = threadIdx.y, splits = blockDim.y;
  const int team = threadIdx.z >= a.tiles, tile = threadIdx.z - team * a.tiles;
  const int which = (blockIdx.x >= a.parts[1].first_block) + (blockIdx.x >= a.parts[2].first_block);
  const Part& part = a.parts[which + team];
  // The loop must find these in registers, and not look them up again.
  Weight w = part.matrix.packed;
  w.wide = kMayBeWide ? held(w.wide) : 0;
  w.blocks = held(w.blocks), w.groups_per_row = held(w.groups_per_row), w.group_shift = held(w.group_shift);
  const int n = part.matrix.n, tile_row = 16 * ((blockIdx.x - a.parts[which].first_block) * a.tiles + tile);
  const int thread = 32 * (tile * splits + split) + lane, threads = 32 * splits * a.tiles;
  const float* x = a.x;
  const uint16_t* col_scale = w.col_scale;
  uint32_t row = min(tile_row + lane / 4, n - 1);
  const int gap = row + 8 < n ? 8 : 0;
  if (a.experts) {
    await_inputs();
    const uint32_t expert = min(uint32_t(a.experts[blockIdx.y]), w.experts - 1);
    row += expert * w.n, x += size_t(blockIdx.y / a.shares) * a.k, col_scale = columns_of(w, expert).scale;
  }
  // One request for each line of 128 bytes.
#pragma unroll 1
  for (int column = 64 * thread; column < a.k; column += 64 * threads) {
    if (col_scale) prefetch_to_l1(col_scale + column);
    if (a.norm.weight.data) prefetch_to_l1(address_of(a.norm.weight, column));
  }
  if (split == 0 && lane == 0)
    prefetch(row_groups(w, row), min(16, n - min(tile_row, n)) * w.groups_per_row << (1 + w.wide));
  if (const int rank = part.matrix.rank; rank && split == 0 && lane == 0 && tile_row < n) {
    prefetch(address_of(part.matrix.b, tile_row * rank),
             min(16, n - tile_row) * rank * size_of(part.matrix.b));
  }
  const uint16_t row_scales[2] = {w.row_scale[row], w.row_scale[row + gap]};

  float sums[4] = {}, shrinks[2] = {1, 1};
  uint4* staged = shared + sizeof(Header) / 16 + team * a.team_size;
  const TeamStage stage{{w, a.m, a.pieces, a.team_size},
                        a.pieces,
                        thread,
                        threads,
                        team,
                        staged,
                        a,
                        x,
                        col_scale,
                        header,
                        shrinks};
  with_bits(w.bits, [&](auto bits) { multiply_chunk<bits.value, 2, Operand>(stage, row, gap, sums); });
  if (thread + team + blockIdx.y == 0) prefetch_ahead(a.ahead);

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 1);
    sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 2);
    const float sum = sums[i] * from_bfloat16(row_scales[i / 2]) * shrinks[i % 2];
    if (lane % 4 == 0) header.sums[i % 2][threadIdx.z * splits + split][lane / 4 + (i & 2) * 4] = sum;
  }
  __syncthreads();
  if (split || team) return;
  const int token = lane / 16, output = tile_row + lane % 16;
  float gain = 1;
  if (a.norm.weight.data) {
    float squares = token < a.m && lane % 16 < threads / 32 ? header.squares[token][lane % 16] : 0;
#pragma unroll
    for (int distance = 8; distance; distance /= 2) squares += __shfl_xor_sync(kAllLanes, squares, distance);
    gain = rsqrtf(__fdividef(squares, a.k) + a.norm.eps);
  }
  if (token >= a.m || output >= n) return;
  const float* from = header.sums[token][tile * splits] + lane % 16;
  const int apart = is_gated(a.ending) ? 16 * a.tiles * splits : 0;
  float values[2] = {};
#pragma unroll 4
  for (int i = 0; i < splits; ++i) values[0] += from[16 * i], values[1] += from[16 * i + apart];
  values[0] *= gain, values[1] *= gain;
  if (__builtin_expect(a.has_extras, 0)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Part& own = a.parts[which + half];
      if (!half || apart) values[half] = complete(own.matrix, own.low, token, output, values[half]);
    }
  }
  store_result(a.ending, part.out + size_t(blockIdx.y + token) * a.ending.width + output, values[0],
               values[1]);
}

}  // namespace

const char* fused_product(const Product& product, const Workspace& workspace, const Ahead& ahead, int tiles,
                          int splits, int device, void* stream) {
  const Queue queue(device, stream);
  const int m = product.experts ? 1 : product.rows, pieces = ceil_div(product.k, kStep) * kStepPieces;
  const int team_size = ceil_div(m * (pieces + 1), 8) * 8 + Multiplier<4, half, 2>::table_size(pieces);
  FusedArgs a{product.x, product.experts, product.norm, ending_of(product), product.k, product.shares, m,
              tiles,     pieces,          false,        team_size};
  int blocks = 0, column = 0, wide = 0;
  a.ahead = ahead;
  for (Part& part : a.parts) part.first_block = INT32_MAX;
  for (int i = 0; i < product.count; ++i) {
    a.parts[i] = {product.out + column, blocks, product.matrices[i], workspace.low[i]};
    a.has_extras |= product.matrices[i].bias.data || product.matrices[i].rank;
    wide |= product.matrices[i].packed.wide;
    column += product.matrices[i].n, blocks += ceil_div(product.matrices[i].n, 16 * tiles);
  }
  const int teams = 1 + is_gated(a.ending);
  if (teams == 2) {
    a.parts[0].matrix.n = product.width, blocks = ceil_div(product.width, 16 * tiles);
    if (product.count == 1) a.parts[1] = a.parts[0], a.parts[1].matrix = second_half(a.parts[0].matrix);
    a.parts[1].first_block = INT32_MAX;
  }
  const int bytes = sizeof(Header) + 16 * teams * team_size;
  if (m > 2 || teams * tiles * splits > kDecodeWarps || bytes > queue.shared_limit) {
    return "the product is too large for the fused kernel";
  }
  const dim3 grid(blocks, product.experts ? product.rows : 1), block(32, splits, teams * tiles);
  return wide ? launch<fused_kernel<true>>(queue, grid, block, bytes, a)
              : launch<fused_kernel<false>>(queue, grid, block, bytes, a);
}

}  // namespace dynquant::step
