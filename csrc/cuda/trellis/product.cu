// The product with trellis weights for a few tokens: a layer's, or a whole `Product` of a step.
//
// Blocks, teams and the end of a product are as in step/fused.cu. For one or two tokens, every block rounds x
// into its shared memory. For more, that would cost more than a launch, so another kernel rounds x first.
#include "trellis/api.h"
#include "trellis/multiply.cuh"

namespace dynquant::trellis {
namespace {

using namespace step;

constexpr int kWarps = kDecodeWarps, kRoundingWarps = 4;

// A matrix, or one half of it, with every address moved to its first row.
struct Part {
  void* out;
  int first_block;
  int stride;  // of out
  Matrix matrix;
  const float* low;
};

struct ProductArgs {
  Input input;
  const int64_t* experts;
  void* rounded;  // [parts, m, spans], or null
  Ending ending;
  Dtype dtype;  // of out
  int m, shares;
  int tiles;     // of a team
  int prefetch;  // bytes for each row to ask for while the previous kernel ends
  int in_step;   // so that the weights may be read before `await_inputs`
  int spans;
  int has_two_inputs;  // the teams of a block have different column scales
  int has_extras;      // biases or adapters
  Part parts[kMaxMatrices];
  Ahead ahead;
};

// From each warp, for each token: 16 outputs, and the sum of x's squares.
using WarpSums = float[kWarps][17];

// Threads are (lane, warp). Blocks are (row, spans, part).
__global__ void __launch_bounds__(32 * kRoundingWarps) round_kernel(const __grid_constant__ ProductArgs a) {
  const int index = blockIdx.y * kRoundingWarps + uniform(threadIdx.y);
  const int place = (blockIdx.z * a.m + blockIdx.x) * a.spans + index;
  const Rounded x(a.rounded, gridDim.z * a.m * a.spans);
  await_inputs();
  if (index >= a.spans) return;
  const uint16_t* col_scale = a.parts[blockIdx.z].matrix.packed.col_scale;
  round_span(a.input, col_scale, blockIdx.x, index, x.bytes[place], x.facts[place]);
}

// The warps of a block share the rounding of its inputs, into [inputs, m, spans].
__device__ __forceinline__ void stage(const ProductArgs& a, int which, uint32_t expert, const Rounded& x) {
  const int k = a.input.k, warps = blockDim.y * blockDim.z,
            warp = uniform(threadIdx.z * blockDim.y + threadIdx.y);
  const uint32_t first_row = a.experts ? blockIdx.y / a.shares : 0;
  const auto col_scale = [&](int input) {
    return a.parts[which + input].matrix.packed.col_scale + uint64_t(expert) * uint32_t(k);
  };
  // One request for each line of 128 bytes.
#pragma unroll 1
  for (int column = 64 * (32 * warp + threadIdx.x); column < k; column += 64 * 32 * warps) {
    prefetch_to_l1(col_scale(0) + column);
    if (a.has_two_inputs) prefetch_to_l1(col_scale(1) + column);
    if (a.input.norm.weight.data) prefetch_to_l1(address_of(a.input.norm.weight, column));
  }
  if (a.in_step && !a.experts) await_inputs();
#pragma unroll 1
  for (int column = kSpan * warps + 32 * (32 * warp + threadIdx.x); column < a.m * k;
       column += 1024 * warps) {
    prefetch_to_l1(address_of(a.input.x, uint64_t(first_row) * uint32_t(k) + column));
  }
#pragma unroll 1
  for (int place = warp; place < a.m * a.spans << a.has_two_inputs; place += warps) {
    int index = place, row = 0;
#pragma unroll 1
    while (index >= a.spans) index -= a.spans, ++row;
    const int input = row >= a.m;
    round_span(a.input, col_scale(input), first_row + row - input * a.m, index, x.bytes[place],
               x.facts[place]);
  }
  __syncthreads();
}

// Adds up the warps' sums for one output and one token, which is row `row` of out.
__device__ __forceinline__ void finish(const ProductArgs& a, int which, const WarpSums& sums, uint32_t row,
                                       int output) {
  const int splits = blockDim.y, apart = is_gated(a.ending) ? a.tiles * splits : 0;
  const auto* from = sums + threadIdx.z * splits;
  float values[2] = {}, squares = 0;
#pragma unroll 4
  for (int i = 0; i < splits; ++i) {
    values[0] += from[i][output % 16], values[1] += from[i + apart][output % 16], squares += from[i][16];
  }
  if (a.input.norm.weight.data) {
    const float gain = rsqrtf(__fdividef(squares, a.input.k) + a.input.norm.eps);
    values[0] *= gain, values[1] *= gain;
  }
  if (__builtin_expect(a.has_extras, 0)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Part& own = a.parts[which + half];
      if (!half || apart) values[half] = complete(own.matrix, own.low, row, output, values[half]);
    }
  }
  const Part& part = a.parts[which];
  const uint64_t place = uint64_t(row) * uint32_t(part.stride) + output;
  if (a.dtype == Dtype::kFloat32) {
    store_result(a.ending, static_cast<float*>(part.out) + place, values[0], values[1]);
  } else if (a.dtype == Dtype::kFloat16) {
    static_cast<half*>(part.out)[place] = half(values[0]);
  } else {
    static_cast<bfloat16*>(part.out)[place] = bfloat16(values[0]);
  }
}

// Threads are (lane, split, tile). Blocks are (outputs, tokens or a pair of a token and an expert).
template <int kGroups, bool kStaged>
__global__ void __launch_bounds__(32 * kWarps, 1)
    product_kernel(const __grid_constant__ ProductArgs a, int inputs) {
  constexpr int kTokens = kGroupTokens * kGroups;
  extern __shared__ uint4 shared[];
  WarpSums* partial = reinterpret_cast<WarpSums*>(shared);
  const int lane = threadIdx.x, split = threadIdx.y, splits = blockDim.y;
  const int team = threadIdx.z >= a.tiles, tile = threadIdx.z - team * a.tiles;
  const int which = (blockIdx.x >= a.parts[1].first_block) + (blockIdx.x >= a.parts[2].first_block);
  const Matrix& matrix = a.parts[which + team].matrix;
  const Weight& w = matrix.packed;
  const int n = matrix.n, tile_row = 16 * ((blockIdx.x - a.parts[which].first_block) * a.tiles + tile);
  const int first_token = kStaged ? blockIdx.y : kTokens * blockIdx.y;
  const int tokens = kStaged ? a.m : min(a.m - first_token, kTokens);
  uint32_t row = min(tile_row + lane / 4, n - 1), expert = 0;
  const int gap = row + 8 < n ? 8 : 0;
  if (const int rows = min(16, n - tile_row); split == 0 && lane == 0 && rows > 0) {
    if (a.prefetch) prefetch(row_codes(w, tile_row), rows * min(a.prefetch, 4 * w.blocks * w.bits));
    if (matrix.rank)
      prefetch(address_of(matrix.b, tile_row * matrix.rank), rows * matrix.rank * size_of(matrix.b));
    if (!a.in_step && !a.experts) {
      prefetch(w.row_scale + tile_row, 2 * rows);
      if (tile_row == 0) prefetch(w.col_scale, 2 * w.k);
    }
  }
  if (!a.in_step || a.experts) await_inputs();
  bool is_routed = true;
  if (kStaged && a.experts) {
    const uint64_t index = a.experts[blockIdx.y];
    is_routed = index < w.experts;
    if (is_routed) expert = index, row += expert * w.n;
  }

  const int bits = held(w.bits);
  SpanLoader loader(w, row, gap, split);
  with_width(bits, [&](auto width) { loader.fetch<width.value>(); });
  const uint16_t stored_scales[2] = {w.row_scale[row], w.row_scale[row + gap]};
  const Rounded x(kStaged ? static_cast<void*>(partial + kTokens) : a.rounded, inputs * a.m * a.spans);
  int first = (team & a.has_two_inputs) * a.m;
  if constexpr (kStaged) {
    stage(a, which, expert, x);
  } else {
    first += which * a.m + first_token;
    if (a.in_step) await_inputs();
  }
  Sums sums[kGroups] = {};
  const float row_scales[2] = {from_bfloat16(stored_scales[0]), from_bfloat16(stored_scales[1])};
  with_width(bits, [&](auto width) {
    multiply_spans<width.value>(loader, x, first * a.spans, tokens, is_routed ? a.spans : 0, row_scales,
                                sums);
  });
  if (lane + split + threadIdx.z + blockIdx.y == 0) prefetch_ahead(a.ahead);

#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    float* own = partial[kGroupTokens * group + lane % 4][threadIdx.z * splits + split];
    own[lane / 4] = sums[group].rows[0], own[lane / 4 + 8] = sums[group].rows[1];
    if (lane < 4) own[16] = sums[group].squares;
  }
  __syncthreads();
  const int output = tile_row + lane % 16;
  if (team || output >= n) return;
#pragma unroll 1
  for (int token = 2 * split + lane / 16; token < tokens; token += 2 * splits) {
    finish(a, which, partial[token], first_token + token, output);
  }
}

// `count` parts have different column scales. With experts, `a.m` is the number of pairs.
const char* launch_product(ProductArgs& a, int count, int splits, int device, void* stream) {
  const Queue queue(device, stream);
  const int teams = 1 + is_gated(a.ending), rows = a.m;
  int blocks = 0;
  for (int i = 0; i < kMaxMatrices; ++i) {
    const Matrix& matrix = a.parts[i].matrix;
    const bool has_blocks = i < (teams == 2 ? 1 : count);
    a.parts[i].first_block = has_blocks ? blocks : INT32_MAX;
    if (has_blocks) blocks += ceil_div(matrix.n, 16 * a.tiles);
    a.has_extras |= matrix.bias.data || matrix.rank;
  }
  a.spans = ceil_div(a.input.k, kSpan), a.has_two_inputs = teams == 2 && count == 2;
  if (a.experts) a.m = 1;
  const dim3 block(32, splits, teams * a.tiles);
  if (block.y * block.z > kWarps) return "the block is too large for the trellis product";
  constexpr int kGroupSize = kGroupTokens * sizeof(WarpSums);
  if (!a.rounded) {
    const int inputs = 1 + a.has_two_inputs, bytes = kGroupSize + inputs * a.m * a.spans * Rounded::kSpanSize;
    if (a.m > kGroupTokens || bytes > queue.shared_limit) return "the input is too large for shared memory";
    return launch<product_kernel<1, true>>(queue, dim3(blocks, a.experts ? rows : 1), block, bytes, a,
                                           inputs);
  }
  if (a.experts) return "routed tokens cannot be rounded beforehand";
  const dim3 spans(rows, ceil_div(a.spans, kRoundingWarps), count);
  if (auto error = launch<round_kernel>(queue, spans, dim3(32, kRoundingWarps), 0, a)) return error;
  const auto run = [&](auto groups) {
    const dim3 grid(blocks, ceil_div(rows, kGroupTokens * groups.value));
    return launch<product_kernel<groups.value, false>>(queue, grid, block, groups.value * kGroupSize, a,
                                                       count);
  };
  return rows <= kGroupTokens ? run(std::integral_constant<int, 1>{}) : run(std::integral_constant<int, 2>{});
}

}  // namespace

const char* decode(const Weight& w, const void* x, const void* bias, void* out, void* rounded, int m,
                   const int64_t* experts, int slots, int tiles, int splits, int prefetch, Dtype dtype,
                   int device, void* stream) {
  ProductArgs a{{{x, dtype}, {}, w.k}, experts, rounded, {Finish::kStore}, dtype, m, slots, tiles, prefetch};
  a.parts[0] = {out, 0, w.n, {w, {}, {bias, dtype}, {}, {}, w.n}};
  return launch_product(a, 1, splits, device, stream);
}

const char* step_product(const Product& product, const Workspace& workspace, const Ahead& ahead,
                         void* rounded, int tiles, int splits, int prefetch, int device, void* stream) {
  const Matrix* matrices = product.matrices;
  const bool is_whole = std::all_of(matrices, matrices + product.count,
                                    [](const Matrix& each) { return is_trellis(each.packed); });
  const Input input{{product.x, Dtype::kFloat32}, product.norm, product.k};
  const Ending ending = is_whole ? ending_of(product) : Ending{Finish::kStore};
  ProductArgs a{input,        product.experts, rounded, ending,   Dtype::kFloat32,
                product.rows, product.shares,  tiles,   prefetch, true};
  a.ahead = ahead;
  int count = 0;
  for (int i = 0, column = 0; i < product.count; column += matrices[i++].n) {
    if (is_whole) {
      a.parts[count++] = {product.out + column, 0, product.width, matrices[i], workspace.low[i]};
    } else if (is_trellis(matrices[i].packed)) {
      a.parts[count++] = {
          workspace.products[i], 0, matrices[i].n, {matrices[i].packed, {}, {}, {}, {}, matrices[i].n}};
    }
  }
  if (is_gated(ending) && count == 1) {
    a.parts[0].matrix.n = product.width;
    a.parts[1] = a.parts[0], a.parts[1].matrix = second_half(a.parts[0].matrix);
  }
  return launch_product(a, count, splits, device, stream);
}

}  // namespace dynquant::trellis
