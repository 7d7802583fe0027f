// The transform R of dynquant_hf/format/rotation.py, in place on one row of `k` floats.
#pragma once

#include "kernels/vector.h"

namespace dynquant::DYNQUANT_ISA {

// x @ R, for activations.
void rotate(float* x, int k);
// x @ R.T, for levels.
void unrotate(float* x, int k);

}  // namespace dynquant::DYNQUANT_ISA
