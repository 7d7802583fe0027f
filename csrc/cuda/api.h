// What the `_cuda` module exports. Each function queues its work on `stream` and returns null or a message.
// Launch shapes come from dynquant_hf/kernels/cuda/shapes.py. Tensors are dense and aligned to 16 bytes.
#pragma once

#include "format.h"

namespace dynquant {

// Some pairs of a token and a slot, all routed to one expert: positions `start` onwards of the sorted order.
struct Tile {
  int32_t expert;  // the number of experts, for an index outside the bank
  int32_t start;
  int32_t count;  // 0 for the unused tiles at the end
};

// Writes three numbers to host memory: the architecture of the code that the device will run (0 if there is
// none), and the CUDA versions of the driver and of this module.
const char* probe(int32_t* facts, int device);

// `count` rows from `start`, or those listed in `rows`. Without `arranged`, columns are in natural order;
// with it, they are as stored and lack their column scale, to meet the result of `arrange`.
// The rows of `out` are `stride` values apart. If k is a multiple of 8, so is that.
const char* dequantize(const Weight& w, const int64_t* rows, int64_t start, int64_t count, int arranged,
                       void* out, int64_t stride, Dtype dtype, int device, void* stream);

// x [m, k] to out [m, stride]: in stored column order, times the column scale, padded with zeros.
// With `experts`, row i is pair `order[i]`, and is arranged for that pair's expert.
const char* arrange(const Weight& w, const void* x, void* out, int64_t m, int stride, const int64_t* experts,
                    const int32_t* order, int slots, Dtype dtype, int device, void* stream);

// The product for m <= 16 rows. With `experts` [m], one product for each pair of x [m / slots, k].
const char* decode(const Weight& w, const void* x, const void* bias, void* out, int m, const int64_t* experts,
                   int slots, int tiles, int splits, int prefetch, int arranged, Dtype dtype, int device,
                   void* stream);

// The product for arranged 16-bit x [m, k rounded up to 8]. `splits` > 1 needs `partial` [splits, m, n].
// With `table`, x is sorted by expert and row i of it gives row `order[i]` of the output.
// For a trellis, x and `factors` come from `trellis::narrow`, and `dtype` is that of the bias and of out.
const char* tiled(const Weight& w, const void* x, const float* factors, const void* bias, void* out,
                  float* partial, int m, const Tile* table, const int32_t* order, int tiles, int tokens,
                  int warpgroups, int splits, int prefetch, Dtype dtype, int device, void* stream);

// Sorts `pairs` indices into `order`, and covers it with `tiles` tiles of at most `tokens` pairs.
// `scratch` holds `bank` + 1 numbers.
const char* route(const int64_t* experts, int pairs, int bank, int tokens, int tiles, int32_t* order,
                  Tile* table, int32_t* scratch, int device, void* stream);

// The routed product for tiles of 64 pairs, in any dtype. Transposed, it takes [pairs, n] to [pairs, k].
const char* grouped(const Weight& w, const void* x, void* out, const Tile* table, const int32_t* order,
                    int tiles, int slots, int transposed, Dtype dtype, int device, void* stream);

// Fills the codes and groups of `w`. `starts` is host memory: `start_count` pairs of a shrink and a shift.
const char* fit(const Weight& w, const float* values, const float* importance, int importance_rows,
                const float* row_scale, float* error, const float* starts, int start_count, int rounds,
                int integer_centre, int device, void* stream);

}  // namespace dynquant
