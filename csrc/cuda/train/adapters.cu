// Lays the adapters of some joined layers side by side, or takes their gradients apart again.
#include "train/rows.cuh"

namespace dynquant::train {
namespace {

constexpr int kThreads = 256;

__device__ __forceinline__ float read(const Rows& rows, int row, int column) {
  float value;
  at(rows, row, column, [&](auto* from) { value = *from; });
  return value;
}

__device__ __forceinline__ void write(const Rows& rows, int row, int column, float value) {
  at(rows, row, column, [&](auto* to) { *to = value; });
}

// A thread has one value of `downs`, or else one of `ups`.
__global__ void __launch_bounds__(kThreads) move_kernel(const __grid_constant__ Adapters adapters, Rows downs,
                                                        Rows ups, int n, int k, int room, bool collect) {
  const int index = blockIdx.x * kThreads + threadIdx.x, beyond = index - room * k;
  const bool is_down = beyond < 0;
  const int row = is_down ? index / k : beyond / room, column = is_down ? index % k : beyond % room;
  await_inputs();
  if (beyond >= n * room) return;
  const Rows joined = is_down ? downs : ups;
  int rank = is_down ? row : column;
  for (const Adapter& own : adapters.at) {
    if (rank >= own.rank) {
      rank -= own.rank;
      continue;
    }
    if (!is_down && (row < own.first || row >= own.first + own.count)) break;
    const Rows matrix = is_down ? own.a : own.b;
    const int own_row = is_down ? rank : row - own.first, own_column = is_down ? column : rank;
    const float scale = is_down ? 1 : own.scale;
    if (collect) return write(matrix, own_row, own_column, read(joined, row, column) * scale);
    return write(joined, row, column, read(matrix, own_row, own_column) * scale);
  }
  if (!collect) write(joined, row, column, 0);
}

}  // namespace

const char* move_adapters(const Adapters& adapters, const Rows& downs, const Rows& ups, int n, int k,
                          int room, int collect, int device, void* stream) {
  const int64_t values = int64_t(room) * (n + k);
  if (values > INT32_MAX - kThreads) return "the adapters are too large for one launch";
  return launch<move_kernel>(Queue(device, stream), ceil_div(values, kThreads), kThreads, 0, adapters, downs,
                             ups, n, k, room, bool(collect));
}

}  // namespace dynquant::train
