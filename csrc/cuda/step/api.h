// The kernels of a decode step, and the graph that replays them. The conventions are those of ../api.h, and
// dynquant_hf/kernels/cuda/step.py chooses among them.
#pragma once

#include "step.h"

namespace dynquant::step {

// Small tensors that the next kernels wait for first. A kernel asks L2 for them while its results are added
// up.
struct Ahead {
  static constexpr int kRanges = 8;
  const char* data[kRanges];
  uint32_t bytes[kRanges];
};

// Memory between the kernels of one `Product`, for each of its matrices.
struct Workspace {
  float* low[kMaxMatrices];      // [rows, rank]: the input times `a`
  void* inputs[kMaxMatrices];    // float16 [rows, k]: arranged, and divided by `factors`
  void* products[kMaxMatrices];  // [rows, n]: float16 for an affine matrix, and otherwise float32
  float* factors[kMaxMatrices];  // [rows]
};

// All of a product but `low`, for affine matrices without a permutation, and for one or two rows or experts.
// A block has `tiles` of 16 outputs, from each half if there is a gate, and `splits` warps for each tile.
const char* fused_product(const Product& product, const Workspace& workspace, const Ahead& ahead, int tiles,
                          int splits, int device, void* stream);

// The normalised input times each `a`, into `low`; or else times each float matrix, into `products`.
const char* float_product(const Product& product, const Workspace& workspace, int low, int device,
                          void* stream);

// The two ends of any other product: from x to the `inputs` and `factors` of affine matrices, and from
// `products` to out.
const char* open_product(const Product& product, const Workspace& workspace, int device, void* stream);
const char* close_product(const Product& product, const Workspace& workspace, int device, void* stream);

// `index` is device memory that holds the number of the step. `group` is 0 for the scalar kernel; otherwise a
// block of the tiled one serves that many heads of queries, up to 8. `splits` is at most 32, and above 1
// needs `partial` [rows, heads, splits, head_size + 4] and `arrivals` [rows, heads] of zeros.
const char* attend(const Attend& attend, const int32_t* index, int group, int splits, float* partial,
                   int32_t* arrivals, int device, void* stream);

const char* choose_experts(const Route& route, int device, void* stream);
const char* add(const Add& add, int device, void* stream);

// Whatever is queued on `stream` between the first two becomes the graph, whose handle goes to host memory.
const char* begin_graph(int device, void* stream);
const char* end_graph(void** graph, int device, void* stream);
const char* replay_graph(void* graph, int device, void* stream);
const char* free_graph(void* graph, int device);

}  // namespace dynquant::step
