// What the tiled kernel needs for a trellis: a stream of levels, and x rotated into float16.
//
// Levels are exact in float16 and not in bfloat16, so this product is always in float16. Shifts by a register
// cost no more than those by a constant, so one kernel serves every width.
#include "tiled.cuh"
#include "trellis/api.h"
#include "trellis/input.cuh"
#include "trellis/levels.cuh"

namespace dynquant::trellis {
namespace {

constexpr int kWidest = 6, kNarrowingWarps = 16;

// Has the members of `WeightStream`. Thread (g, t) decodes columns 8t to 8t + 7 of each block.
class LevelStream {
 public:
  static constexpr bool kIsAffine = false;

  __device__ __forceinline__ LevelStream(const Weight& w, int expert, int first_row,
                                         WeightSlot<kWidest>* slots)
      : bits_(w.bits), row_words_(w.blocks * w.bits), t_(held(threadIdx.x % 4)) {
    const int g = threadIdx.x % 32 / 4;
    // The slot's padding comes first, and ends with the word before the step.
    slots_ = held_shared(reinterpret_cast<WeightSlot<kWidest>*>(slots->codes[g] + 4));
    multiplier_ = held(multiplier_of(w));
    first_bit_ = held(first_bit(w, 8 * t_));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      codes_[i] = held_global(row_codes(w, expert * w.n + min(first_row + g + 8 * i, w.n - 1)));
    }
  }

  // Past the end of a row the slot keeps stale codes, which meet zeros in x.
  __device__ __forceinline__ void fetch(uint32_t step, int slot) const {
    const int first = step * 4 * bits_, words = min(row_words_ - first, 4 * bits_);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t* to = slots_[slot].codes[8 * i];
      const uint32_t* from = codes_[i] + first;
      if (t_ == 0 && step) copy_4(to - 1, from - 1);
      if (t_ == 0 && !step) to[-1] = with_width(bits_, [](auto bits) { return lead_word(bits.value); });
      if (row_words_ % 4) {
#pragma unroll 1
        for (int word = t_; word < words; word += 4) copy_4(to + word, from + word);
      } else {
#pragma unroll
        for (int word = 4 * t_, turn = 0; turn < 2; ++turn, word += 16) {
          if (word < words) copy_16(to + word, from + word);
        }
      }
    }
  }

  __device__ __forceinline__ void fetch_groups(uint32_t) {}
  __device__ __forceinline__ void open(uint32_t) {}

  __device__ __forceinline__ void decode(int slot, int block, uint4* fragments) const {
    // A sum of four bytes fits in the mantissa of 1024.
    constexpr uint32_t kPower = power<half>(0);
    const int word = first_bit_ >> 5;
    uint32_t pairs[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t* words = slots_[slot].codes[8 * i] + block * bits_;
      uint32_t sums[8];
      add_hashes({words[word], words[word + 1], words[min(word + 2, bits_ - 1)]}, first_bit_, bits_,
                 multiplier_, kPower, sums);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const half2 biased = bit_cast<half2>(__byte_perm(sums[2 * j], sums[2 * j + 1], 0x5410));
        pairs[i][j] = bit_cast<uint32_t>(__hsub2(biased, both<half>(kPower + kMiddle)));
      }
    }
    fragments[0] = {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]};
    fragments[1] = {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]};
  }

 private:
  const int bits_, row_words_, t_;
  int first_bit_;
  uint32_t multiplier_;
  WeightSlot<kWidest>* slots_;  // shifted to row g
  const uint32_t* codes_[2];
};

struct NarrowArgs {
  Input input;
  const int64_t* experts;
  const int32_t* order;
  int slots, bank;
  struct {
    const uint16_t* col_scale;
    void* out;
    float* factors;
  } matrices[step::kMaxMatrices];
};

// Blocks are (row, matrix).
__global__ void __launch_bounds__(32 * kNarrowingWarps) narrow_kernel(const __grid_constant__ NarrowArgs a) {
  const auto& matrix = a.matrices[blockIdx.y];
  const int k = a.input.k, stride = ceil_div(k, kBlock) * kBlock, warps = blockDim.x / 32;
  const int warp = uniform(threadIdx.x / 32);
  const uint16_t* col_scale = matrix.col_scale;
  if (!a.experts && blockIdx.x + threadIdx.x == 0) prefetch(col_scale, 2 * k);
  await_inputs();
  uint32_t row = blockIdx.x;
  if (a.experts) {
    const uint32_t pair = a.order[blockIdx.x];
    // For an index outside the bank, the tiled kernel adds nothing up.
    const uint64_t expert = a.experts[pair];
    row = pair / a.slots, col_scale += expert < a.bank ? expert * k : 0;
  }
  const auto read = [&](int column, float (&values)[8]) {
    return read_input(a.input, col_scale, row, column, values);
  };
  float squares = 0, largest = 0, values[8] = {};
#pragma unroll 1
  for (int index = warp; index * kSpan < k; index += warps) {
    squares += read(index * kSpan + lane_column(), values);
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
  }
  // The rotation makes no value more than 16 times as large, which float16 has room for.
  const float2 found = step::block_sum_and_max(squares, largest);
  const float scale = step::fitting_scale(found.y);
  if (threadIdx.x == 0) matrix.factors[blockIdx.x] = step::row_gain(a.input.norm, found.x, k) / scale;
  half2* out = static_cast<half2*>(matrix.out) + int64_t(blockIdx.x) * (stride / 2);
#pragma unroll 1
  for (int index = warp; index * kSpan < k; index += warps) {
    const int column = index * kSpan + lane_column();
    if (k > warps * kSpan) read(column, values);
    rotate_span<false>(k, index, values, read);
    // Each pair goes where the tensor core expects the weights that `LevelStream` gives to its thread.
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const half2 pair = make_pair<half>(values[2 * j] * scale, values[2 * j + 1] * scale);
      if (column < stride) out[column / kBlock * 16 + 4 * j + threadIdx.x % 4] = pair;
    }
  }
}

const char* launch_narrow(const NarrowArgs& a, int rows, int count, int device, void* stream) {
  const Queue queue(device, stream);
  const int warps = std::min(kNarrowingWarps, ceil_div(a.input.k, kSpan));
  return launch<narrow_kernel>(queue, dim3(rows, count), 32 * warps, 0, a);
}

}  // namespace

const char* narrow(const Weight& w, const void* x, void* out, float* factors, int m, const int64_t* experts,
                   const int32_t* order, int slots, Dtype dtype, int device, void* stream) {
  const NarrowArgs a{{{x, dtype}, {}, w.k}, experts, order, slots, w.experts, {{w.col_scale, out, factors}}};
  return launch_narrow(a, m, 1, device, stream);
}

const char* step_narrow(const step::Product& product, const step::Workspace& workspace, int device,
                        void* stream) {
  NarrowArgs a{{{product.x, Dtype::kFloat32}, product.norm, product.k}};
  int count = 0;
  for (int i = 0; i < product.count; ++i) {
    const Weight& w = product.matrices[i].packed;
    if (is_trellis(w)) a.matrices[count++] = {w.col_scale, workspace.inputs[i], workspace.factors[i]};
  }
  return launch_narrow(a, product.rows, count, device, stream);
}

}  // namespace dynquant::trellis

namespace dynquant {

const char* launch_tiled_trellis(const Queue& queue, TiledArgs a, TiledShape shape) {
  using namespace trellis;
  a.w.k = a.w.blocks * kBlock;  // of x, which `narrow` pads
  if (shape.tokens == 32) return launch_tiles<kWidest, half, 32, LevelStream>(queue, a, shape);
  if (shape.tokens == 64) return launch_tiles<kWidest, half, 64, LevelStream>(queue, a, shape);
  return launch_tiles<kWidest, half, 128, LevelStream>(queue, a, shape);
}

}  // namespace dynquant
