// The kernels of the trellis encoding. The conventions are those of ../api.h, whose `dequantize`, `tiled`
// and `grouped` also take a trellis.
#pragma once

#include "step/api.h"

namespace dynquant::trellis {

// `Backend.search_trellis`, from aim [rows, columns] and previous [rows] to windows [rows, keep].
const char* search(const float* aim, const int32_t* previous, int32_t* windows, int64_t rows, int columns,
                   int keep, int bits, int device, void* stream);

// What `dequantize` in ../api.h does for a trellis.
const char* dequantize(const Weight& w, const int64_t* rows, int64_t start, int64_t count, void* out,
                       int64_t stride, Dtype dtype, int device, void* stream);

// Prepares x [m, k] for `tiled`, as `arrange` does. out is float16 [m, k rounded up to 32]: x times the
// column scale and R, in the kernel's order, and divided by `factors` [m].
const char* narrow(const Weight& w, const void* x, void* out, float* factors, int m, const int64_t* experts,
                   const int32_t* order, int slots, Dtype dtype, int device, void* stream);

// The same from the normalised x, into the `inputs` and `factors` of each trellis.
const char* step_narrow(const step::Product& product, const step::Workspace& workspace, int device,
                        void* stream);

// Prepares x [pairs / slots, k] for `grouped`: out [pairs, k] is x times the column scale of each pair's
// expert, times R. The transposed form, which follows the transposed `grouped`, is x times R.T, then scaled.
const char* rotate(const Weight& w, const void* x, void* out, const int64_t* experts, int pairs, int slots,
                   int transposed, Dtype dtype, int device, void* stream);

// The product for m rows or, with `experts` [m], for each pair of x [m / slots, k].
//
// If `rounded` is null, every block rounds x for itself, which needs experts or at most four rows. Otherwise
// a first kernel rounds x into it, and it holds 528 bytes for each row and each 256 columns.
const char* decode(const Weight& w, const void* x, const void* bias, void* out, void* rounded, int m,
                   const int64_t* experts, int slots, int tiles, int splits, int prefetch, Dtype dtype,
                   int device, void* stream);

// Like `fused_product` in step/api.h, for any number of rows; `rounded` is as above, for each matrix. If only
// some matrices are trellises, it fills their `products` and leaves the rest to `close_product`.
const char* step_product(const step::Product& product, const step::Workspace& workspace,
                         const step::Ahead& ahead, void* rounded, int tiles, int splits, int prefetch,
                         int device, void* stream);

}  // namespace dynquant::trellis
