// Choosing a token's experts, and adding weighted or normalised outputs to the hidden state.
#include "step/common.cuh"

namespace dynquant::step {
namespace {

// One warp for each row. Each round finds the best expert that ranks below the one before.
__global__ void __launch_bounds__(32) route_kernel(const __grid_constant__ Route a) {
  const float* logits = a.logits + int64_t(blockIdx.x) * a.count;
  const int lane = threadIdx.x;
  await_inputs();
  float bound = INFINITY, top = 0, total = 0;
  int last = -1;
  for (int slot = 0; slot < a.slots; ++slot) {
    float best = -INFINITY;
    int index = a.count - 1;
#pragma unroll 4
    for (int i = lane; i < a.count; i += 32) {
      const float logit = logits[i];
      if ((logit < bound || (logit == bound && i > last)) && logit > best) best = logit, index = i;
    }
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
      const float other = __shfl_xor_sync(kAllLanes, best, distance);
      const int other_index = __shfl_xor_sync(kAllLanes, index, distance);
      if (other > best || (other == best && other_index < index)) best = other, index = other_index;
    }
    bound = best, last = index, top = slot ? top : best, total += __expf(best - top);
    if (lane == slot % 32) a.experts[blockIdx.x * a.slots + slot] = index;
  }
  if (!a.normalised) {
    total = 0;
    for (int i = lane; i < a.count; i += 32) total += __expf(logits[i] - top);
    total = warp_sum(total);
  }
  for (int slot = lane; slot < a.slots; slot += 32) {
    const int place = blockIdx.x * a.slots + slot;
    a.weights[place] = __expf(logits[a.experts[place]] - top) / total;
  }
}

// Blocks are (columns, row). With a norm, one block has the whole row.
__global__ void __launch_bounds__(1024) add_kernel(const __grid_constant__ Add a) {
  const int row = blockIdx.y, first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  await_inputs();
  const auto mixed = [&](int column) {
    float sum = 0;
#pragma unroll 8
    for (int pair = row * a.slots; pair < (row + 1) * a.slots; ++pair) {
      sum = fmaf(a.parts[int64_t(pair) * a.width + column], a.weights ? a.weights[pair] : 1, sum);
    }
    return sum;
  };
  float factor = a.factor;
  if (a.norm.weight.data) {
    float squares = 0;
    for (int column = first; column < a.width; column += step) squares += mixed(column) * mixed(column);
    factor *= row_gain(a.norm, block_sum_and_max(squares, 0).x, a.width);
  }
  for (int column = first; column < a.width; column += step) {
    a.out[int64_t(row) * a.width + column] += mixed(column) * column_gain(a.norm, column) * factor;
  }
}

}  // namespace

const char* choose_experts(const Route& route, int device, void* stream) {
  const Queue queue(device, stream);
  return launch<route_kernel>(queue, route.rows, 32, 0, route);
}

const char* add(const Add& add, int device, void* stream) {
  const Queue queue(device, stream);
  if (add.norm.weight.data) return launch<add_kernel>(queue, dim3(1, add.rows), 1024, 0, add);
  return launch<add_kernel>(queue, dim3(ceil_div(add.width, 128), add.rows), 128, 0, add);
}

}  // namespace dynquant::step
