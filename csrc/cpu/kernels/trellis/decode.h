// One row of a trellis weight as floats, for dequantize.cpp.
#pragma once

#include "kernels/vector.h"

namespace dynquant::DYNQUANT_ISA {

// Writes `w.k` values. `col_scale`, `values` and `words` each have four bytes for every column of the row's
// blocks, and the last two are scratch.
void decode_trellis_row(const Weight& w, int64_t row, const float* col_scale, float* values, uint32_t* words,
                        void* out, Dtype dtype);

}  // namespace dynquant::DYNQUANT_ISA
