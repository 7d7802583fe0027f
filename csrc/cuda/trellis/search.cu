// The Viterbi search, with a block for each row.
//
// Costs are integers. That leaves room for the choice of branch in their low bits, so that a branch takes
// only a multiply-add and a fused add and minimum. A thread keeps the constants of its 64 branches in
// registers.
#include "trellis/api.h"
#include "trellis/levels.cuh"

namespace dynquant::trellis {
namespace {

constexpr int kThreads = 64;
constexpr float kLargestAim = 4096;

// With this padding, the lanes that read their costs together hit different banks.
__host__ __device__ constexpr int padded(int state) { return state + state / 32 * 4; }

template <int kBits>
__global__ void __launch_bounds__(kThreads)
    search_kernel(const float* aim, const int32_t* previous, int32_t* windows, int columns, int keep) {
  constexpr int kBranches = 1 << kBits, kStates = 1 << (kWindow - kBits), kOwn = kStates / kThreads;
  __shared__ __align__(16) int costs[2][padded(kStates)];
  __shared__ int slopes[kMaxColumns], path[kMaxColumns];
  __shared__ std::conditional_t<kOwn * kBits <= 16, uint16_t, uint32_t> choices[kMaxColumns][kThreads];
  const uint32_t thread = threadIdx.x;
  await_inputs();

  // A branch costs `unit` * (level^2 - 2 * level * aim), with aims rounded to eighths, or to halves in a row
  // that has a large one. Either way the costs of one column span less than 2^31 / (2 * kDepth + 1), where
  // kDepth steps lead from any state to any other. No sum can then overflow, and no path from a wrong start
  // can win.
  constexpr int kDepth = ceil_div(kWindow - kBits, kBits),
                kWrongStart = INT32_MAX / (2 * kDepth + 1) * kDepth;
  aim += int64_t(blockIdx.x) * columns;
  bool is_large = false;
  for (int i = thread; i < columns; i += kThreads) is_large |= fabsf(aim[i]) > kLargestAim / 4;
  const int fineness = __syncthreads_or(is_large) ? 1 : 4, unit = fineness * kBranches;
  for (int i = thread; i < columns; i += kThreads) {
    slopes[i] = -kBranches * __float2int_rn(2 * fineness * fminf(fmaxf(aim[i], -kLargestAim), kLargestAim));
  }
  const int start = (previous[blockIdx.x] & kWindowMask) >> kBits;
  int levels[kOwn][kBranches], constants[kOwn][kBranches];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int state = thread + i * kThreads;
    costs[0][padded(state)] = state == start ? 0 : kWrongStart & -kBranches;
#pragma unroll
    for (int branch = 0; branch < kBranches; ++branch) {
      const int value = __dp4a((state * kBranches + branch) * multiplier(kBits), kBytes, 0u) - kMiddle;
      levels[i][branch] = value, constants[i][branch] = value * value * unit + branch;
      // Otherwise the compiler saves registers by working them out again for every column.
      asm volatile("" : "+r"(levels[i][branch]), "+r"(constants[i][branch]));
    }
  }
  __syncthreads();

  // A window leads from the state in its low bits to the state in its high bits.
#pragma unroll 1
  for (int column = 0; column < columns; ++column) {
    const int *before = costs[column % 2], slope = slopes[column], base = before[0];
    int best[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int* sources =
          before + padded((thread * kBranches + i * kThreads * kBranches % kStates) % kStates);
#pragma unroll
      for (int first = 0; first < kBranches; first += 4) {
        const int4 four = *reinterpret_cast<const int4*>(sources + padded(first));
        const int from[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int own = levels[i][first + j] * slope + constants[i][first + j];
          best[i] = first + j ? __viaddmin_s32(own, from[j], best[i]) : own + from[j];
        }
      }
    }
    uint32_t chosen = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      costs[~column & 1][padded(thread) + padded(i * kThreads)] = (best[i] & -kBranches) - base;
      chosen = __funnelshift_r(chosen, best[i], kBits);
    }
    choices[column][thread] = chosen >> (32 - kOwn * kBits);
    __syncthreads();
  }

  if (thread >= 32) return;
  long long cheapest = INT64_MAX;
  for (int state = thread; state < kStates; state += 32) {
    cheapest = min(cheapest, 1ll * costs[columns % 2][padded(state)] * kStates + state);
  }
  for (int distance = 16; distance; distance /= 2) {
    cheapest = min(cheapest, __shfl_xor_sync(kAllLanes, cheapest, distance));
  }
  uint32_t window = cheapest;
  for (int column = columns - 1; column >= 0 && thread == 0; --column) {
    const uint32_t state = window % kStates;
    window = state << kBits | (choices[column][state % kThreads] >> state / kThreads * kBits) % kBranches;
    path[column] = window;
  }
  __syncwarp();
  for (int i = thread; i < keep; i += 32) windows[int64_t(blockIdx.x) * keep + i] = path[i];
}

}  // namespace

const char* search(const float* aim, const int32_t* previous, int32_t* windows, int64_t rows, int columns,
                   int keep, int bits, int device, void* stream) {
  if (rows > INT32_MAX) return "too many rows for one launch";
  const Queue queue(device, stream);
  return with_width(bits, [&](auto width) {
    return launch<search_kernel<width.value>>(queue, rows, kThreads, 0, aim, previous, windows, columns,
                                              keep);
  });
}

}  // namespace dynquant::trellis
